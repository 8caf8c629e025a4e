// Package interpreter tests the code interpreter's server with no guest, as a process on loopback.
package interpreter
