//go:build !host

package jailer

const canWeaken = false
