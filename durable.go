package bulkhead

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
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

// persist records a sandbox as it is about to be, if its engine is durable. Without a run
// it is suspended. The caller has the turn.
func (s *Sandbox) persist(saved settings, policy *compiledPolicy, r *run, paused bool) error {
	dir := s.engine.liveDir
	if dir == "" {
		return nil
	}
	record := s.liveRecord(saved, policy)
	if r == nil {
		return s.commit(record, nil)
	}
	if r.Record().Door == "" {
		if err := r.Detach(filepath.Join(dir, store.NewID()+doorSuffix)); err != nil {
			return err
		}
	}
	record.Machine = r.Record()
	record.Machine.Paused = paused
	return s.commit(record, &keptRecord{Settings: saved, Shape: s.shape, Disk: r.KeptDisk()})
}

// persistEnded is persist for a sandbox that has ended, and has that disk.
func (s *Sandbox) persistEnded(saved settings, policy *compiledPolicy, disk string, cause error) error {
	if s.engine.liveDir == "" {
		return nil
	}
	kept := &keptRecord{Settings: saved, Shape: s.shape, Disk: disk}
	kept.setCause(cause)
	// The other way round, a crash would leave what reads as the host's own.
	if err := s.keep(kept); err != nil {
		return err
	}
	return s.setLive(s.liveRecord(saved, policy))
}

// recordEnd is persistEnded with the settings and the cause as they are.
func (s *Sandbox) recordEnd(disk string) {
	s.mu.Lock()
	saved, policy, cause := s.settings, s.policy, s.failure()
	s.mu.Unlock()
	if err := s.persistEnded(saved, policy, disk, cause); err != nil {
		s.engine.config.Logger.Warn("could not record why a sandbox ended", "sandbox", s.id, "error", err)
	}
}

func (s *Sandbox) liveRecord(saved settings, policy *compiledPolicy) *liveRecord {
	record := &liveRecord{Settings: saved, Shape: s.shape}
	if policy != nil {
		for _, secret := range policy.secrets {
			record.Secrets = append(record.Secrets, keptSecret{secret.Name, []byte(secret.Value), secret.Hosts, secret.Headers, secret.Expires, secret.Unscrubbed})
		}
	}
	return record
}

// commit writes both records or neither. A kept one with no live one beside it means that the
// host went down, so it is the last to come and the first to go.
func (s *Sandbox) commit(live *liveRecord, kept *keptRecord) error {
	if kept == nil {
		if err := s.keep(nil); err != nil {
			return err
		}
		return s.setLive(live)
	}
	before := &liveRecord{}
	_ = store.ReadRecord(s.livePath(), before) // there may be none
	if err := s.setLive(live); err != nil {
		return err
	}
	if err := s.keep(kept); err != nil {
		return errors.Join(err, s.setLive(before))
	}
	return nil
}

func (s *Sandbox) livePath() string { return filepath.Join(s.engine.liveDir, s.id+recordSuffix) }

// setLive removes a record that says nothing that the state folder does not.
func (s *Sandbox) setLive(record *liveRecord) error {
	if record.Machine == nil && record.Secrets == nil {
		return removeIfThere(s.livePath())
	}
	return writeLive(s.livePath(), record)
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
	return s.commit(&liveRecord{}, nil)
}

// checkSettled refuses a stored sandbox that a durable engine was suspending or
// resuming when it died. Were the stored copy taken, the next would revive its VMM.
func (s *Sandbox) checkSettled() error {
	if s.engine.liveDir != "" {
		return nil
	}
	name, _, err := s.engine.liveName()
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
	if r != nil {
		if r.Leave(); !r.Left() {
			<-r.Done()
			s.recordEnd(r.KeptDisk())
		}
	}
	s.enter(Closed, nil)
	if r == nil {
		return nil
	}
	return r.close()
}

func samePolicy(a, b settings) bool {
	return string(settings{Policy: a.Policy, Secrets: a.Secrets}.encode()) == string(settings{Policy: b.Policy, Secrets: b.Secrets}.encode())
}
