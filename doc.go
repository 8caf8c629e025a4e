// Package bulkhead runs untrusted code in microVMs.
//
// [Open] an [Engine], [Engine.Create] a [Sandbox], and use it as you would the
// standard library: [Sandbox.Command] works as os/exec does, [Sandbox.FS] is an
// io/fs file system, and [Sandbox.DialContext] dials as package net does.
// [Sandbox.Fork] and [Sandbox.Snapshot] copy a sandbox while it runs.
//
// The engine needs root and KVM. It trusts its caller and the state folder. It
// does not trust a guest, or the jailed process that runs one. Whatever comes out
// of a sandbox, from output to file names, is the guest's word.
package bulkhead
