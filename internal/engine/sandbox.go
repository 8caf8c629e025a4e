package engine

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Sandbox is one microVM, through all its lives. It is safe for concurrent use.
type Sandbox struct {
	engine  *Engine
	id      string
	created time.Time
	// shape keeps the CPU model that it was first known by. model is the one in use.
	shape  store.Shape
	events *listener
	ledger *ledger
	// ownAuthority is as in [Extras].
	ownAuthority bool
	// open ends with Close.
	open   context.Context
	cancel context.CancelFunc

	arrival *arrival // the latest that held room for it; under Engine.mu

	turn chan struct{}
	// These are under the turn.
	timer *time.Timer
	// These put off work of the engine's own that has failed.
	expireAfter, suspendAfter time.Time
	// leftStored means that it was closed while suspended, and has not been removed.
	leftStored bool
	// ending is set once it has been removed.
	ending atomic.Pointer[Ending]

	protection protection

	mu       sync.Mutex
	status   status // changing it needs the turn too
	model    string
	changed  chan struct{}   // closed, and replaced, when the status changes
	network  *egress.Network // the latest, whose counts outlast it
	activity activity
	last     captured
}

// captured is what a snapshot cost.
type captured struct {
	pause time.Duration
	bytes int64
}

// newSandbox makes a handle that is in no state yet.
func (e *Engine) newSandbox(id string, shape store.Shape, created time.Time) *Sandbox {
	s := &Sandbox{
		engine: e, id: id, created: created, shape: shape, model: modelOf(&shape), events: e.events, ledger: &ledger{engine: e, id: id, shape: shape},
		turn: make(chan struct{}, 1), changed: make(chan struct{}), activity: activity{used: time.Now(), looked: look{at: time.Now()}},
	}
	s.open, s.cancel = context.WithCancel(context.Background())
	return s
}

// ID returns the sandbox's ID, which is its host name too.
func (s *Sandbox) ID() string { return s.id }

// Engine returns its engine.
func (s *Sandbox) Engine() *Engine { return s.engine }

func (s *Sandbox) current() status {
	now, _ := s.watch()
	return now
}

// watch returns the status, and a channel that is closed when that may have changed.
func (s *Sandbox) watch() (status, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.status.observed(), s.changed
}

// running returns the run, if the sandbox is in one of states.
func (s *Sandbox) running(verb string, states ...api.State) (*run, error) {
	now := s.current()
	if err := now.allows(verb, states...); err != nil {
		return nil, err
	}
	return now.run, nil
}

// State returns the sandbox's state.
func (s *Sandbox) State() api.State { return s.current().state }

// Err returns why the sandbox has ended, or [api.ErrClosed], or otherwise nil.
func (s *Sandbox) Err() error { return s.current().allows("", notEnded...) }

// IsRemote reports whether it is suspended in the remote store, as far as is known.
func (s *Sandbox) IsRemote() bool {
	now := s.current()
	return now.state == api.Suspended && now.generation != "" && !now.unsent
}

// WentBack is as in [api.Info].
func (s *Sandbox) WentBack() time.Time { return s.current().settings.WentBack }

// StoredBytes returns the space that its files take, beyond what they share with anything else.
func (s *Sandbox) StoredBytes() int64 {
	home, now := s.engine.store, s.current()
	if s.IsRemote() {
		return now.remoteBytes
	}
	if disk := s.ledger.keptDisk(); disk != "" {
		return home.KeptDisk(disk).Bytes()
	}
	return home.OwnBytes(string(store.Suspended), s.id)
}

// Life returns its state with its clock, as of one moment.
func (s *Sandbox) Life() (api.State, Life) {
	now := s.current()
	return now.state, now.settings.Life
}

// Tenant returns what the daemon has stored with it, which must not be changed.
func (s *Sandbox) Tenant() json.RawMessage { return s.current().settings.Tenant }

// Await waits until done accepts the state, or ctx ends.
func (s *Sandbox) Await(ctx context.Context, done func(api.State) bool) error {
	for {
		now, changed := s.watch()
		if done(now.state) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Info describes the sandbox as it is now.
func (s *Sandbox) Info() api.Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.status.observed()
	saved := &now.settings
	info := api.Info{
		ID: s.id, State: now.state, Created: s.created, Deadline: saved.Life.Due(), Image: saved.Image, Snapshot: saved.Origin,
		CPUs: s.shape.CPUs, CPUModel: s.model, Memory: s.shape.Memory, Disk: s.shape.Disk, Network: s.shape.Network,
		User: string(saved.User), Dir: saved.resolve(""), Labels: maps.Clone(saved.Labels), MissingSecrets: now.missingSecrets(),
		Remote: now.state == api.Suspended && now.generation != "", LastPause: s.last.pause, LastWritten: s.last.bytes,
		Ended: now.ended, Recover: saved.Recover, Checkpointed: now.checkpointed, WentBack: saved.WentBack,
	}
	if slices.Contains(alive, now.state) {
		info.PID, info.Held = now.run.PID(), now.run.Held()
	}
	return info
}

// Usage reads the counters of a running or paused sandbox.
func (s *Sandbox) Usage() (api.Usage, error) {
	r, err := s.running("measure", alive...)
	if err != nil {
		return api.Usage{}, err
	}
	u, err := r.Usage()
	return api.Usage{
		CPU: u.CPU, Throttled: u.Throttled, Memory: u.Memory, MemoryPeak: u.MemoryPeak, Threads: u.Pids,
		ReadBytes: u.ReadBytes, WriteBytes: u.WriteBytes, ReadOps: u.ReadOps, WriteOps: u.WriteOps,
	}, err
}

// Console returns the end of the guest's console, with control characters escaped.
func (s *Sandbox) Console() (string, error) {
	r, err := s.running("read the console of", alive...)
	if err != nil {
		return "", err
	}
	written, err := r.Console()
	lines := strings.Split(string(written), "\n")
	for i, line := range lines {
		lines[i] = protocol.Printable(strings.TrimRight(line, "\r"))
	}
	return strings.Join(lines, "\n"), err
}

// Devices reads the counters of a running or paused sandbox's devices.
func (s *Sandbox) Devices() (devices []api.Device, err error) {
	r, err := s.running("measure", alive...)
	if err != nil {
		return nil, err
	}
	counted, err := r.Devices()
	for _, d := range counted {
		devices = append(devices, api.Device(d))
	}
	return devices, err
}
