package bulkhead

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/machine"
	"github.com/bulkhead-vm/bulkhead/internal/store"
)

// A durable engine keeps a record of each sandbox, and a socket to each VMM, under
// liveRoot. That is in memory and lasts as long as the VMMs can, so secrets reach
// no disk and nothing needs syncing.
const (
	durableOwner = "durable"
	liveRoot     = "/run/bulkhead"
	recordSuffix = ".json"
	doorSuffix   = ".sock"
)

// liveRecord is stored.
type liveRecord struct {
	Settings settings     `json:"settings"`
	Secrets  []keptSecret `json:"secrets,omitempty"`
	Shape    store.Shape  `json:"shape"`
	// Machine is nil for a suspended sandbox.
	Machine *machine.Record `json:"machine,omitempty"`
}

type keptSecret struct {
	Name       string    `json:"name"`
	Value      []byte    `json:"value"`
	Hosts      []string  `json:"hosts"`
	Headers    []string  `json:"headers,omitempty"`
	Expires    time.Time `json:"expires,omitzero"`
	Unscrubbed bool      `json:"unscrubbed,omitempty"`
}

// persist records a sandbox as it is about to be, if its engine is durable.
func (s *Sandbox) persist(saved settings, policy *compiledPolicy, r *run, paused bool) error {
	dir := s.engine.liveDir
	if dir == "" {
		return nil
	}
	record := liveRecord{Settings: saved, Shape: s.shape}
	if policy != nil {
		for _, secret := range policy.secrets {
			record.Secrets = append(record.Secrets, keptSecret{secret.Name, []byte(secret.Value), secret.Hosts, secret.Headers, secret.Expires, secret.Unscrubbed})
		}
	}
	if r != nil {
		if r.Record().Door == "" {
			if err := r.Detach(filepath.Join(dir, store.NewID()+doorSuffix)); err != nil {
				return err
			}
		}
		record.Machine = r.Record()
		record.Machine.Paused = paused
	} else if record.Secrets == nil {
		return s.forget()
	}
	data, err := store.EncodeRecord(record)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, s.id)
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return errors.Join(err, os.Remove(path+".new"))
	}
	return os.Rename(path+".new", path+recordSuffix)
}

// record is persist with the settings and the policy as they are.
func (s *Sandbox) record(r *run, paused bool) error {
	s.mu.Lock()
	saved, policy := s.settings, s.policy
	s.mu.Unlock()
	return s.persist(saved, policy, r, paused)
}

