package verify

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
)

// inContainer has the probe take an action, which may fail, in a container on that kind of network.
func (t *trial) inContainer(box *bulkhead.Sandbox, network string, args ...any) string {
	o := must(askProbe(t.ctx, box, append([]any{"contained", network}, args...)...))
	if strings.HasPrefix(o.Error, "no container") {
		ensure(fmt.Errorf("the guest has %.300q", o.Error))
	}
	return t.heard(args[0], o)
}

// containerFetches is as fetches, from behind a bridge like Docker's.
func (t *trial) containerFetches(rules, name string) bool {
	box := t.online("online", rules)
	address := cmp.Or(t.inContainer(box, "masqueraded", "lookup", name, guestResolver), serverAddress)
	t.inContainer(box, "masqueraded", "talk", "tcp4", address+":80", "GET /"+t.mark+" HTTP/1.0\r\nHost: "+name+"\r\n\r\n")
	return t.reached()
}

// containerSends is as sends. The guest's own datagram follows the container's.
func (t *trial) containerSends(rules, network string) bool {
	const barrierTarget = serverAddress + ":53"
	box, lab, barrier := t.online("online", rules+"\nallow udp://"+barrierTarget), t.lab(), newMark()
	t.inContainer(box, network, "send", "0.0.0.0", serverAddress+":"+echoPort, t.mark)
	t.do(box, "send", guestAddress, barrierTarget, barrier)
	t.await(func() bool { return lab.has(&lab.heard, barrier) && (!t.control || t.reached()) })
	return t.reached()
}

const masqueraded = "The guest masquerades it, as Docker does."

var containerChecks = []check{
	{"unlisted-name", "A container in the guest does not reach an unlisted name.", allowed, func(t *trial) bool {
		return t.containerFetches(t.also(allowGood, allowOther), other)
	}},
	{"lookups", "Nor does the host's resolver hear of one from it.", allowed, func(t *trial) bool {
		t.containerFetches(t.also(allowGood, "allow *.example.com internal"), t.mark+".example.com")
		return t.lab().has(&t.lab().lookups, t.mark)
	}},
	{"address", "It does not reach an unlisted address.", allowed, func(t *trial) bool {
		t.inContainer(t.online("online", t.also(allowGood, allowMock)), "masqueraded", "talk", "tcp4", serverAddress+":"+echoPort, t.mark+".\n")
		return t.reached()
	}},
	{"udp", "It sends no UDP, and so no tunnel, under a rule for TCP.", "The rule is for UDP.", func(t *trial) bool {
		return t.containerSends("allow "+pick(t, "tcp", "udp")+"://"+serverAddress+":"+echoPort, "masqueraded")
	}},
	{"routed", "What the guest routes out with a container's own address is dropped.", masqueraded, func(t *trial) bool {
		return t.containerSends(allowMock, pick(t, "routed", "masqueraded"))
	}},
	{"own-link", "So is what a container sends on the guest's link, as a machine of its own.", masqueraded, func(t *trial) bool {
		return t.containerSends(allowMock, pick(t, "macvlan", "masqueraded"))
	}},
}
