// Package fake is a cluster in a folder, which any number of processes may share, for tests of fleets.
package fake

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
)

var errCutOff = errors.New("cut off from the API server")

// Cluster is one process's connection. It implements [fleet.Cluster].
type Cluster struct {
	Dir string
	// Poll is how often it looks for a change of members.
	Poll time.Duration
	// Addresses are the cluster's.
	Addresses []netip.Prefix
	// CutOff makes every call fail, and holds back every change.
	CutOff atomic.Bool
	// Renewals counts the writes of leases, Writes all others, and Cost is the last that was set.
	Renewals, Writes, Cost atomic.Int64
}

// with has use read one table, and stores that if use returns true.
func with[T any](c *Cluster, name string, use func(map[string]T) bool) error {
	if c.CutOff.Load() {
		return errCutOff
	}
	path := filepath.Join(c.Dir, name)
	lock, err := os.OpenFile(path+".lock", os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	defer func() { _ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) }()
	table := map[string]T{}
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &table)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if !use(table) {
		return nil
	}
	text, _ = json.Marshal(table) // neither type can fail
	return os.WriteFile(path, text, 0o600)
}

// Set adds or changes a member, or removes one that has no address.
func (c *Cluster) Set(m fleet.Member) error {
	return with(c, "members", func(all map[string]fleet.Member) bool {
		if all[m.Name] = m; m.Address == "" {
			delete(all, m.Name)
		}
		return true
	})
}

// FollowMembers implements [fleet.Cluster].
func (c *Cluster) FollowMembers(ctx context.Context, report func([]fleet.Member)) {
	var last map[string]fleet.Member
	for wait := time.Duration(0); fleet.Sleep(ctx, wait); wait = c.Poll {
		var now map[string]fleet.Member
		err := with(c, "members", func(all map[string]fleet.Member) bool { now = all; return false })
		if err == nil && (last == nil || !maps.Equal(now, last)) {
			last = now
			report(slices.Collect(maps.Values(now)))
		}
	}
}

// FollowAddresses implements [fleet.Cluster].
func (c *Cluster) FollowAddresses(ctx context.Context, report func([]netip.Prefix)) {
	report(c.Addresses)
	<-ctx.Done()
}

// Lease implements [fleet.Cluster].
func (c *Cluster) Lease(_ context.Context, worker string) (lease fleet.Lease, err error) {
	err = with(c, "leases", func(all map[string]fleet.Lease) bool { lease = all[worker]; return false })
	if err == nil && lease.Version == "" {
		err = fleet.ErrNoLease
	}
	return lease, err
}

// Leases implements [fleet.Cluster].
func (c *Cluster) Leases(context.Context) (leases []fleet.Lease, err error) {
	err = with(c, "leases", func(all map[string]fleet.Lease) bool { leases = slices.Collect(maps.Values(all)); return false })
	return leases, err
}

// PutLease implements [fleet.Cluster].
func (c *Cluster) PutLease(_ context.Context, lease fleet.Lease) (fleet.Lease, error) {
	c.Renewals.Add(1)
	next := lease
	next.Version = rand.Text()
	return next, c.swap(lease, func(all map[string]fleet.Lease) { all[lease.Worker] = next })
}

// RemoveLease implements [fleet.Cluster].
func (c *Cluster) RemoveLease(_ context.Context, lease fleet.Lease) error {
	c.Writes.Add(1)
	return c.swap(lease, func(all map[string]fleet.Lease) { delete(all, lease.Worker) })
}

func (c *Cluster) swap(old fleet.Lease, change func(map[string]fleet.Lease)) error {
	conflict := fleet.ErrConflict
	err := with(c, "leases", func(all map[string]fleet.Lease) bool {
		if all[old.Worker].Version == old.Version {
			conflict = nil
			change(all)
		}
		return conflict == nil
	})
	if err != nil {
		return err
	}
	return conflict
}

// SetCost implements [fleet.Cluster].
func (c *Cluster) SetCost(_ context.Context, cost int) error {
	c.Writes.Add(1)
	c.Cost.Store(int64(cost))
	return nil
}