func (s *Sandbox) forget() error {
	if s.engine.liveDir == "" {
		return nil
	}
	if err := os.Remove(filepath.Join(s.engine.liveDir, s.id+recordSuffix)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// checkSettled refuses a stored sandbox that a durable engine was suspending or
// resuming when it died. Were the stored copy taken, the next would revive its VMM.
func (s *Sandbox) checkSettled() error {
	if s.engine.liveDir != "" {
		return nil
	}
	name, err := folderIdentity(s.engine.store.Path())
	if err != nil {
		return err
	}
	var record liveRecord
	err = store.ReadRecord(filepath.Join(liveRoot, name, s.id+recordSuffix), &record)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err == nil && record.Machine != nil {
		if _, stored := s.engine.store.Stat(store.Suspended, s.id); stored == nil {
			return fmt.Errorf("sandbox %s is %w by a durable engine; if that has died, open it again", s.id, ErrInUse)
		}
	}
	return err
}

// leave closes the handle, and leaves the sandbox to the next durable engine.
func (s *Sandbox) leave() error {
	s.end()
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	r, _ := s.in("", anyOpen...)
	if s.enter(Closed, nil); r == nil {
		return nil
	}
	if r.Leave(); !r.Left() {
		return errors.Join(s.forget(), r.close()) // it had ended
	}
	return r.close()
}

// adoptAll takes over what the last durable engine left, and removes the rest.
func (e *Engine) adoptAll() error {
	name, err := folderIdentity(e.store.Path())
	if err != nil {
		return err
	}
	// The durable engines of other state folders make cgroups in the same parent.
	e.store.Owner, e.liveDir = durableOwner+"-"+name, filepath.Join(liveRoot, name)
	if err := os.MkdirAll(e.liveDir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(e.liveDir)
	if err != nil {
		return err
	}
	// All are read first, so that an older release touches nothing of a newer one's.
	records := map[string]*liveRecord{}
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), recordSuffix); ok {
			records[id] = &liveRecord{}
			err := store.ReadRecord(filepath.Join(e.liveDir, entry.Name()), records[id])
			if err == nil && records[id].Machine != nil {
				err = records[id].Machine.Check()
			}
			if err != nil {
				return fmt.Errorf("the record of a sandbox in %s: %w", e.liveDir, err)
			}
		}
	}
	// Nothing is touched unless this engine could keep it all.
	stored, err := e.store.List(store.Suspended)
	for _, record := range records {
		if err == nil && record.Machine != nil {
			if _, err = e.machines(); err == nil && record.Shape.Network {
				err = e.openNetworks()
			}
		}
	}
	if err != nil {
		return err
	}

	var mu sync.Mutex
	keep := map[string]bool{} // doors and cgroups
	var group errgroup.Group
	group.SetLimit(4 * parallelism())
	for id, record := range records {
		group.Go(func() error {
			if e.adopt(id, record, slices.Contains(stored, id)) {
				mu.Lock()
				defer mu.Unlock()
				keep[record.Machine.Door], keep[record.Machine.Group] = true, true
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
	for _, entry := range entries {
		// What stays is tried again by the next engine.
		if path := filepath.Join(e.liveDir, entry.Name()); strings.HasSuffix(path, doorSuffix) && !keep[path] {
			_ = machine.Dismiss(path)
		} else if strings.HasSuffix(path, ".new") {
			_ = os.Remove(path)
		}
	}
	parents, err := e.store.Notes()
	if err := errors.Join(err, e.store.Settle(), machine.ReclaimGroups(e.store.Owner, parents, keep)); err != nil {
		e.config.Logger.Warn("could not reclaim all that an earlier process left", "error", err)
	}
	return nil
}

// folderIdentity is the same by any path to a folder, and differs for a copy of it
// or a new one in its place. It need not outlast a boot.
func folderIdentity(path string) (string, error) {
	var s unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_BTIME, &s); err != nil {
		return "", &os.PathError{Op: "statx", Path: path, Err: err}
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, s.Dev_major, s.Dev_minor, s.Ino, s.Btime.Sec, s.Btime.Nsec))), nil
}

// adopt reports whether it has taken over the record's machine. stored says that
// the state folder has the sandbox as suspended.
func (e *Engine) adopt(id string, record *liveRecord, stored bool) bool {
	var policy *compiledPolicy
	var err error
	if record.Settings.Policy != nil {
		p := e.newSandbox(id, store.Shape{}, record.Settings).Policy()
		for _, k := range record.Secrets {
			p.Secrets = append(p.Secrets, Secret{
				Name: k.Name, Value: string(k.Value), Hosts: k.Hosts, Headers: k.Headers, Expires: k.Expires,
				// The first release recorded values that are too short to scrub.
				Unscrubbed: k.Unscrubbed || len(k.Value) < gateway.MinScrubBytes,
			})
		}
		policy, err = compilePolicy(p)
	}
	box := e.newSandbox(id, record.Shape, record.Settings)
	box.policy = policy
	// A sandbox that is both stored and running was half way from one to the
	// other, and nobody has been told that it runs.
	if record.Machine == nil || stored {
		if !stored {
			box.generation = unread
		}
		box.register(Suspended, nil)
		if err := errors.Join(err, box.record(nil, false)); err != nil {
			e.config.Logger.Error("could not keep a suspended sandbox's secrets", "sandbox", id, "error", err)
		}
		if stored {
			// With its context ended this reads only the state folder.
			ctx, cancel := context.WithCancel(context.Background())
			cancel()
			_ = box.refresh(ctx) // if it is gone, so is its handle
		}
		return false
	}

	var r *run
	if err == nil {
		r, err = box.rejoin(record.Machine)
	}
	if err != nil {
		e.config.Logger.Error("a sandbox was lost while no engine had it", "sandbox", id, "error", errors.Join(err, box.forget()))
		return false
	}
	if err := r.Settle(context.Background(), record.Machine); err != nil {
		e.config.Logger.Warn("an adopted sandbox does not answer", "sandbox", id, "error", err)
	}
	if r.Paused() {
		box.register(Paused, r)
	} else {
		box.register(Running, r)
	}
	return true
}

func samePolicy(a, b settings) bool {
	return string(settings{Policy: a.Policy}.encode()) == string(settings{Policy: b.Policy}.encode())
}
