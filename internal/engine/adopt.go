package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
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
	legacies, err := e.readLegacies()
	if err != nil {
		return err
	}
	// An adoption can start a VMM, whose door must not be taken for one of these.
	leftovers, err := os.ReadDir(e.liveDir)
	if err != nil {
		return err
	}
	width := 4 * parallelism()
	_ = each(legacies, width, e.adopt) // those that fail are awaited
	e.sweep(leftovers, legacies)

	return each(legacies, width, func(l *legacy) error {
		if box := e.Handle(l.id); box != nil {
			box.rehouse()
		} else if e.awaitsAdoption(l.id) != nil {
			e.work.Go(func() { e.adoptLater(l) })
		}
		return nil
	})
}

// readLegacies reads all first, so that an older release touches nothing of a newer one's,
// and nothing is touched unless this engine could keep it all.
func (e *Engine) readLegacies() (all []*legacy, err error) {
	live, err := readRecords(e.store, e.liveDir, func(r *liveRecord) *settings { return &r.Settings })
	if err != nil {
		return nil, err
	}
	kept, err := readRecords(e.store, e.store.Path(keptDir), func(r *keptRecord) *settings { return &r.Settings })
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
			_, err = e.authorities.Own()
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

// readRecords returns the records in a folder, by ID.
func readRecords[Record any](home *store.Store, dir string, settingsOf func(*Record) *settings) (map[string]*Record, error) {
	defer home.User().Act()()
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	records := map[string]*Record{}
	for _, entry := range entries {
		id, ok := strings.CutSuffix(entry.Name(), recordSuffix)
		if !ok {
			continue
		}
		records[id] = new(Record)
		if err = store.ReadRecord(filepath.Join(dir, entry.Name()), records[id]); err == nil {
			err = settingsOf(records[id]).upgrade(time.Time{})
		}
		if err != nil {
			return nil, fmt.Errorf("the record of a sandbox in %s: %w", dir, err)
		}
	}
	return records, nil
}

// sweep removes what no sandbox has. What stays is tried again by the next engine.
func (e *Engine) sweep(leftovers []os.DirEntry, legacies []*legacy) {
	keep := map[string]bool{} // doors and disks
	var groups []string
	for _, l := range legacies {
		box := e.Handle(l.id)
		if e.awaitsAdoption(l.id) != nil || box != nil && box.Info().PID != 0 {
			m := l.live.Machine
			keep[m.Door], keep[m.Kept] = true, true
			groups = append(groups, m.GroupName())
		}
		if box != nil {
			keep[box.ledger.keptDisk()] = true
		}
	}
	for _, entry := range leftovers {
		// The rest is what a write left half done.
		if path := filepath.Join(e.liveDir, entry.Name()); !strings.HasSuffix(path, recordSuffix) && !keep[path] {
			_ = machine.Dismiss(e.store, path)
		}
	}
	err := errors.Join(e.store.Settle(), e.jails.Reclaim(groups))
	disks, unlisted := e.store.KeptDisks()
	for _, name := range disks {
		if !keep[name] {
			err = errors.Join(err, e.store.KeptDisk(name).Remove())
		}
	}
	if err := errors.Join(err, unlisted); err != nil {
		e.log.Warn("could not reclaim all that an earlier process left", "error", err)
	}
}

// sandbox makes a handle, and a status that is in no state yet.
func (l *legacy) sandbox(e *Engine) (*Sandbox, status) {
	record := l.live
	if record == nil {
		record = &liveRecord{Settings: l.kept.Settings, Shape: l.kept.Shape}
	}
	box, found := e.newSandbox(l.id, record.Shape, record.Settings.Created), status{settings: record.Settings}
	box.ledger.live = l.live
	box.ledger.kept.Store(l.kept)
	if l.kept != nil {
		found.ended = l.kept.Ended
	}
	if len(record.Secrets) == 0 {
		return box, found
	}
	var err error
	if found.policy, err = compileKept(&record.Settings, record.Secrets); err != nil {
		e.log.Error("could not keep a sandbox's secrets", "sandbox", l.id, "error", err)
	}
	return box, found
}

// adopt gives the sandbox a handle. It fails only if a VMM lives on without one.
func (e *Engine) adopt(l *legacy) error {
	box, found := l.sandbox(e)
	box.takeTurn()
	defer box.yield()
	switch {
	// A sandbox that is both stored and running was half way from one to the
	// other, and nobody has been told that it runs.
	case l.stored, l.kept == nil && l.live.Machine == nil:
		box.adoptSuspended(found, l.stored)
		return nil
	case l.live == nil || l.live.Machine == nil:
		box.adoptEnded(found, cmp.Or[error](l.kept.cause(), api.ErrHostRestart))
		return nil
	}

	record := l.live.Machine
	found = found.withPolicy(found.policy)
	err := box.rejoin(&found, record)
	if errors.Is(err, machine.ErrLater) {
		e.setAwaited(l.id, err)
		e.log.Warn("a sandbox runs on, and its adoption will be tried again", "sandbox", l.id, "error", err)
		return err
	}
	if err != nil {
		e.log.Error("a sandbox ended while no engine had it", "sandbox", l.id, "error", err)
		box.ledger.nameDisk(record.Kept)
		box.adoptEnded(found, cmp.Or(l.kept.cause(), err))
		return nil
	}
	box.adoptAlive(found, record)
	return nil
}

func (s *Sandbox) adoptAlive(found status, record *machine.Record) {
	log := s.engine.log
	if err := found.run.Settle(context.Background(), record); err != nil {
		log.Warn("an adopted sandbox does not answer", "sandbox", s.id, "error", err)
	}
	found.state = api.Running
	if found.run.Paused() {
		found.state = api.Paused
	}
	// Version 1 stopped the clock in a commit of its own, before a suspension.
	found.settings.Life.run()
	if err := s.ledger.write(found); err != nil {
		log.Warn("could not bring an adopted sandbox's record up to date", "sandbox", s.id, "error", err)
	}
	s.enter(adopt, found, "")
}

func (s *Sandbox) adoptEnded(found status, cause error) {
	found.state, found.cause = api.Ended, cause
	s.enter(adopt, found, "")
	s.recordEnd(found)
}

func (s *Sandbox) adoptSuspended(found status, stored bool) {
	found.state = api.Suspended
	if !stored {
		found.generation = unread
	}
	if err := s.ledger.write(found); err != nil {
		s.engine.log.Error("could not keep a suspended sandbox's secrets", "sandbox", s.id, "error", err)
	}
	s.enter(adopt, found, "")
	if stored {
		// With its context ended this reads only the state folder.
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		_ = s.reread(ctx) // if it is gone, so is its handle
	}
}

func (e *Engine) adoptLater(l *legacy) {
	for delay := time.Second; ; delay = min(2*delay, time.Minute) {
		select {
		case <-e.closing.Done():
			return
		case <-time.After(delay):
		}
		if e.adopt(l) != nil {
			continue
		}
		if box := e.Handle(l.id); box != nil {
			box.rehouse()
		}
		return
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
		return fmt.Errorf("sandbox %s is %w: %s", id, api.ErrInUse, err.Error())
	}
	return nil
}

// rehouse brings a guest's disks into a state folder that was moved while it ran. Until
// then it writes to files that have no name. One that was paused stays suspended.
func (s *Sandbox) rehouse() {
	if r, _ := s.running("", alive...); r == nil || !r.displaced(s.engine.store) {
		return
	}
	err := s.transition(context.Background(), move, func(ctx context.Context, now status) error {
		if now.state == api.Paused {
			now.settings.Life.park()
		}
		if err := s.shelve(ctx, now, "the state folder has moved"); err != nil || now.state == api.Paused {
			return err
		}
		_, err := s.resume(ctx, s.current())
		return err
	})
	if err != nil {
		s.engine.log.Error("could not move a sandbox's disks along with the state folder; suspend and resume it", "sandbox", s.id, "error", err)
	}
}
