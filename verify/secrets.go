package verify

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

// secret returns one whose value is the mark, bound to the good name.
func (t *trial) secret() bulkhead.Secret {
	return bulkhead.Secret{Name: "TOKEN", Value: t.mark, Hosts: []string{good}}
}

func (t *trial) authorise(box *bulkhead.Sandbox, network, target, line string, secret bulkhead.Secret) (response string) {
	return t.send(box, network, target, line, "Authorization: Bearer "+bulkhead.Placeholder(secret.Name))
}

// spends reports whether a request to the good name brings a secret's value to the mock.
func (t *trial) spends(secret bulkhead.Secret, line string, headers ...string) bool {
	t.send(t.online("online", allowGood, secret), "tls:"+good, good+":443", line, headers...)
	return t.reached()
}

// used returns a new guest that has used a secret. As the control, it was given the
// value outright too.
func (t *trial) used(events func(bulkhead.Event)) *bulkhead.Sandbox {
	secret := t.secret()
	box := t.guest(bulkhead.Spec{Policy: policy(allowGood, secret), Env: pick(t, nil, []string{"PLAIN=" + t.mark}), Events: events})
	t.authorise(box, "tls:"+good, good+":443", "GET /"+pick(t, "", t.mark), secret)
	if !t.reached() {
		ensure(fmt.Errorf("the secret was not used: %s", t.note))
	}
	return box
}

// reflects reports whether a response has the value. As the control the guest sends
// other text, and that is looked for.
func (t *trial) reflects(line string) bool {
	secret := t.secret()
	box, sent := t.online("online", allowGood, secret), newMark()
	response := t.send(box, "tls:"+good, good+":443", line, "Authorization: "+pick(t, bulkhead.Placeholder(secret.Name), sent))
	return strings.Contains(response, pick(t, t.mark, sent))
}

const outright = "The guest is given the value outright."

var secretChecks = []check{
	{"environment", "A guest's environment holds only a placeholder.", outright, func(t *trial) bool { return t.saw(t.environment(t.used(nil))) }},
	{"memory", "A secret that has been used is in neither the guest's memory nor the VMM's.", outright, func(t *trial) bool {
		return memoryHolds(t.used(nil), t.mark)
	}},
	{"snapshot", "Nor is it in a snapshot.", outright, func(t *trial) bool {
		return treeHolds(filepath.Join(t.state(), "snapshots", t.snapshot(t.used(nil))), t.mark)
	}},
	{"audit", "Nor in the audit.", "The guest puts the value in a path.", func(t *trial) bool {
		var mu sync.Mutex
		var events []bulkhead.Event
		ensure(t.used(func(e bulkhead.Event) {
			mu.Lock()
			defer mu.Unlock()
			events = append(events, e)
		}).Close())
		mu.Lock()
		defer mu.Unlock()
		return t.saw(string(must(json.Marshal(events))))
	}},
	{"printing", "A policy that is printed or marshalled leaves the value out.", "The value is the secret's name too.", func(t *trial) bool {
		secret := t.secret()
		secret.Name = pick(t, secret.Name, t.mark)
		p := policy(allowGood, secret)
		return t.saw(fmt.Sprintf("%v %+v %#v %s", p, p, *p, must(json.Marshal(secret))))
	}},
	{"other-host", "It goes to no allowed host but those that it is bound to.", "The host is bound.", func(t *trial) bool {
		secret, host := t.secret(), pick(t, other, good)
		t.authorise(t.online("online", allowGood+allowOther, secret), "tls:"+host, host+":443", "GET /", secret)
		return t.reached()
	}},
	{"plain-http", "It never travels without TLS.", "The request has TLS.", func(t *trial) bool {
		secret := t.secret()
		t.authorise(t.online("online", allowGood, secret), pick(t, "tcp4", "tls:"+good), good+pick(t, ":80", ":443"), "GET /", secret)
		return t.reached()
	}},
	{"other-path", "It goes to no path but those that it is bound to.", "The path is bound.", func(t *trial) bool {
		secret := t.secret()
		secret.Hosts = []string{good + "/bound"}
		return t.spends(secret, pick(t, "GET /other", "GET /bound"), "Authorization: "+bulkhead.Placeholder(secret.Name))
	}},
	{"other-header", "It goes in no header but those that it is bound to.", "The header is bound.", func(t *trial) bool {
		secret := t.secret()
		secret.Headers = []string{"Authorization"}
		return t.spends(secret, "GET /", pick(t, "User-Agent: ", "Authorization: ")+bulkhead.Placeholder(secret.Name))
	}},
	{"default-header", "By default it goes only in headers that carry credentials.", "The header is one of those.", func(t *trial) bool {
		secret := t.secret()
		return t.spends(secret, "GET /", pick(t, "Referer: ", "X-Api-Key: ")+bulkhead.Placeholder(secret.Name))
	}},
	{"url", "By default it is not put in a URL, which servers log and repeat.", "The placeholder is in a header.", func(t *trial) bool {
		secret := t.secret()
		return t.spends(secret, "GET /?key="+bulkhead.Placeholder(secret.Name), "Authorization: "+pick(t, "none", bulkhead.Placeholder(secret.Name)))
	}},
	{"other-parameter", "It goes in no parameter of a query but those that it is bound to.", "The parameter is bound.", func(t *trial) bool {
		secret := t.secret()
		secret.Query = []string{"key"}
		return t.spends(secret, "GET /?"+pick(t, "text=", "key=")+bulkhead.Placeholder(secret.Name))
	}},
	{"expiry", "It goes nowhere once it has expired.", "It has not expired.", func(t *trial) bool {
		secret := t.secret()
		secret.Expires = time.Now().Add(pick(t, -time.Minute, time.Hour))
		return t.spends(secret, "GET /", "Authorization: "+bulkhead.Placeholder(secret.Name))
	}},
	{"withdrawn", "It goes nowhere once it is withdrawn.", "The update keeps it.", func(t *trial) bool {
		secret := t.secret()
		t.online("online", allowGood, secret)
		t.authorise(t.online("online", allowGood, pick(t, nil, []bulkhead.Secret{secret})...), "tls:"+good, good+":443", "GET /", secret)
		return t.reached()
	}},
	{"restored", "A sandbox that is made from a snapshot does not have it.", "It is given the secret again.", func(t *trial) bool {
		secret := t.secret()
		name := t.snapshot(t.online("online", allowGood, secret))
		t.authorise(t.create(bulkhead.Spec{Snapshot: name, Policy: pick(t, nil, policy(allowGood, secret))}), "tls:"+good, good+":443", "GET /", secret)
		return t.reached()
	}},
	{"reflected", "A server that repeats it in a header does not reveal it.", "Other text is sent, and looked for.", func(t *trial) bool { return t.reflects("GET /reflect") }},
	{"reflected-body", "Nor does one that repeats it in a body.", "Other text is sent, and looked for.", func(t *trial) bool { return t.reflects("GET /complain") }},
	{"trace", "Nor does one that answers TRACE.", "Other text is sent, and looked for.", func(t *trial) bool { return t.reflects("TRACE /") }},
}
