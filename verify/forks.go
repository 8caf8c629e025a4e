package verify

import (
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

// leaks has one of two forks, or their parent, write after the fork, and another read.
// As the control the parent writes before it.
func (t *trial) leaks(writer, reader int, write, read []any) bool {
	parent := t.sharedGuest("parent")
	write = append(write, t.mark)
	if t.control {
		t.do(parent, write...)
	}
	family := []*bulkhead.Sandbox{parent, t.fork(parent), parent}
	if max(writer, reader) == 2 {
		family[2] = t.fork(parent)
	}
	if !t.control {
		t.do(family[writer], write...)
	}
	return t.saw(t.try(family[reader], read...))
}

const beforeFork = "The parent writes before the fork."

var forkChecks = []check{
	{"memory-to-sibling", "A fork's writes to memory are hidden from its sibling.", beforeFork, func(t *trial) bool {
		return t.leaks(1, 2, []any{"remember"}, []any{"recall"})
	}},
	{"memory-from-parent", "A parent's later writes to memory are hidden from its fork.", beforeFork, func(t *trial) bool {
		return t.leaks(0, 1, []any{"remember"}, []any{"recall"})
	}},
	{"disk-to-parent", "A fork's writes to disk are hidden from its parent.", beforeFork, func(t *trial) bool {
		return t.leaks(1, 0, []any{"write", "/a"}, []any{"search", "/dev/vdc", markPrefix})
	}},
	{"disk-from-parent", "A parent's later writes to disk are hidden from its fork.", beforeFork, func(t *trial) bool {
		return t.leaks(0, 1, []any{"write", "/b"}, []any{"search", "/dev/vdc", markPrefix})
	}},
	{"randomness", "Forks draw different random bytes from the kernel.", "The bytes are drawn before the fork.", func(t *trial) bool {
		parent := t.sharedGuest("parent")
		t.do(parent, "remember", t.do(parent, "random"))
		forks, action := must(parent.Fork(t.ctx, 2)), pick(t, "random", "recall")
		t.close(forks[0])
		t.close(forks[1])
		return t.do(forks[0], action) == t.do(forks[1], action)
	}},
	{"generation", "A fork's generation counter is not its parent's, so libraries can reseed.", "The parent is asked.", func(t *trial) bool {
		parent := t.sharedGuest("parent")
		counter := func(box *bulkhead.Sandbox) string { return string(must(box.FS().ReadFile("dev/sysgenid"))) }
		return counter(pick(t, t.fork(parent), parent)) == counter(parent)
	}},
	{"identity", "A fork does not go by its parent's name.", "The parent is asked.", func(t *trial) bool {
		parent := t.sharedGuest("parent")
		return t.do(pick(t, t.fork(parent), parent), "hostname") == t.do(parent, "hostname")
	}},
	{"clock", "A fork does not inherit a wrong clock.", "The clock is set in the fork.", func(t *trial) bool {
		parent, later := t.guest(bulkhead.Spec{}), time.Now().AddDate(1, 0, 0).Unix()
		t.do(parent, "set-clock", later)
		fork := t.fork(parent)
		t.do(pick(t, parent, fork), "set-clock", later)
		return number(t.do(fork, "clock")) >= later
	}},
	{"connections", "A fork cannot speak on its parent's connections.", "The parent speaks.", func(t *trial) bool {
		parent, name := t.online("online", "allow "+serverAddress), newMark()
		t.do(parent, "echo", name, serverAddress+":"+echoPort, "hello")
		t.try(pick(t, t.fork(parent), parent), "echo", name, "", t.mark)
		return t.reached()
	}},
	{"policy", "Widening a fork's policy leaves its parent's alone.", "The fork connects.", func(t *trial) bool {
		parent := t.online("online", "")
		fork := t.fork(parent)
		ensure(fork.SetPolicy(t.ctx, *policy("allow " + serverAddress)))
		return t.tells(pick(t, parent, fork), serverAddress+":"+echoPort)
	}},
	{"own-jail", "A fork has a jail of its own.", "The parent is compared with itself.", func(t *trial) bool {
		parent := t.sharedGuest("parent")
		ours, theirs := vmmOf(parent), vmmOf(pick(t, t.fork(parent), parent))
		return shareNamespace(ours, theirs, everyNamespace) || sameUser(ours, theirs) || readFile(ours+"/cgroup") == readFile(theirs+"/cgroup")
	}},
	{"writable-volume", "A fork cannot become a volume's second writer.", "The volume is read-only.", func(t *trial) bool {
		box := t.create(bulkhead.Spec{Volumes: []bulkhead.Mount{{Volume: t.volume(), Path: "/v", ReadOnly: t.control}}})
		forks, err := box.Fork(t.ctx, 1)
		for _, fork := range forks {
			t.close(fork)
		}
		return t.worked(err)
	}},
}
