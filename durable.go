package bulkhead

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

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
	// Machine is nil for a suspended sandbox.
	Machine *machine.Record `json:"machine,omitempty"`
}

type keptSecret struct {
	Name    string    `json:"name"`
	Value   []byte    `json:"value"`
	Hosts   []string  `json:"hosts"`
	Headers []string  `json:"headers,omitempty"`
	Expires time.Time `json:"expires,omitzero"`
}

// persist records a sandbox as it is about to be, if its engine is durable.
func (s *Sandbox) persist(saved settings, policy *compiledPolicy, r *run, paused bool) error {
	dir := s.engine.liveDir
	if dir == "" {
		return nil
	}
	record := liveRecord{Settings: saved}
	if policy != nil {
		for _, secret := range policy.secrets {
			record.Secrets = append(record.Secrets, keptSecret{secret.Name, []byte(secret.Value), secret.Hosts, secret.Headers, secret.Expires})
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

// leave closes the handle, and leaves the sandbox to the next durable engine.
func (s *Sandbox) leave() error {
	s.end()
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	r, _ := s.in("", anyOpen...)
	if s.enter(Closed, nil); r == nil {
		return nil
	}
	r.Leave()
	return r.close()
}

// adoptAll takes over what the last durable engine left, and removes the rest.
func (e *Engine) adoptAll() error {
	state, err := filepath.EvalSymlinks(e.store.Path())
	if err != nil {
		return err
	}
	e.liveDir = fmt.Sprintf("%s/%.8x", liveRoot, sha256.Sum256([]byte(state)))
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
			if err := store.ReadRecord(filepath.Join(e.liveDir, entry.Name()), records[id]); err != nil {
				return fmt.Errorf("the record of a sandbox in %s: %w", e.liveDir, err)
			}
		}
	}
	if len(records) > 0 {
		if _, err := e.machines(); err != nil {
			return err
		}
	}

	var mu sync.Mutex
	keep := map[string]bool{} // doors and cgroups
	var group errgroup.Group
	group.SetLimit(4 * runtime.GOMAXPROCS(0))
	for id, record := range records {
		group.Go(func() error {
			if e.adopt(id, record) {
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
	if err := errors.Join(err, machine.ReclaimGroups(durableOwner, parents, keep)); err != nil {
		e.config.Logger.Warn("could not reclaim all that an earlier process left", "error", err)
	}
	return nil
}

// adopt reports whether it has taken over the record's machine.
func (e *Engine) adopt(id string, record *liveRecord) bool {
	var policy *compiledPolicy
	var err error
	if record.Settings.Policy != nil {
		p := e.newSandbox(id, store.Shape{}, record.Settings).Policy()
		for _, k := range record.Secrets {
			p.Secrets = append(p.Secrets, Secret{Name: k.Name, Value: string(k.Value), Hosts: k.Hosts, Headers: k.Headers, Expires: k.Expires})
		}
		policy, err = compilePolicy(p)
	}
	// A sandbox that is both stored and running was half way from one to the
	// other, and nobody has been told that it runs.
	if _, unknown := e.store.Stat(store.Suspended, id); record.Machine == nil || !errors.Is(unknown, ErrNotFound) {
		box, missing := e.Sandbox(id)
		if missing != nil {
			box = e.newSandbox(id, store.Shape{}, settings{})
		} else if samePolicy(box.settings, record.Settings) {
			box.policy = policy
		}
		if err := errors.Join(err, box.record(nil, false)); err != nil {
			e.config.Logger.Error("could not keep a suspended sandbox's secrets", "sandbox", id, "error", err)
		}
		return false
	}

	box := e.newSandbox(id, record.Machine.Shape, record.Settings)
	box.policy = policy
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
