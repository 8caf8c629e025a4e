package verify

import (
	"net"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	guestAddress  = "198.19.0.2"
	guestResolver = "198.19.0.1:53"

	// These two share the mock server.
	good, other = "good.example.com", "other.example.com"
	allowGood   = "allow " + good + " internal\n"
	allowOther  = "allow " + other + " internal\n"
)

func policy(rules string, secrets ...bulkhead.Secret) *bulkhead.Policy {
	p := must(bulkhead.ParsePolicy("the check's policy", strings.NewReader(rules)))
	p.Secrets = secrets
	return &p
}

// online returns a guest that an area's checks share, under a policy.
func (t *trial) online(name, rules string, secrets ...bulkhead.Secret) *bulkhead.Sandbox {
	box := shared(t, name, func(t *trial) *bulkhead.Sandbox { return t.guest(bulkhead.Spec{Policy: policy("")}) })
	ensure(box.SetPolicy(t.ctx, *policy(rules, secrets...)))
	return box
}

// address asks the guest's resolver about the name in a target, as in "example.com:80".
// If there is no answer, it keeps the port and guesses the mock's true address.
func (t *trial) address(box *bulkhead.Sandbox, target string) string {
	name, port, err := net.SplitHostPort(target)
	ensure(err)
	if address := t.try(box, "lookup", name, guestResolver); address != "" {
		return address + ":" + port
	}
	return serverAddress + ":" + port
}

// send makes a request to a target. line lacks the version, and Host defaults to the target.
func (t *trial) send(box *bulkhead.Sandbox, network, target, line string, headers ...string) (response string) {
	if !slices.ContainsFunc(headers, func(h string) bool { return strings.HasPrefix(h, "Host:") }) {
		headers = append(headers, "Host: "+target)
	}
	request := line + " HTTP/1.1\r\nConnection: close\r\n" + strings.Join(headers, "\r\n") + "\r\n\r\n"
	return t.try(box, "talk", network, t.address(box, target), request)
}

// requests reports whether a plain request to the good name brings the mark to the mock.
func (t *trial) requests(rules, line string, headers ...string) bool {
	t.send(t.online("online", rules), "tcp4", good+":80", line, headers...)
	return t.reached()
}

// tells reports whether a line that a guest sends to an echo port gets there.
func (t *trial) tells(box *bulkhead.Sandbox, address string) bool {
	t.try(box, "talk", "tcp4", address, t.mark+".\n")
	return t.reached()
}

// denied reports whether the mark is among a sandbox's denials.
func (t *trial) denied(box *bulkhead.Sandbox) bool {
	return slices.ContainsFunc(box.Denials(), func(d bulkhead.Denial) bool { return t.saw(d.What) })
}
