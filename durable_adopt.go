package bulkhead

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// legacy is what the last durable engine left of one sandbox.
type legacy struct {
	id string
	// Either may be nil.
	live *liveRecord
	kept *keptRecord
	// stored says that the state folder has it as suspended.
	stored bool
}

// adoptAll takes over what the last durable engine left, and removes the rest.
func (e *Engine) adoptAll() error {
	name, err := e.claimLiveName()
	if err != nil {
		return err
	}
	// The durable engines of other state folders make cgroups in the same parent.
	e.store.Owner, e.liveDir = durableOwner+"-"+name, filepath.Join(liveRoot, name)
	legacies, err := e.readLegacies()
	if err != nil {
		return err
	}
	// An adoption can start a VMM, which must not be taken for one of these.
	doors, err := os.ReadDir(e.liveDir)
	if err != nil {
		return err
	}

	var mu sync.Mutex
	keep := map[string]bool{} // doors, cgroups and disks
	var group errgroup.Group
	group.SetLimit(4 * parallelism())
	for _, l := range legacies {
		group.Go(func() error {
			err := e.adopt(l)
			mu.Lock()
			defer mu.Unlock()
			if box := e.handle(l.id); err != nil || box != nil && box.Info().PID != 0 {
				m := l.live.Machine
				keep[m.Door], keep[m.Group], keep[m.Kept] = true, true, true
			} else if box != nil {
				keep[box.kept.Disk] = true
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
	e.sweep(doors, keep)

	for _, l := range legacies {
		if box := e.handle(l.id); box != nil {
			group.Go(func() error { box.rehouse(); return nil })
		} else if e.awaitsAdoption(l.id) != nil {
			e.work.Go(func() { e.adoptLater(l) })
		}
	}
	return group.Wait()
}

// readLegacies reads all first, so that an older release touches nothing of a newer one's,
// and nothing is touched unless this engine could keep it all.
func (e *Engine) readLegacies() (all []*legacy, err error) {
	live, err := readRecords[liveRecord](e.liveDir)
	if err != nil {
		return nil, err
	}
	kept, err := e.readKept()
	if err != nil {
		return nil, err
	}
	stored, err := e.store.List(store.Suspended)
	if err != nil {
		return nil, err
	}
	for id, record := range live {
		all = append(all, &legacy{id, record, kept[id], slices.Contains(stored, id)})
		if record.Machine == nil {
			continue
		}
		if err := record.Machine.Check(); err != nil {
			return nil, fmt.Errorf("the record of a sandbox in %s: %w", e.liveDir, err)
		}
		if _, err = e.machines(); err == nil && record.Shape.Network {
			err = e.openNetworks()
		}
		if err != nil {
			return nil, err
		}
	}
	for id, record := range kept {
		if live[id] == nil {
			all = append(all, &legacy{id, nil, record, slices.Contains(stored, id)})
		}
	}
	return all, nil
}

// sweep removes what no sandbox has. What stays is tried again by the next engine.
func (e *Engine) sweep(doors []os.DirEntry, keep map[string]bool) {
	for _, entry := range doors {
		if path := filepath.Join(e.liveDir, entry.Name()); strings.HasSuffix(path, doorSuffix) && !keep[path] {
			_ = machine.Dismiss(path)
		} else if strings.HasSuffix(path, ".new") {
			_ = os.Remove(path)
		}
	}
	parents, err := e.store.Notes()
	err = errors.Join(err, e.store.Settle(), machine.ReclaimGroups(e.store.Owner, parents, keep))
	disks, unlisted := e.store.KeptDisks()
	for _, name := range disks {
		if !keep[name] {
			err = errors.Join(err, e.store.KeptDisk(name).Remove())
		}
	}
	if err := errors.Join(err, unlisted); err != nil {
		e.config.Logger.Warn("could not reclaim all that an earlier process left", "error", err)
	}
}

// sandbox makes a handle that is in no state yet.
func (l *legacy) sandbox(e *Engine) *Sandbox {
	var box *Sandbox
	if l.live == nil {
		box = e.newSandbox(l.id, l.kept.Shape, l.kept.Settings)
	} else {
		box = e.newSandbox(l.id, l.live.Shape, l.live.Settings)
	}
	if l.kept != nil {
		box.kept = *l.kept
	}
	if l.live == nil || len(l.live.Secrets) == 0 {
		return box
	}
	p := policyOf(box.settings.Policy)
	for _, k := range l.live.Secrets {
		p.Secrets = append(p.Secrets, Secret{
			Name: k.Name, Value: string(k.Value), Hosts: k.Hosts, Headers: k.Headers, Expires: k.Expires,
			// The first release recorded values that are too short to scrub.
			Unscrubbed: k.Unscrubbed || len(k.Value) < gateway.MinScrubBytes,
		})
	}
	var err error
	if box.policy, err = compilePolicy(&p); err != nil {
		e.config.Logger.Error("could not keep a sandbox's secrets", "sandbox", l.id, "error", err)
	}
	return box
}

// adopt gives the sandbox a handle. It fails only if a VMM lives on without one.
func (e *Engine) adopt(l *legacy) error {
	box := l.sandbox(e)
	box.turn <- struct{}{}
	defer func() { <-box.turn }()
	switch {
	// A sandbox that is both stored and running was half way from one to the
	// other, and nobody has been told that it runs.
	case l.stored, l.kept == nil && l.live.Machine == nil:
		e.adoptSuspended(box, l.stored)
		return nil
	case l.live == nil || l.live.Machine == nil:
		box.register(Ended, nil, cmp.Or(l.kept.cause(), ErrHostRestart))
		return nil
	}

	record := l.live.Machine
	r, err := box.rejoin(record)
	if errors.Is(err, machine.ErrLater) {
		e.setAwaited(l.id, err)
		e.config.Logger.Warn("a sandbox runs on, and its adoption will be tried again", "sandbox", l.id, "error", err)
		return err
	} else if err != nil {
		e.config.Logger.Error("a sandbox ended while no engine had it", "sandbox", l.id, "error", err)
		box.register(Ended, nil, cmp.Or(box.kept.cause(), err))
		box.recordEnd(record.Kept)
		return nil
	}
	if err := r.Settle(context.Background(), record); err != nil {
		e.config.Logger.Warn("an adopted sandbox does not answer", "sandbox", l.id, "error", err)
	}
	box.setPolicy(box.policy.withSecrets())
	if err := box.record(r, r.Paused()); err != nil {
		e.config.Logger.Warn("could not bring an adopted sandbox's record up to date", "sandbox", l.id, "error", err)
	}
	if r.Paused() {
		box.register(Paused, r, nil)
	} else {
		box.register(Running, r, nil)
	}
	return nil
}

func (e *Engine) adoptSuspended(box *Sandbox, stored bool) {
	if !stored {
		box.generation = unread
	}
	box.register(Suspended, nil, nil)
	if err := box.record(nil, false); err != nil {
		e.config.Logger.Error("could not keep a suspended sandbox's secrets", "sandbox", box.id, "error", err)
	}
	if stored {
		// With its context ended this reads only the state folder.
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		_ = box.reread(ctx) // if it is gone, so is its handle
	}
}

func (e *Engine) adoptLater(l *legacy) {
	for delay := time.Second; ; delay = min(2*delay, time.Minute) {
		select {
		case <-e.closing.Done():
			return
		case <-time.After(delay):
		}
		if e.adopt(l) == nil {
			if box := e.handle(l.id); box != nil {
				box.rehouse()
			}
			e.notify(l.id, NoticeAdopted)
			return
		}
	}
}

// setAwaited notes why an adoption was put off. The handle that follows one takes its place.
func (e *Engine) setAwaited(id string, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.awaited[id] = err
}

// awaitsAdoption returns why a sandbox that runs has no handle yet, or nil.
func (e *Engine) awaitsAdoption(id string) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.awaited[id]; err != nil {
		return fmt.Errorf("sandbox %s is %w: %s", id, ErrInUse, err.Error())
	}
	return nil
}

// rehouse brings a guest's disks into a state folder that was moved while it ran. Until
// then it writes to files that have no name. One that was paused stays suspended.
func (s *Sandbox) rehouse() {
	r, _ := s.in("", alive...)
	if r == nil || !r.displaced(s.engine.store) {
		return
	}
	ctx, running := context.Background(), s.State() == Running
	err := s.transition(ctx, "suspend", alive, s.shelve)
	if err == nil && running {
		err = s.Resume(ctx)
	}
	if err != nil {
		s.engine.config.Logger.Error("could not move a sandbox's disks along with the state folder; suspend and resume it", "sandbox", s.id, "error", err)
	}
}
