package fleet

import (
	"bytes"
	"crypto/sha256"
	"math/rand/v2"
	"slices"
)

// rootBonus is how much fuller a worker may be, and still be chosen for having the root.
const rootBonus = 0.1

// openLocked returns the workers that take new sandboxes. Just after the API server has been down none
// may show as ready, and then those that answer will do.
func (ps *Peers) openLocked(except []*Peer) []*Peer {
	ready, others := make([]*Peer, 0, len(ps.sorted)), []*Peer(nil)
	for _, p := range ps.sorted {
		switch {
		case p.down || p.status.Draining || p.member.Terminating || slices.Contains(except, p):
		case p.member.Ready:
			ready = append(ready, p)
		case p.roots != nil:
			others = append(others, p)
		}
	}
	if len(ready) == 0 {
		return others
	}
	return ready
}

func (p *Peer) fullnessLocked(root string) float64 {
	load := p.status.Load + float64(p.creating)*p.status.Step
	if p.roots[root] {
		load -= rootBonus
	}
	return load
}

func emptiestLocked(candidates []*Peer, root string) (best *Peer) {
	for _, p := range candidates {
		if best == nil || p.fullnessLocked(root) < best.fullnessLocked(root) {
			best = p
		}
	}
	return best
}

// Choose returns the emptier of two open workers and of one that has the root, or nil. Chance keeps
// routers that know the same from all choosing the same.
func (ps *Peers) Choose(root string, except []*Peer) *Peer {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	open := ps.openLocked(except)
	if len(open) < 2 {
		return emptiestLocked(open, root)
	}
	first := rand.N(len(open))
	candidates := []*Peer{open[first], open[(first+1+rand.N(len(open)-1))%len(open)]}
	if holders := slices.DeleteFunc(open, func(p *Peer) bool { return !p.roots[root] }); len(holders) > 0 {
		candidates = append(candidates, holders[rand.N(len(holders))])
	}
	return emptiestLocked(candidates, root)
}

// Emptiest returns the open worker with the least load, or nil.
func (ps *Peers) Emptiest(except []*Peer) *Peer {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return emptiestLocked(ps.openLocked(except), "")
}

// Expect counts a sandbox that is on its way to the worker, until done.
func (p *Peer) Expect() (done func(arrived bool)) {
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	p.creating++
	return func(arrived bool) {
		p.peers.mu.Lock()
		defer p.peers.mu.Unlock()
		p.creating--
		if arrived {
			p.status.Load += p.status.Step
		}
	}
}

// Ranked returns all the workers in an order that follows from key, and that changes little as others come and go.
func (ps *Peers) Ranked(key string) []*Peer {
	all, _ := ps.All()
	scores := make(map[*Peer][]byte, len(all))
	for _, p := range all {
		sum := sha256.Sum256([]byte(p.Name + key))
		scores[p] = sum[:]
	}
	return slices.SortedFunc(slices.Values(all), func(a, b *Peer) int { return bytes.Compare(scores[a], scores[b]) })
}

// ByHash returns the first open worker of Ranked, or nil.
func (ps *Peers) ByHash(key string, except []*Peer) *Peer {
	ranked := ps.Ranked(key)
	ps.mu.Lock()
	open := ps.openLocked(except)
	ps.mu.Unlock()
	for _, p := range ranked {
		if slices.Contains(open, p) {
			return p
		}
	}
	return nil
}

// Wardens returns the first n workers that the cluster has as ready. The first looks after what is in the
// remote store, and all watch the leases. Nothing rests on there being only one first.
func (ps *Peers) Wardens(n int) (wardens []*Peer) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, p := range ps.sorted {
		if p.member.Ready && len(wardens) < n {
			wardens = append(wardens, p)
		}
	}
	return wardens
}
