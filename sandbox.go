package bulkhead

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Sandbox is one microVM. It is safe for concurrent use.
type Sandbox struct {
	engine  *Engine
	id      string
	created time.Time
	shape   store.Shape
	events  func(Event)
	// turn is held through each change of state, and each snapshot.
	turn chan struct{}
	// leftStored, under turn, means that it was closed while suspended, and not removed.
	leftStored bool
	// life ends with Close.
	life context.Context
	end  context.CancelFunc

	mu       sync.Mutex
	state    State
	changed  chan struct{} // closed, and replaced, when state or run changes
	run      *run          // unless Suspended or Closed, or it ended under another engine
	cause    error         // why it has ended, if it has no run
	kept     keptRecord    // as it is stored; changing it needs the turn too
	settings settings
	policy   *compiledPolicy  // nil until needed
	network  *gateway.Network // the latest, whose counts outlast it
	last     captured
	// generation is its name in the remote store, when it was last known to be there.
	generation string
}

// captured is what a snapshot cost.
type captured struct {
	pause time.Duration
	bytes int64
}

func (e *Engine) newSandbox(id string, shape store.Shape, s settings) *Sandbox {
	box := &Sandbox{engine: e, id: id, created: s.Created, shape: shape, settings: s, events: e.config.Events,
		turn: make(chan struct{}, 1), changed: make(chan struct{})}
	box.life, box.end = context.WithCancel(context.Background())
	return box
}

// ID returns the sandbox's ID, which is its host name too.
func (s *Sandbox) ID() string { return s.id }

func (s *Sandbox) current() settings {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.settings
}

// Info describes a sandbox.
type Info struct {
	ID      string    `json:"id"`
	State   State     `json:"state"`
	Created time.Time `json:"created"`
	// Image is empty for a root that is not an image.
	Image string `json:"image,omitempty"`
	// Snapshot names the one that it was created from, if any.
	Snapshot string            `json:"snapshot,omitempty"`
	CPUs     int               `json:"cpus"`
	CPUModel string            `json:"cpu_model"`
	Memory   int64             `json:"memory"`
	Disk     int64             `json:"disk"`
	Network  bool              `json:"network"`
	Labels   map[string]string `json:"labels,omitempty"`
	// User and Dir are those that commands get by default.
	User string `json:"user,omitempty"`
	Dir  string `json:"dir"`
	// Remote means that it is suspended in the remote store, so it is no one host's.
	Remote bool `json:"remote,omitempty"`
	// Held means that a write of the guest's has found the host's disk full, and waits for room.
	Held bool `json:"held,omitempty"`
	// MissingSecrets names the secrets whose values are gone, as they are after a reboot, on
	// another host and in a snapshot. Until [Sandbox.SetPolicy], a request that needs one is refused.
	MissingSecrets []string `json:"missing_secrets,omitempty"`
	// PID is the VMM's, while there is one.
	PID int `json:"pid,omitempty"`
	// LastPause is how long the workload stood still for the latest snapshot or
	// fork, and LastWritten how many bytes had changed.
	LastPause   time.Duration `json:"last_pause,omitempty"`
	LastWritten int64         `json:"last_written,omitempty"`
}

// Info describes the sandbox as it is now.
func (s *Sandbox) Info() Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	info := Info{
		ID: s.id, State: s.observe(), Created: s.created, Image: s.settings.Image, Snapshot: s.settings.Origin,
		CPUs: s.shape.CPUs, CPUModel: modelOf(&s.shape), Memory: s.shape.Memory, Disk: s.shape.Disk, Network: s.shape.Network,
		User: string(s.settings.User), Dir: s.settings.resolve(""),
		Labels: maps.Clone(s.settings.Labels), LastPause: s.last.pause, LastWritten: s.last.bytes,
	}
	info.Remote = info.State == Suspended && s.generation != ""
	if info.State == Running || info.State == Paused {
		info.PID, info.Held = s.run.PID(), s.run.Held()
	}
	info.MissingSecrets = s.missingSecrets()
	return info
}

