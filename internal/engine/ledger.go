package engine

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// A durable engine keeps a live record of each sandbox, and a socket to each VMM, under
// liveRoot. That is in memory and lasts as long as the VMMs can, so secrets reach no disk and
// nothing needs syncing. Unless a sandbox is suspended, it also has a kept record and a disk in
// the state folder. Those outlive the VMM and the host, for Restart.
const (
	durableOwner = "durable"
	liveRoot     = "/run/bulkhead"
	keptDir      = "kept"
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

// keptRecord is stored.
type keptRecord struct {
	Settings settings    `json:"settings"`
	Shape    store.Shape `json:"shape"`
	// Disk names a store.KeptDisk. The first release's VMMs have none.
	Disk string `json:"disk,omitempty"`
	// Cause is why it ended, and Kind names an [api.Code].
	Cause string    `json:"cause,omitempty"`
	Kind  string    `json:"kind,omitempty"`
	Ended time.Time `json:"ended,omitzero"`
}

// endings are the causes that keep their identity in a record.
var endings = []error{
	api.ErrGuestPanic, api.ErrGuestReset, api.ErrTripleFault, api.ErrKVM, api.ErrFilterKill, api.ErrHostMemory, api.ErrHostRestart,
}

func (k *keptRecord) setCause(cause error) {
	k.Cause = cause.Error()
	if i := slices.IndexFunc(endings, func(ending error) bool { return errors.Is(cause, ending) }); i >= 0 {
		k.Kind = api.Describe(endings[i]).Causes[0]
	}
}

// cause returns nil if none was recorded.
func (k *keptRecord) cause() error {
	if k == nil || k.Cause == "" {
		return nil
	}
	return &api.Failure{Message: k.Cause, Causes: []string{k.Kind}}
}

// ledger writes one sandbox's records. For a transient one, or an engine that is not durable, it does nothing.
type ledger struct {
	engine    *Engine
	id        string
	shape     store.Shape
	transient bool

	// These are as they are stored, and nil if they are not. They change under the turn.
	live *liveRecord
	kept atomic.Pointer[keptRecord]
}

// keptDisk names the disk that the kept record has, if any.
func (l *ledger) keptDisk() string { return cmp.Or(l.kept.Load(), &keptRecord{}).Disk }

// nameDisk is for a live record that is newer than the kept one, and has another disk.
func (l *ledger) nameDisk(disk string) {
	if disk != l.keptDisk() {
		l.kept.Store(&keptRecord{Disk: disk})
	}
}

// write makes the records say st. A kept one with no live one beside it means that the host went
// down, so of a sandbox that is alive it is the last to come and the first to go.
func (l *ledger) write(st status) error {
	if l.engine.liveDir == "" || l.transient {
		return nil
	}
	if st.run != nil {
		l.shape.CPUModel = st.run.model
	}
	live := &liveRecord{Settings: st.settings, Shape: l.shape}
	if st.state != api.Closed {
		live.Secrets = st.policy.keptSecrets()
	}
	var kept *keptRecord
	switch st.state {
	case api.Running, api.Paused:
		return l.writeAlive(st, live)
	case api.Ended:
		kept = &keptRecord{Settings: st.settings, Shape: l.shape, Disk: l.keptDisk(), Ended: st.ended}
		kept.setCause(st.cause)
	}
	if err := l.setKept(kept); err != nil {
		return err
	}
	if live.Secrets == nil {
		live = nil // it would say nothing that the state folder does not
	}
	return l.setLive(live)
}

// writeAlive writes both records or neither.
func (l *ledger) writeAlive(st status, live *liveRecord) error {
	r := st.run
	if r.Record().Door == "" {
		if err := r.Detach(filepath.Join(l.engine.liveDir, store.NewID()+doorSuffix)); err != nil {
			return err
		}
	}
	live.Machine = r.Record()
	live.Machine.Paused = st.state == api.Paused

	before := l.live
	if err := l.setLive(live); err != nil {
		return err
	}
	if err := l.setKept(&keptRecord{Settings: st.settings, Shape: l.shape, Disk: r.KeptDisk()}); err != nil {
		return errors.Join(err, l.setLive(before))
	}
	return nil
}

// setLive replaces the live record, or with nil removes it.
func (l *ledger) setLive(next *liveRecord) (err error) {
	defer l.engine.store.User().Act()()
	path := filepath.Join(l.engine.liveDir, l.id+recordSuffix)
	if next != nil {
		err = writeVolatile(path, next)
	} else if err = os.Remove(path); errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	if err == nil {
		l.live = next
	}
	return err
}

func writeVolatile(path string, record any) error {
	data, err := store.EncodeRecord(record)
	if err != nil {
		return err
	}
	return wholefile.File{Path: path, Volatile: true}.Write(data)
}

// setKept replaces the kept record, or with nil removes it. A disk that it no longer names goes.
func (l *ledger) setKept(next *keptRecord) (err error) {
	home, before := l.engine.store, l.keptDisk()
	path := home.Path(keptDir, l.id+recordSuffix)
	if next == nil {
		err = home.RemoveFile(path)
	} else {
		err = l.writeKept(path, next)
	}
	if err != nil {
		return err
	}
	l.kept.Store(next)
	if before != "" && before != l.keptDisk() {
		_ = home.KeptDisk(before).Remove() // or else the next engine does
	}
	return nil
}

func (l *ledger) writeKept(path string, next *keptRecord) error {
	before := cmp.Or(l.kept.Load(), &keptRecord{})
	if reflect.DeepEqual(next, before) {
		return nil
	}
	err := l.engine.store.WriteRecord(path, next)
	// A full disk must not stop a sandbox's owner from giving it more time.
	if errors.Is(err, syscall.ENOSPC) && next.Disk != "" && next.Disk == before.Disk && samePolicy(next.Settings, before.Settings) {
		l.engine.log.Warn("a change to a sandbox would not outlast the host", "sandbox", l.id, "error", err)
		return nil
	}
	return err
}
