package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

var (
	// ErrGone means that a detached VMM has ended.
	ErrGone = errors.New("the VMM ended while no engine had it")
	// ErrLater means that a VMM could not be adopted just now, and goes on as it was.
	ErrLater = errors.New("it has yet to be adopted")
)

// Record is what the next engine needs to adopt a detached machine. The VMM alone
// knows which layers it runs on, so no crash can leave the two at odds. It is stored.
type Record struct {
	Door  string      `json:"door"`
	PID   int         `json:"pid"`
	Group string      `json:"group,omitempty"`
	Shape store.Shape `json:"shape"`
	Agent int         `json:"agent"`
	// Control is the version of the VMM's protocol. A record without one means 1.
	Control int  `json:"control,omitempty"`
	Paused  bool `json:"paused,omitempty"`
	Frozen  bool `json:"frozen,omitempty"`
	// CA is for a guest that was restored, and has yet to take on its identity.
	CA string `json:"ca,omitempty"`
	// Foreign holds the versions of the agent's disk and the root.
	Foreign     [2]string `json:"foreign"`
	VolumeBytes int64     `json:"volume_bytes,omitempty"`
	// Kept names its kept disk.
	Kept string `json:"kept,omitempty"`
}

// Check refuses a machine that only a later release can talk to.
func (r *Record) Check() error {
	if r.Control > control.Version || r.Agent > protocol.Version {
		return fmt.Errorf("its VMM has protocol %d and its agent %d: %w", r.Control, r.Agent, store.ErrVersion)
	}
	return nil
}

// Record describes a machine that has been detached.
func (m *Machine) Record() *Record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return &Record{
		Door: m.door, PID: m.PID(), Group: m.process.Group(), Shape: m.chain.Shape, Agent: m.chain.Agent, Control: m.version, Paused: m.paused, Frozen: m.frozen,
		CA: m.ca, Foreign: m.foreign, VolumeBytes: m.volumeBytes, Kept: m.keptName,
	}
}

// Detach makes the VMM outlive this process, and listen at door for the next.
func (m *Machine) Detach(door string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	defer m.host.Store.User().Act()()
	m.door = door
	// Engines that die while the VMM is busy each leave a connection in the queue.
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: door}), unix.Listen(fd, 64)); err != nil {
		return fmt.Errorf("listen at %s: %w", door, err)
	}
	_, err = m.call(&control.Message{Op: control.OpDetach, Files: control.Files{control.Door: {fd}}}, m.host.Timeout)
	return err
}

// Leave makes Close let go of a detached machine, and leave it running.
func (m *Machine) Leave() {
	m.ending.Do(func() { m.cause, m.left = api.ErrClosed, true })
	if m.left {
		m.finish()
	}
}

// Left reports whether Leave came before the machine's end. Call it after Done.
func (m *Machine) Left() bool { return m.left }

func knock(home *store.Store, door string) (*control.Conn, error) {
	defer home.User().Act()()
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: door}); err != nil {
		_ = unix.Close(fd)
		// These prove a VMM's end. Any other may pass.
		if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
			err = ErrGone
		}
		return nil, err
	}
	return &control.Conn{File: os.NewFile(uintptr(fd), "sandbox")}, nil
}

// Dismiss has a detached VMM that nobody wants exit, and removes its door.
func Dismiss(home *store.Store, door string) error {
	defer home.User().Act()()
	if conn, err := knock(home, door); err == nil {
		// If it will not listen, removing its cgroup ends it.
		_, _ = conn.Send(&control.Message{Op: control.OpDetach}), conn.File.Close()
	}
	return os.Remove(door)
}

// Adopted is a machine that was found again, with the files that are the caller's
// to close.
type Adopted struct {
	*Machine
	Volumes []*os.File
	Tap     *os.File
}