// SetLabels replaces the sandbox's labels.
func (s *Sandbox) SetLabels(ctx context.Context, labels map[string]string) error {
	if err := checkLabels(labels); err != nil {
		return err
	}
	return s.transition(ctx, "label", anyOpen, func(context.Context, State, *run) error {
		next := s.current()
		next.Labels = maps.Clone(labels)
		return s.amendWith(next, nil)
	})
}

// amendWith stores next's labels or, if policy is not nil, next's policy with its
// secrets. The caller has the turn.
func (s *Sandbox) amendWith(next settings, policy *compiledPolicy) error {
	s.mu.Lock()
	state, r, before, kept := s.observe(), s.run, s.settings, s.policy
	s.mu.Unlock()
	if state == Suspended {
		// Another process may have changed the rest. Like a change to a running
		// sandbox this is seen through, unless the sandbox or the engine is closed.
		ctx, cancel := context.WithCancel(s.engine.closing)
		defer cancel()
		defer context.AfterFunc(s.life, cancel)()
		change := next
		err := s.engine.shelf.Amend(ctx, s.id, func(m *store.Manifest) (_ []byte, err error) {
			if next, err = decodeSettings(m); policy == nil {
				next.Labels = change.Labels
			} else {
				next.Policy, next.Secrets = change.Policy, change.Secrets
			}
			return next.encode(), err
		})
		if err != nil {
			return s.storedError(err)
		}
	}
	if policy == nil && samePolicy(before, next) {
		policy = kept
	}
	var err error
	if state == Ended {
		err = s.persistEnded(next, policy, s.kept.Disk, s.Err())
	} else {
		err = s.persist(next, policy, r, state == Paused)
	}
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settings, s.policy = next, policy
	return nil
}

// Usage is what a sandbox takes from the host, as its cgroup counts it since it
// was last created, resumed from suspension or rolled back.
type Usage struct {
	// CPU is processor time. Throttled is how long [Limits.CPU] held it back.
	CPU       time.Duration `json:"cpu"`
	Throttled time.Duration `json:"throttled"`
	// Memory counts the VMM and its page cache too. Linux before 5.19 has no peak.
	Memory     uint64 `json:"memory"`
	MemoryPeak uint64 `json:"memory_peak"`
	Threads    uint64 `json:"threads"`
	// These count what reached the host's disks.
	ReadBytes  uint64 `json:"read_bytes"`
	WriteBytes uint64 `json:"write_bytes"`
	ReadOps    uint64 `json:"read_ops"`
	WriteOps   uint64 `json:"write_ops"`
}

// Usage reads the counters of a running or paused sandbox.
func (s *Sandbox) Usage() (Usage, error) {
	r, err := s.in("measure", Running, Paused)
	if err != nil {
		return Usage{}, err
	}
	u, err := r.Usage()
	return Usage{
		CPU: u.CPU, Throttled: u.Throttled, Memory: u.Memory, MemoryPeak: u.MemoryPeak, Threads: u.Pids,
		ReadBytes: u.ReadBytes, WriteBytes: u.WriteBytes, ReadOps: u.ReadOps, WriteOps: u.WriteOps,
	}, err
}

// GuestUsage is what a guest says of its own memory and writable disk, in bytes.
type GuestUsage struct{ MemoryUsed, MemoryTotal, DiskUsed, DiskTotal uint64 }

// GuestUsage asks the guest.
func (s *Sandbox) GuestUsage(ctx context.Context) (GuestUsage, error) {
	reply, err := s.ask(ctx, &protocol.Request{Op: protocol.OpUsage})
	if err != nil {
		return GuestUsage{}, err
	}
	if reply.Usage == nil {
		return GuestUsage{}, errMalformed
	}
	return GuestUsage(*reply.Usage), nil
}
