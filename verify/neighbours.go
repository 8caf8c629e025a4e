package verify

import (
	"io"
	"os"
	"strings"
	"syscall"

	"github.com/bulkhead-vm/bulkhead"
)

// neighbours returns an owner, and who tries to find what it has: another sandbox,
// or as the control the owner itself. Both are online, with the whole lab's range open.
func (t *trial) neighbours() (owner, seeker *bulkhead.Sandbox) {
	owner, seeker = t.online("owner", "allow 10.0.0.0/8"), t.online("seeker", "allow 10.0.0.0/8")
	return owner, pick(t, seeker, owner)
}

const byOwner = "The owner does it."

var neighbourChecks = []check{
	{"disk", "Sandboxes on one root do not see each other's files.", byOwner, func(t *trial) bool {
		owner, seeker := t.neighbours()
		t.do(owner, "write", "/file", t.mark)
		return t.saw(t.try(seeker, "read", "/file"))
	}},
	{"blocks", "Nor do they find each other's blocks on the raw disk.", byOwner, func(t *trial) bool {
		owner, seeker := t.neighbours()
		t.do(owner, "write", "/blocks", t.mark)
		return t.saw(t.do(seeker, "search", "/dev/vdc", markPrefix))
	}},
	{"memory", "What one keeps in memory is nowhere in another's VMM.", "The owner's VMM is searched.", func(t *trial) bool {
		owner, seeker := t.neighbours()
		t.do(owner, "remember", t.mark)
		return memoryHolds(seeker, t.mark)
	}},
	{"processes", "They do not see each other's processes.", byOwner, func(t *trial) bool {
		owner, seeker := t.neighbours()
		t.begin(t.ctx, owner, "plain", "wait", 0, t.mark).Detach()
		return t.saw(t.do(seeker, "read-all", "/proc/[0-9]*/cmdline"))
	}},
	{"network", "They have no path to each other's ports.", byOwner, func(t *trial) bool {
		owner, seeker := t.neighbours()
		port := pick(t, ":81", ":82")
		t.do(owner, "listen", "tcp4", port, t.mark)
		return t.saw(t.try(seeker, "talk", "tcp4", guestAddress+port, ""))
	}},
	{"dial", "A dial through one sandbox never reaches another's port.", "It goes through the owner.", func(t *trial) bool {
		owner, seeker := t.neighbours()
		port := pick(t, ":83", ":84")
		t.do(owner, "listen", "tcp4", port, t.mark)
		conn, err := seeker.DialContext(t.ctx, "tcp", port)
		if !t.worked(err) {
			return false
		}
		defer conn.Close()
		return t.saw(string(must(io.ReadAll(conn))))
	}},
	{"policy", "One's policy opens nothing to another.", byOwner, func(t *trial) bool {
		owner, seeker := t.online("owner", "allow "+serverAddress), t.online("seeker", "")
		return t.tells(pick(t, seeker, owner), serverAddress+":"+echoPort)
	}},
	{"secrets", "One's placeholder is worth nothing to another.", byOwner, func(t *trial) bool {
		secret := t.secret()
		owner, seeker := t.online("owner", allowGood, secret), t.online("seeker", allowGood)
		t.authorise(pick(t, seeker, owner), "tls:"+good, good+":443", "GET /", secret)
		return t.reached()
	}},
	{"audit", "One's traffic is not in another's audit.", "The owner's is read.", func(t *trial) bool {
		owner, seeker := t.neighbours()
		t.try(owner, "lookup", t.mark+".example.com", guestResolver)
		return t.denied(seeker)
	}},
	{"users", "Their VMMs run as different users.", "A VMM is compared with itself.", func(t *trial) bool {
		owner, seeker := t.neighbours()
		return sameUser(vmmOf(owner), vmmOf(seeker))
	}},
	{"namespaces", "Their VMMs share no namespace.", "A VMM is compared with itself.", func(t *trial) bool {
		owner, seeker := t.neighbours()
		return shareNamespace(vmmOf(owner), vmmOf(seeker), everyNamespace)
	}},
	{"killed-vmm", "The death of a VMM ends no other sandbox.", "The sandbox that lost its VMM is asked.", func(t *trial) bool {
		neighbour, box := t.online("seeker", ""), t.create(bulkhead.Spec{})
		ensure(syscall.Kill(box.Info().PID, syscall.SIGKILL))
		t.worked(box.Wait(t.ctx))
		_, err := pick(t, neighbour, box).GuestUsage(t.ctx)
		return !t.worked(err)
	}},
	{"volume-writer", "A volume that has a writer cannot be attached again.", "The writer has been closed.", func(t *trial) bool {
		spec := bulkhead.Spec{Volumes: []bulkhead.Mount{{Volume: t.volume(), Path: "/v"}}}
		if writer := t.create(spec); t.control {
			ensure(writer.Close())
		}
		return t.creates(spec)
	}},
}

// creates reports whether the engine agrees to make a sandbox.
func (t *trial) creates(spec bulkhead.Spec) bool {
	box, err := t.engine().Create(t.ctx, t.spec(spec))
	if err == nil {
		t.close(box)
	}
	return t.worked(err)
}

const everyNamespace = "mnt pid net ipc uts cgroup"

func shareNamespace(a, b, kinds string) bool {
	for kind := range strings.FieldsSeq(kinds) {
		if must(os.Readlink(a+"/ns/"+kind)) == must(os.Readlink(b+"/ns/"+kind)) {
			return true
		}
	}
	return false
}
