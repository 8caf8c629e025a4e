//go:build host

package jailer

// The tag "host" is for test binaries alone.
const canWeaken = true
