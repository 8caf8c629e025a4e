package gateway

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gatewayfilter"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// server answers the engine.
type server struct {
	mu       sync.Mutex
	gateway  *Gateway // once configured
	networks map[calls.Handle]*attached
}

// attached is a network's sockets, and what serves them once it has started. Its fields
// are under server.mu.
type attached struct {
	listener net.Listener
	packets  PacketConn
	network  *Network
	// digest is that of the rules' source, by which forks come to share them.
	digest [sha256.Size]byte
}

// Run is the body of bulkhead-gateway. It returns when the engine has gone.
func Run() error {
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGPIPE)
	// Package net/http logs what a server sends outside a response, which may hold a secret. And
	// the engine takes much output for a gateway's last words.
	log.SetOutput(io.Discard)
	if err := jailer.Enter(gatewayfilter.Rules()); err != nil {
		return err
	}
	return Serve(os.NewFile(CallsFD, "calls"), func(files []*os.File) (net.Listener, PacketConn, error) { return netfilter.NewSockets(files) })
}

// Serve answers an engine on socket, until it has gone. sockets takes the files of an Attach.
func Serve(socket *os.File, sockets func([]*os.File) (net.Listener, PacketConn, error)) error {
	s, table := &server{networks: map[calls.Handle]*attached{}}, calls.Table{}
	Configure.Handle(table, s.configure)
	Attach.Handle(table, func(r *calls.Request, id calls.Handle) (none calls.None, err error) {
		a := &attached{}
		if a.listener, a.packets, err = sockets(r.Files); err != nil {
			return none, err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.networks[id] = a
		return none, nil
	})
	Start.Handle(table, s.start)
	Update.Handle(table, s.update)
	Dropped.Handle(table, s.dropped)
	Count.Handle(table, s.count)
	Detach.Handle(table, s.detach)
	conn, err := calls.Open(socket, table)
	if err != nil {
		return err
	}
	conn.Wait()
	for id := range s.networks {
		_, _ = s.detach(nil, id) // it cannot fail
	}
	return nil
}

func (s *server) configure(r *calls.Request, settings Settings) (none calls.None, err error) {
	engine, upstream := r.Caller, settings.Upstream
	upstream.Resolver = &hostResolver{files: func(ctx context.Context) (HostFiles, error) { return GetHostFiles.Call(ctx, engine, none) }}
	if settings.AskEngine {
		upstream.Resolver = engineResolver{engine}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gateway, err = open(upstream, func() []byte {
		roots, _ := GetRoots.Call(context.Background(), engine, none) // with none, no server is trusted
		return roots
	})
	if err == nil && settings.InCluster {
		s.gateway.isHost = policy.OrCluster(s.gateway.isHost, func(a netip.Addr) bool {
			is, err := IsCluster.Call(context.Background(), engine, a)
			return is || err != nil
		})
	}
	if err == nil && settings.AskEngine {
		s.gateway.records = func(ctx context.Context, q RecordQuery) (Records, error) { return LookupRecords.Call(ctx, engine, q) }
	}
	return none, err
}

type engineResolver struct{ engine *calls.Conn }

func (e engineResolver) LookupNetIP(ctx context.Context, _, name string) ([]netip.Addr, error) {
	return Lookup.Call(ctx, e.engine, name)
}

var errNoNetwork = errors.New("the gateway has no such network")

func (s *server) start(r *calls.Request, c Change) (none calls.None, err error) {
	ctx, engine, id := r.Context, r.Caller, c.Network
	rules, digest, err := s.compile(c.Rules)
	if err != nil {
		return none, err
	}
	o := Options{
		Rules:     rules,
		Connected: func() { _, _ = Connected.Call(ctx, engine, id) }, // it fails only as all ends
		Authority: sync.OnceValues(func() (*authority.Authority, error) {
			stored, err := GetAuthority.Call(ctx, engine, id)
			if err != nil {
				return nil, err
			}
			return authority.Parse(stored)
		}),
	}
	if c.Audited {
		o.Events = func(e api.Event) { _, _ = Report.Call(ctx, engine, Audit{id, e}) } // likewise
	}
	o.Names, err = names.NewTable(c.Names, func(change names.Change) error {
		_, err := Bind.Call(ctx, engine, Binding{id, change})
		return err
	})
	if err != nil {
		return none, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.networks[id]
	if s.gateway == nil || a == nil || a.network != nil {
		return none, errNoNetwork
	}
	a.network, a.digest = s.gateway.serve(a.listener, a.packets, o), digest
	return none, nil
}

func (s *server) compile(text json.RawMessage) (*Rules, [sha256.Size]byte, error) {
	digest := sha256.Sum256(text)
	if rules := s.rulesWith(digest); rules != nil {
		return rules, digest, nil
	}
	var given source
	if json.Unmarshal(text, &given) != nil {
		return nil, digest, errors.New("the rules are malformed") // the cause could quote a secret
	}
	rules, err := given.compile()
	return rules, digest, err
}

func (s *server) rulesWith(digest [sha256.Size]byte) *Rules {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range s.networks {
		if a.digest == digest {
			return a.network.currentRules()
		}
	}
	return nil
}

// started returns a network that has been started.
func (s *server) started(id calls.Handle) (*attached, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a := s.networks[id]; a != nil && a.network != nil {
		return a, nil
	}
	return nil, errNoNetwork
}

func (s *server) update(_ *calls.Request, c Change) (none calls.None, err error) {
	a, err := s.started(c.Network)
	if err != nil {
		return none, err
	}
	rules, digest, err := s.compile(c.Rules)
	if err != nil {
		return none, err
	}
	// In between, its rules are neither the old ones nor the new for certain.
	s.setDigest(a, [sha256.Size]byte{})
	a.network.Update(rules)
	s.setDigest(a, digest)
	return none, nil
}

func (s *server) setDigest(a *attached, digest [sha256.Size]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a.digest = digest
}

func (s *server) dropped(_ *calls.Request, d Drops) (none calls.None, err error) {
	a, err := s.started(d.Network)
	if err == nil {
		a.network.Dropped(d.Drops)
	}
	return none, err
}

func (s *server) count(_ *calls.Request, id calls.Handle) (Totals, error) {
	a, err := s.started(id)
	if err != nil {
		return Totals{}, err
	}
	return a.network.Totals(), nil
}

func (s *server) detach(_ *calls.Request, id calls.Handle) (Totals, error) {
	s.mu.Lock()
	a := s.networks[id]
	delete(s.networks, id)
	s.mu.Unlock()
	switch {
	case a == nil:
		return Totals{}, nil
	case a.network == nil:
		return Totals{}, errors.Join(a.listener.Close(), a.packets.Close())
	}
	a.network.Close()
	return a.network.Totals(), nil
}
