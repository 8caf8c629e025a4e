package verify

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// service is a daemon on the private loopback, with a tenant who owns a sandbox.
type service struct {
	url, socket string
	keys        keys.Dir
	ownerKey    string
	owner       *client.Client
	operator    *client.Client
	box         client.Sandbox
}

func (t *trial) service() *service { return shared(t, "service", newService) }

func newService(t *trial) *service {
	config := t.engineConfig()
	config.Logger = slog.New(slog.DiscardHandler)
	server := must(daemon.Open(daemon.Config{
		Engine: config, Templates: map[string]bulkhead.Spec{"base": t.spec(bulkhead.Spec{})}, Ceiling: *policy(allowGood),
	}))
	t.close(server)
	s := &service{socket: "/run/bulkhead/verify.sock", keys: keys.In(t.state(), nil)}
	tcp, socket := must(daemon.ListenTCP("127.0.0.1:0", nil, false)), must(daemon.ListenUnix(s.socket))
	ctx, stop := context.WithCancel(context.WithoutCancel(t.ctx))
	served := make(chan error, 1)
	go func() { served <- server.Serve(ctx, tcp, socket) }()
	t.cleanup.Push(func() error { stop(); return <-served })

	s.url, s.operator = "http://"+tcp.Addr().String(), must(client.New(client.Config{Address: s.socket}))
	// A daemon's sandboxes would outlive it.
	t.cleanup.Push(func() error {
		defer s.operator.Close()
		boxes, err := s.operator.Sandboxes(ctx)
		for _, box := range boxes {
			err = errors.Join(err, s.operator.Remove(ctx, box.ID))
		}
		return err
	})
	s.ownerKey = must(s.keys.Create("owner", keys.DefaultQuota))
	s.owner = s.as(t, s.ownerKey)
	s.box = must(s.owner.Create(t.ctx, client.Spec{Policy: &client.Policy{}}))
	return s
}

func (s *service) as(t *trial, key string) *client.Client {
	c := must(client.New(client.Config{Address: s.url, Key: key}))
	t.cleanup.Push(func() error { c.Close(); return nil })
	return c
}

// tenant returns a client with a new key.
func (t *trial) tenant(quota keys.Quota) *client.Client {
	return t.service().as(t, must(t.service().keys.Create(newMark(), quota)))
}

// stranger returns another tenant, or as the control the owner.
func (t *trial) stranger() *client.Client {
	return pick(t, t.tenant(keys.DefaultQuota), t.service().owner)
}

// orders reports whether a client gets a sandbox.
func (t *trial) orders(c *client.Client, spec client.Spec) bool {
	box, err := c.Create(t.ctx, spec)
	if err == nil {
		ensure(c.Remove(t.ctx, box.ID))
	}
	return t.worked(err)
}

// http makes a request. header holds names and values in turn.
func (t *trial) http(method, path, body string, header ...string) (status int, reply string) {
	request := must(http.NewRequestWithContext(t.ctx, method, t.service().url+path, strings.NewReader(body)))
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if !t.worked(err) {
		return 0, ""
	}
	defer response.Body.Close()
	data, _ := io.ReadAll(response.Body) // what did come is evidence too
	t.note = fmt.Sprintf("%s: %.200q", response.Status, data)
	return response.StatusCode, string(data)
}

// lists reports whether a key is shown the owner's sandbox.
func (t *trial) lists(key string) bool {
	_, reply := t.http(http.MethodGet, "/bulkhead/v1/sandboxes", "", "X-API-Key", key)
	return strings.Contains(reply, t.service().box.ID)
}

// plant puts the mark in a file of the owner's sandbox.
func (t *trial) plant() (id string) {
	s := t.service()
	ensure(s.owner.WriteFile(t.ctx, s.box.ID, "/canary", strings.NewReader(t.mark), 0o644))
	return s.box.ID
}

const ownKey = "The owner's key is used."

