package daemon

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// load is what some sandboxes take.
type load struct{ sandboxes, cpus, memory, disk int64 }

func loadOf(n, cpus int, memory, disk int64) load {
	return load{int64(n), int64(n) * int64(cpus), int64(n) * memory, int64(n) * disk}
}

func (l *load) add(more load) {
	*l = load{l.sandboxes + more.sandboxes, l.cpus + more.cpus, l.memory + more.memory, l.disk + more.disk}
}

// claim holds part of a key's quota for what is on its way, so that parallel calls cannot overshoot.
type claim struct {
	owner string
	quota load
	// seed is that of the sandboxes that it is for.
	seed string
	// once is a create's idempotency key.
	once string
	// name is that of the sandbox that it is for, if it has one.
	name string
	// elsewhere is what the key has on a fleet's other workers.
	elsewhere load
	// image is the stored name of the key's own image that it is for.
	image string
	done  chan struct{}
}

// reserve grants a claim, until release. If a sandbox has its idempotency key, it
// returns that instead.
func (s *Server) reserve(ctx context.Context, who caller, c *claim) (existing *sandbox, err error) {
	other := routingOf(ctx).elsewhere
	c.owner, c.done, c.elsewhere = who.Name, make(chan struct{}), load{other.Sandboxes, other.CPUs, other.Memory, other.Disk}
	for {
		existing, rival, err := s.tryReserve(who, c)
		if rival == nil {
			return existing, err
		}
		select {
		case <-rival.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *Server) tryReserve(who caller, c *claim) (existing *sandbox, rival *claim, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	quota := c.quota
	quota.add(c.elsewhere)
	quota.disk += s.tenant(c.owner).storedBytes
	claimed, named := map[string]bool{}, false
	for other := range s.claims {
		if other.owner != c.owner {
			continue
		}
		if c.once != "" && other.once == c.once || c.name != "" && other.name == c.name {
			return nil, other, nil
		}
		quota.add(other.quota)
		claimed[other.seed] = other.seed != ""
	}
	for _, b := range s.sandboxes {
		if b.owner != c.owner || claimed[b.first.Seed] {
			continue
		}
		if c.once != "" && b.first.Once == c.once {
			return b, nil, nil
		}
		named = named || c.name != "" && b.first.Name == c.name
		if s.worker.counts(b) {
			quota.add(b.load)
		}
	}
	if named {
		return nil, nil, causedBy(api.ErrExists, http.StatusConflict, fmt.Sprintf("a sandbox named %q already exists; remove it, or choose another name", c.name))
	}
	type bound struct {
		what               string
		asked, total, most int64
	}
	for _, b := range []bound{
		{"sandboxes", c.quota.sandboxes, quota.sandboxes, who.Quota.Sandboxes}, {"vCPUs", c.quota.cpus, quota.cpus, who.Quota.CPUs},
		{"bytes of memory", c.quota.memory, quota.memory, who.Quota.Memory}, {"bytes of disk", c.quota.disk, quota.disk, who.Quota.Disk},
	} {
		if !who.operator && b.asked > 0 && b.total > b.most {
			return nil, nil, overQuota(b.what, b.total, b.most)
		}
	}
	s.claims[c] = true
	return nil, nil, nil
}

func overQuota(what string, total, most int64) error {
	return because(reasonQuota, refuse(http.StatusTooManyRequests, "that would make %d %s, and the key's quota is %d", total, what, most))
}

func (s *Server) release(c *claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.claims, c)
	close(c.done)
}

// countStored brings each key's total of what it has stored up to date.
func (s *Server) countStored() {
	s.counting.Lock()
	defer s.counting.Unlock()
	totals, snapshots := s.catalog.Bytes(), s.engine.SnapshotBytes(func(api.Snapshot) bool { return true })
	for _, v := range s.volumes(theOperator) {
		totals[v.Labels[labelOwner]] += v.Size
	}
	all, _ := s.keys.List()                   // one that cannot be read can ask for nothing
	images, _ := s.engine.ImageStore().List() // a listing logs those that cannot be read
	for _, key := range all {
		totals[key.Name] += snapshots[key.Name]
		totals[key.Name] += s.imageAndCacheBytes(key, images) + s.uploads.size(key.Name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.tenants {
		t.storedBytes = 0
	}
	for name, total := range totals {
		s.tenant(name).storedBytes = total
	}
}

// imageAndCacheBytes counts once each layer of a key's own images, its templates', those that it has
// pulled, and the steps that its builds have cached.
func (s *Server) imageAndCacheBytes(whose keys.Key, all []image.Info) int64 {
	key := whose.Name
	held, _ := s.heldImages(whose) // a key that cannot read these can get no image
	prefix := templates.ImagePrefix(key)
	var its []image.Info
	for _, info := range all {
		if owner, _ := image.SplitOwned(info.Name); owner == key || held[info.Name] != "" || strings.HasPrefix(info.Name, prefix) {
			its = append(its, info)
		}
	}
	cached, err := build.CacheBytes(s.engine, key, its...)
	if err != nil {
		s.log.Error("some of a key's build cache cannot be read", "key", key, "error", err)
	}
	return image.TotalSize(its) + cached
}
