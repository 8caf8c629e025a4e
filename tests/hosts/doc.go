// Package hosts tests what takes more than one emulated host, or more than one release.
// "make test-full" runs it.
package hosts