// Adopt takes over the machine that r describes. Call Settle next. After ErrLater
// the VMM is as it was, and after any other error it has ended.
func (h *Host) Adopt(r *Record, hostname string, limits api.Limits) (_ *Adopted, err error) {
	j := &jail{host: h, version: max(r.Control, 1), done: make(chan struct{})}
	m := &Machine{
		jail: j, hostname: hostname, ca: r.CA, bounds: limits, volumeBytes: r.VolumeBytes, door: r.Door, foreign: r.Foreign, keptName: r.Kept,
		chain: &store.Snapshot{Manifest: store.Manifest{Shape: r.Shape, Agent: r.Agent}},
	}
	m.chain.Shape.Platform = store.HostPlatform
	a := &Adopted{Machine: m}
	if err := j.rejoin(r); err != nil {
		j.left = !errors.Is(err, ErrGone) && !errors.Is(err, api.ErrHostMemory)
		if j.left {
			err = fmt.Errorf("%w: %w", ErrLater, err)
		}
		return nil, errors.Join(err, j.cleanup.Run())
	}
	defer func() {
		if err != nil {
			for _, f := range append(a.Volumes, a.Tap) {
				_ = f.Close()
			}
			if !errors.Is(err, control.ErrMalformed) && !errors.Is(err, store.ErrCorrupt) {
				err = m.Postpone(err)
			}
			_ = m.Close() // the first failure is the one to report
		}
	}()
	reply, err := m.callWithAlarm(&control.Message{Op: control.OpDescribe, Files: control.Files{}}, m.snapshotTimeout())
	if err != nil {
		return nil, err
	}
	defer reply.Files.Close()
	m.paused = reply.Paused
	m.frozen = r.Paused && r.Frozen && reply.Paused
	if err := a.takeFiles(reply.Files); err != nil {
		return nil, err
	}
	if kept := h.Store.KeptDisk(r.Kept); r.Kept != "" && kept.Has(m.top) {
		m.kept = kept
	}
	return a, nil
}

// Postpone gives up an adoption for now. It marks err with ErrLater, unless the VMM has ended.
func (m *Machine) Postpone(err error) error {
	m.Leave()
	if m.left {
		return fmt.Errorf("%w: %w", ErrLater, err)
	}
	return err
}

// GroupName returns the last part of the path of its cgroup, if it has one.
func (r *Record) GroupName() string { return r.Group[strings.LastIndexByte(r.Group, '/')+1:] }

func (j *jail) rejoin(r *Record) (err error) {
	j.process, err = j.host.Jails.AdoptVMM(r.PID, r.GroupName())
	switch {
	case errors.Is(err, api.ErrHostMemory):
		return api.ErrHostMemory
	case errors.Is(err, api.ErrNotFound):
		return ErrGone
	case err != nil:
		return err
	}
	j.cleanup.Push(j.release)
	// A VMM that answers at its door afterwards was alive then, and so had the number.
	if j.conn, err = knock(j.host.Store, r.Door); err != nil {
		return err
	}
	j.cleanup.Close(j.conn.File)
	go j.watch()
	return nil
}

// takeFiles trusts the VMM only to return files that it had anyway.
func (a *Adopted) takeFiles(files control.Files) (err error) {
	shape, chain := &a.chain.Shape, a.chain
	disks, memory, disk := files[control.Disks], files[control.MemoryLayers], files[control.DiskLayers]
	if len(disks) != 2+len(shape.Volumes) || len(memory) > layer.MaxDepth || len(disk) > layer.MaxDepth ||
		len(files[control.RootDeltas]) > layer.MaxDeltas || files.One(control.Top) < 0 || shape.Network != (files.One(control.Tap) >= 0) {
		return fmt.Errorf("%w: the VMM's files do not match its record", control.ErrMalformed)
	}
	take := func(fd int, foreign string) *store.File {
		var f *store.File
		if err == nil {
			f, err = a.host.Store.Adopt(fd, foreign)
		}
		return f
	}
	chain.AgentDisk, chain.RootDisk = take(disks[0], a.foreign[0]), take(disks[1], a.foreign[1])
	for _, fd := range files[control.RootDeltas] {
		if delta := take(fd, ""); err == nil {
			chain.RootDisk.Deltas = append(chain.RootDisk.Deltas, delta)
		}
	}
	for _, fd := range memory {
		chain.Memory = append(chain.Memory, take(fd, ""))
	}
	for _, fd := range disk {
		chain.Disk = append(chain.Disk, take(fd, ""))
	}
	var top unix.Stat_t
	if err == nil && (unix.Fstat(files.One(control.Top), &top) != nil || top.Mode&unix.S_IFMT != unix.S_IFREG) {
		err = fmt.Errorf("%w: the VMM's disk is not a file", control.ErrMalformed)
	}
	if err != nil {
		return err
	}
	for _, f := range slices.Concat(chain.Memory, chain.Disk) {
		a.savedBytes += f.Used
	}
	a.top = os.NewFile(uintptr(files.Take(control.Top)[0]), "disk")
	for _, fd := range disks[2:] {
		a.Volumes = append(a.Volumes, os.NewFile(uintptr(fd), "volume"))
	}
	files[control.Disks] = disks[:2]
	for _, fd := range files.Take(control.Tap) {
		a.Tap = os.NewFile(uintptr(fd), "tap")
	}
	return nil
}

// Settle finishes or undoes whatever the last engine was doing to the machine, so
// that it is paused, or runs, as its record says.
func (m *Machine) Settle(ctx context.Context, r *Record) error {
	if r.Paused && m.paused {
		return nil
	}
	return m.Resume(ctx, true)
}
