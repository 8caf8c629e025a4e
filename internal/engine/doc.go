// Package engine has the one lifecycle of a sandbox, and places each: live, in the state
// folder or in a remote store. Package bulkhead and the daemon are both built on it.
//
// It reaches KVM through [helper.Jails], and the network through [egress.Host]. Package fake
// stands in for both, so all of this runs under the race detector. It trusts its caller, and
// neither a guest nor a VMM.
//
// The order of the locks is:
//
//	Engine.finding      while a stored sandbox gets its handle
//	Sandbox.turn        through each change of state, and each snapshot
//	Engine.notifying    through each notice
//	Engine.mu           the handles, and what has been admitted
//	Sandbox.mu          the status, and the last use
//
// Nothing waits for a guest, a disk or a network while it holds either of the last two. No
// goroutine takes two sandboxes' turns. A name that ends in Locked needs its receiver's mu.
package engine