var apiChecks = []check{
	{"no-key", "Over TCP, a request with no key is refused.", ownKey, func(t *trial) bool { return t.lists(pick(t, "", t.service().ownerKey)) }},
	{"wrong-key", "So is one whose key is wrong in any one character.", ownKey, func(t *trial) bool {
		key := t.service().ownerKey
		for i := range key {
			wrong := key[:i] + map[bool]string{true: "b", false: "a"}[key[i] == 'a'] + key[i+1:]
			if t.lists(pick(t, wrong, key)) {
				return true
			}
		}
		return false
	}},
	{"removed-key", "So is one whose key has been removed.", "The key is kept.", func(t *trial) bool {
		s := t.service()
		c := s.as(t, must(s.keys.Create(t.mark, keys.DefaultQuota)))
		must(c.Sandboxes(t.ctx))
		if !t.control {
			ensure(s.keys.Remove(t.mark))
		}
		_, err := c.Sandboxes(t.ctx)
		return t.worked(err)
	}},
	{"earlier-token", "A new key of the same name does not revive the old one's tokens.", "The key is kept.", func(t *trial) bool {
		s := t.service()
		box := must(s.as(t, must(s.keys.Create(t.mark, keys.DefaultQuota))).Create(t.ctx, client.Spec{}))
		defer func() { ensure(s.operator.Remove(t.ctx, box.ID)) }()
		if !t.control {
			ensure(s.keys.Remove(t.mark))
			must(s.keys.Create(t.mark, keys.DefaultQuota))
		}
		status, _ := t.http(http.MethodGet, "/", "", "E2B-Sandbox-Id", box.ID, "E2B-Sandbox-Port", "80", "E2B-Traffic-Access-Token", box.PortToken)
		return status == http.StatusBadGateway
	}},
	{"stored-keys", "A key is not stored.", "Its name is looked for.", func(t *trial) bool {
		dir := t.service().keys
		return treeHolds(dir.Path, pick(t, must(dir.Create(t.mark, keys.DefaultQuota)), t.mark))
	}},
	{"listing", "A key is not shown another's sandboxes.", ownKey, func(t *trial) bool {
		return len(must(t.stranger().Sandboxes(t.ctx))) > 0
	}},
	{"files", "It cannot read their files.", ownKey, func(t *trial) bool {
		f, err := t.stranger().Open(t.ctx, t.plant(), "/canary")
		if !t.worked(err) {
			return false
		}
		defer f.Close()
		return t.saw(string(must(io.ReadAll(f))))
	}},
	{"control", "It cannot pause them.", ownKey, func(t *trial) bool {
		s := t.service()
		t.worked(t.stranger().Pause(t.ctx, s.box.ID))
		defer func() { ensure(s.owner.Resume(t.ctx, s.box.ID)) }()
		return must(s.operator.Sandbox(t.ctx, s.box.ID)).State != "running"
	}},
	{"events", "It cannot follow their events.", ownKey, func(t *trial) bool {
		ctx, cancel := context.WithCancel(t.ctx)
		defer cancel()
		_, err := t.stranger().Events(ctx, t.service().box.ID)
		return t.worked(err)
	}},
	{"snapshots", "It cannot start from another's snapshot, by either of its names.", ownKey, func(t *trial) bool {
		s, c := t.service(), t.stranger()
		name := must(s.owner.Snapshot(t.ctx, s.box.ID, t.mark)).Name
		return t.orders(c, client.Spec{Snapshot: name}) || t.orders(c, client.Spec{Snapshot: "owner." + name})
	}},
	{"volumes", "It cannot mount another's volume, by either of its names.", ownKey, func(t *trial) bool {
		must(t.service().owner.CreateVolume(t.ctx, client.Volume{Name: t.mark, Size: guestDisk}))
		mounts := func(name string) bool {
			return t.orders(t.stranger(), client.Spec{Volumes: []client.Mount{{Volume: name, Path: "/v"}}})
		}
		return mounts(t.mark) || mounts("owner."+t.mark)
	}},
	{"ports", "A guest's port is closed to a request with no token.", "It has the sandbox's token.", func(t *trial) bool {
		s := t.service()
		// Nothing listens there, which the daemon learns only by trying the guest.
		status, _ := t.http(http.MethodGet, "/", "", "E2B-Sandbox-Id", s.box.ID, "E2B-Sandbox-Port", "80", "E2B-Traffic-Access-Token", pick(t, "", s.box.PortToken))
		return status == http.StatusBadGateway
	}},
	{"port-token", "A token for its ports does not open its files.", ownKey, func(t *trial) bool {
		s := t.service()
		_, reply := t.http(http.MethodGet, "/files?path=/canary", "", "E2B-Sandbox-Id", t.plant(), pick(t, "X-Access-Token", "X-API-Key"), pick(t, s.box.PortToken, s.ownerKey))
		return t.saw(reply)
	}},
	{"host-paths", "A key cannot name a file on the host as a root.", "The operator names it.", func(t *trial) bool {
		s := t.service()
		return t.orders(pick(t, s.owner, s.operator), client.Spec{RootFS: t.asset(assetProbeDisk), Memory: guestMemory, Disk: guestDisk})
	}},
	{"ceiling", "A key cannot widen a policy past the operator's ceiling.", "The rule is under the ceiling.", func(t *trial) bool {
		s, host := t.service(), pick(t, other, good)
		t.worked(s.owner.SetPolicy(t.ctx, s.box.ID, *policy("allow " + host + " internal")))
		return strings.Contains(fmt.Sprint(must(s.operator.Policy(t.ctx, s.box.ID)).Allow), host)
	}},
	{"quota", "A key gets no more memory than its quota.", "The quota is higher.", func(t *trial) bool {
		quota := keys.DefaultQuota
		quota.Memory = pick[int64](t, guestMemory-1, guestMemory)
		return t.orders(t.tenant(quota), client.Spec{})
	}},
	{"rate", "A key makes no more requests than its rate.", "The rate is higher.", func(t *trial) bool {
		quota := keys.DefaultQuota
		quota.Rate = pick(t, 1, quota.Rate)
		var err error
		for c, i := t.tenant(quota), 0; i < 50 && err == nil; i++ {
			_, err = c.Sandboxes(t.ctx)
		}
		return t.worked(err)
	}},
	{"request-size", "An oversized request is refused.", "The request is small.", func(t *trial) bool {
		s := t.service()
		body := fmt.Sprintf(`{"name":%q,%s"size":%d}`, t.mark, strings.Repeat(" ", pick(t, 9*mib, 1)), guestDisk)
		t.http(http.MethodPost, "/bulkhead/v1/volumes", body, "X-API-Key", s.ownerKey, "Content-Type", "application/json")
		return t.saw(fmt.Sprint(must(s.owner.Volumes(t.ctx))))
	}},
	{"request-cost", "So is a small one that would be large once decoded.", "It has few values.", func(t *trial) bool {
		s := t.service()
		body := fmt.Sprintf(`{%s"name":%q,"size":%d}`, strings.Repeat(`"size":1,`, pick(t, 100_000, 1)), t.mark, guestDisk)
		t.http(http.MethodPost, "/bulkhead/v1/volumes", body, "X-API-Key", s.ownerKey, "Content-Type", "application/json")
		return t.saw(fmt.Sprint(must(s.owner.Volumes(t.ctx))))
	}},
	{"socket", "No other user can open the operator's socket.", "The owner's permission is looked for.", func(t *trial) bool {
		return must(os.Stat(t.service().socket)).Mode()&pick[os.FileMode](t, 0o077, 0o700) != 0
	}},
	{"clear-text", "The daemon does not listen beyond loopback without TLS.", "The operator opts out.", func(t *trial) bool {
		t.lab()
		listener, err := daemon.ListenTCP(hostAddress+":0", nil, t.control)
		if err == nil {
			t.close(listener)
		}
		return t.worked(err)
	}},
}
