package bulkhead

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// A durable engine also keeps each sandbox's settings and disk in the state folder, unless
// it is suspended. Those outlive the VMM and the host, for Restart.
const keptDir = "kept"

// keptRecord is stored.
type keptRecord struct {
	Settings settings    `json:"settings"`
	Shape    store.Shape `json:"shape"`
	// Disk names a store.KeptDisk. The first release's VMMs have none.
	Disk string `json:"disk,omitempty"`
	// Cause is why it ended, and Kind is a key of endings.
	Cause string `json:"cause,omitempty"`
	Kind  string `json:"kind,omitempty"`
}

// endings are the causes that keep their identity in a record.
var endings = map[string]error{
	"panic": ErrGuestPanic, "reset": ErrGuestReset, "triple-fault": ErrTripleFault, "kvm": ErrKVM,
	"filter": ErrFilterKill, "memory": ErrHostMemory, "host": ErrHostRestart,
}

type storedCause struct {
	text string
	kind error
}

func (c *storedCause) Error() string { return c.text }
func (c *storedCause) Unwrap() error { return c.kind }

func (k *keptRecord) setCause(cause error) {
	k.Cause, k.Kind = cause.Error(), ""
	for kind, ending := range endings {
		if errors.Is(cause, ending) {
			k.Kind = kind
		}
	}
}

// cause returns nil if none was recorded.
func (k *keptRecord) cause() error {
	if k.Cause == "" {
		return nil
	}
	return &storedCause{k.Cause, endings[k.Kind]}
}

func (e *Engine) keptPath(id string) string { return e.store.Path(keptDir, id+recordSuffix) }

// keep replaces the kept record, or with nil removes it. The caller has the turn.
func (s *Sandbox) keep(next *keptRecord) error {
	e, before := s.engine, s.kept
	if next == nil {
		if err := e.store.RemoveFile(e.keptPath(s.id)); err != nil {
			return err
		}
		next = &keptRecord{}
	} else if err := s.writeKept(next); err != nil {
		return err
	}
	s.mu.Lock()
	s.kept = *next
	s.mu.Unlock()
	if before.Disk != "" && before.Disk != next.Disk {
		_ = e.store.KeptDisk(before.Disk).Remove() // or else the next engine does
	}
	return nil
}

func (s *Sandbox) writeKept(next *keptRecord) error {
	data, err := store.EncodeRecord(next)
	if before, _ := store.EncodeRecord(s.kept); err != nil || bytes.Equal(data, before) {
		return err
	}
	err = s.engine.store.WriteFile(s.engine.keptPath(s.id), data)
	// A full disk must not stop a sandbox's owner from giving it more time.
	if errors.Is(err, syscall.ENOSPC) && next.Disk != "" && next.Disk == s.kept.Disk && samePolicy(next.Settings, s.kept.Settings) {
		s.engine.config.Logger.Warn("a change to a sandbox would not outlast the host", "sandbox", s.id, "error", err)
		return nil
	}
	return err
}

// keepsDisk reports whether the sandbox's record names that disk.
func (s *Sandbox) keepsDisk(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.kept.Disk == name
}

// readKept returns every kept record, by ID.
func (e *Engine) readKept() (map[string]*keptRecord, error) {
	if err := os.MkdirAll(e.store.Path(keptDir), 0o700); err != nil {
		return nil, err
	}
	return readRecords[keptRecord](e.store.Path(keptDir))
}

func readRecords[Record any](dir string) (map[string]*Record, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	records := map[string]*Record{}
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), recordSuffix); ok {
			records[id] = new(Record)
			if err := store.ReadRecord(dir+"/"+entry.Name(), records[id]); err != nil {
				return nil, fmt.Errorf("the record of a sandbox in %s: %w", dir, err)
			}
		}
	}
	return records, nil
}

// removeIfThere removes a file that need not be there.
func removeIfThere(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
