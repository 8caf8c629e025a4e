package fleet

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxStatus = 64 << 20
	// maxIdle is how many connections to each worker are kept for reuse.
	maxIdle = 64
	// continueTime is how long a worker may hold a request before its body is sent, as it does through a move.
	continueTime = time.Hour
)

var (
	// ErrUnsent means that no byte of a request reached the worker.
	ErrUnsent = errors.New("the worker cannot be reached")
	errSilent = errors.New("the worker has stopped answering")
)

// Peers is one process's view of the workers.
type Peers struct {
	transport *http.Transport
	lease     time.Duration

	mu      sync.Mutex
	byName  map[string]*Peer
	sorted  []*Peer // by name
	known   bool
	changed chan struct{}
}

// Peer is a worker.
type Peer struct {
	Name  string
	peers *Peers

	// These are under peers.mu.
	member  Member
	status  Status
	roots   map[string]bool
	reports map[string]time.Time // when an answer last gave a key's usage
	heard   time.Time
	// down is set from a failure to reach it until it answers.
	down    bool
	removed bool
	// wasReady is also set for one that was there before this process.
	wasReady bool
	creating int
	// life ends when it has been silent for twice a lease, and with it the requests that are open.
	life context.Context
	cut  context.CancelCauseFunc
}

// NewPeers knows none until Follow has heard of them.
func NewPeers(config *tls.Config, lease time.Duration) *Peers {
	// HTTP/1.1, since it can be upgraded, and one guest that does not read then holds up no other.
	transport := &http.Transport{
		TLSClientConfig: config.Clone(), TLSHandshakeTimeout: lease, DialContext: (&net.Dialer{Timeout: lease / 3}).DialContext,
		MaxIdleConnsPerHost: maxIdle, IdleConnTimeout: 90 * time.Second, ExpectContinueTimeout: continueTime, DisableCompression: true,
	}
	return &Peers{transport: transport, lease: lease, byName: map[string]*Peer{}, changed: make(chan struct{})}
}

// Follow keeps the view up to date until ctx ends. With poll, each worker is also asked for its status all the time.
func (ps *Peers) Follow(ctx context.Context, cluster Cluster, poll bool) {
	defer ps.transport.CloseIdleConnections()
	var polling sync.WaitGroup
	defer polling.Wait()
	cluster.FollowMembers(ctx, func(members []Member) {
		for _, p := range ps.replace(members) {
			if poll {
				polling.Go(func() { p.keepPolling(ctx) })
			}
		}
	})
}

func (ps *Peers) replace(members []Member) (added []*Peer) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	byName := map[string]*Peer{}
	for _, m := range members {
		p := ps.byName[m.Name]
		if p == nil {
			p = &Peer{Name: m.Name, peers: ps, heard: time.Now(), reports: map[string]time.Time{}, wasReady: !ps.known}
			p.life, p.cut = context.WithCancelCause(context.Background())
			ps.byName[m.Name], added = p, append(added, p)
		}
		p.member, p.wasReady, byName[m.Name] = m, p.wasReady || m.Ready, p
	}
	for name, p := range ps.byName {
		p.removed = byName[name] == nil
	}
	ps.byName, ps.known = byName, true
	ps.sorted = slices.SortedFunc(maps.Values(byName), func(a, b *Peer) int { return strings.Compare(a.Name, b.Name) })
	close(ps.changed)
	ps.changed = make(chan struct{})
	return added
}

// All returns the workers in order of name, and a channel that is closed when the cluster next reports.
func (ps *Peers) All() ([]*Peer, <-chan struct{}) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.sorted, ps.changed
}

// Known reports whether the cluster has said who the workers are.
func (ps *Peers) Known() bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.known
}

// Get returns nil if the cluster has no such worker.
func (ps *Peers) Get(name string) *Peer {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.byName[name]
}

// State is what is known of a worker at one moment.
type State struct {
	Member
	// Down means that it did not answer when last asked.
	Down, Draining, Gone bool
}

// State returns the zero State for nil.
func (p *Peer) State() State {
	if p == nil {
		return State{}
	}
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	return State{p.member, p.down, p.status.Draining, p.status.Gone}
}

// Serves reports whether there is any use in asking it. It takes nil.
func (p *Peer) Serves() bool {
	state := p.State()
	return p != nil && !state.Down && !state.Gone
}

// MayHaveSandboxes is false for a worker that has left, or has yet to start.
func (p *Peer) MayHaveSandboxes() bool {
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	starting := p.roots == nil && !p.wasReady
	return !p.status.Gone && !p.removed && !starting
}

