// Package api holds the types, defaults and errors that the library, the daemon and its
// client share. Packages bulkhead and client have aliases of them.
//
// It imports nothing of Bulkhead's, and nothing beyond the standard library.
package api