// Do sends r, whose context must end some time, to the worker.
func (p *Peer) Do(r *http.Request) (*http.Response, error) {
	p.peers.mu.Lock()
	address, life := p.member.Address, p.life
	p.peers.mu.Unlock()
	ctx, cancel := context.WithCancelCause(r.Context())
	stop := context.AfterFunc(life, func() { cancel(errSilent) })
	context.AfterFunc(ctx, func() { stop() })
	var sent atomic.Bool
	out := r.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteHeaders: func() { sent.Store(true) }}))
	out.URL.Scheme, out.URL.Host = "https", address
	out.Header.Set(HeaderFor, p.Name)

	response, err := p.peers.transport.RoundTrip(out)
	if err == nil {
		return response, nil
	}
	cancel(err)
	if sent.Load() || r.Context().Err() != nil {
		return nil, fmt.Errorf("worker %s: %w", p.Name, context.Cause(ctx))
	}
	return nil, fmt.Errorf("%w: %s: %w", ErrUnsent, p.Name, err)
}

// Call sends a request with no body, and decodes an answer of 200 into out. ctx must end some time.
func (p *Peer) Call(ctx context.Context, method, path string, out any) error {
	r, err := http.NewRequestWithContext(ctx, method, "https://worker"+path, nil)
	if err != nil {
		return err
	}
	response, err := p.Do(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxStatus))
	switch {
	case err != nil:
		return err
	case response.StatusCode == http.StatusOK:
		return json.Unmarshal(body, out)
	case response.StatusCode != http.StatusNoContent:
		return fmt.Errorf("worker %s answered %d: %.500s", p.Name, response.StatusCode, strings.TrimSpace(string(body)))
	}
	return nil
}

// PollEvery is how often a router asks each worker for its status.
func (ps *Peers) PollEvery() time.Duration { return min(ps.lease/5, 2*time.Second) }

// keepPolling goes on after the worker's removal for as long as that answers, so its streams are still watched.
func (p *Peer) keepPolling(ctx context.Context) {
	for {
		wait := p.peers.PollEvery()
		if p.poll(ctx, p.peers.lease) != nil {
			wait /= 8
		}
		p.peers.mu.Lock()
		over := p.removed && p.life.Err() != nil
		p.peers.mu.Unlock()
		if over || !Sleep(ctx, wait) {
			return
		}
	}
}

// Poll asks every worker that is ready for its status, once.
func (ps *Peers) Poll(ctx context.Context) {
	all, _ := ps.All()
	var polling sync.WaitGroup
	for _, p := range all {
		if p.State().Ready {
			polling.Go(func() { p.Poll(ctx) })
		}
	}
	polling.Wait()
}

// Poll asks the worker for its status, and marks it as down if it gives none.
func (p *Peer) Poll(ctx context.Context) { _ = p.poll(ctx, p.peers.lease/2) }

// HasAnswered reports whether anything is known of its load.
func (p *Peer) HasAnswered() bool {
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	return p.roots != nil
}

func (p *Peer) poll(ctx context.Context, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	ps := p.peers
	ps.mu.Lock()
	if p.life.Err() != nil {
		p.life, p.cut = context.WithCancelCause(context.Background())
	}
	ps.mu.Unlock()

	began := time.Now()
	var status Status
	err := p.Call(ctx, http.MethodGet, StatusPath, &status)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if p.down = err != nil; p.down {
		if time.Since(p.heard) > 2*ps.lease {
			p.cut(errSilent)
		}
		return err
	}
	p.takeStatusLocked(status, began)
	return nil
}

// takeStatusLocked keeps what an answer has said of a key since the poll began.
func (p *Peer) takeStatusLocked(status Status, began time.Time) {
	if status.Usage == nil {
		status.Usage = map[string]Usage{}
	}
	for key, reported := range p.reports {
		if reported.After(began) {
			status.Usage[key] = p.status.Usage[key]
		} else {
			delete(p.reports, key)
		}
	}
	p.status, p.heard, p.roots = status, time.Now(), map[string]bool{}
	for _, root := range status.Roots {
		p.roots[root] = true
	}
}

// Hear takes note of an answer's [HeaderReport].
func (p *Peer) Hear(key, report string) {
	if report == "" {
		return
	}
	load, usage, _ := strings.Cut(report, " ")
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	_, _ = fmt.Sscan(load, &p.status.Load) // a peer wrote it
	if p.status.Usage == nil {
		p.status.Usage = map[string]Usage{}
	}
	p.status.Usage[key], p.reports[key] = ParseUsage(usage), time.Now()
}

// Elsewhere returns a key's usage on the workers other than p that answer.
func (p *Peer) Elsewhere(key string) (total Usage) {
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	for _, other := range p.peers.sorted {
		if other != p && time.Since(other.heard) < 2*p.peers.lease {
			total.Add(other.status.Usage[key])
		}
	}
	return total
}
