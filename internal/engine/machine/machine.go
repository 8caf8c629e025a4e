package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// KernelArguments follow those that describe the machine.
const KernelArguments = "quiet root=/dev/vda rootfstype=erofs ro init=/init random.trust_bootloader=on " +
	// Free memory goes back to the host in runs of 256 KiB.
	"page_reporting.page_reporting_order=6 sysctl.vm.percpu_pagelist_high_fraction=128 " +
	// Otherwise an idle guest wakes twice a second, to make huge pages that it never uses.
	"sysctl.vm.compaction_proactiveness=0 " +
	// Each of these spares a boot milliseconds: of clearing memory, of waiting
	// for grace periods, and of making files in sysfs that nothing reads.
	"virtio_blk.queue_depth=16 percpu_alloc=page rodata=off rcupdate.rcu_expedited=1 " +
	"initcall_blacklist=slab_late_init,slab_sysfs_init,param_sysfs_builtin_init " +
	// A distribution has no such interface until its module is loaded.
	"dummy.numdummies=0 " +
	// This one is the agent's.
	"GOMAXPROCS=1"

// Options says how to start a machine. The caller keeps all the files.
type Options struct {
	// From is restored if it has a State. Otherwise it has a Shape, the first two
	// disks and perhaps a used third, and Kernel is booted with Setup. A guest that is
	// restored, and not Paused, mounts Setup's volumes.
	From   *store.Snapshot
	Kernel *store.File
	Setup  protocol.Setup

	// Hostname and CA go into the guest's Identity.
	Hostname, CA string
	Limits       api.Limits
	// Volumes matches the Shape's.
	Volumes []Volume
	Tap     *os.File
	MAC     []byte
	// Kept, if set, makes the writable disk outlive the VMM. The caller removes it.
	Kept *store.KeptDisk
	// Paused leaves a restored machine to be resumed.
	Paused bool
	// Until, if set, is when the guest stands still, unless [Machine.Extend] gives it longer.
	Until time.Duration
	// Prefault is as in control.Machine. Only a boot cache or a favoured snapshot has one.
	Prefault []byte
}

// Volume is an open volume.
type Volume struct {
	File *os.File
	Size int64
}

// Machine is a running guest. Its methods are safe for concurrent use, but call
// Pause, Resume and Snapshot one at a time.
type Machine struct {
	*jail
	hostname, ca string
	bounds       api.Limits
	volumeBytes  int64
	foreign      [2]string
	door         string          // once detached
	kept         *store.KeptDisk // nil if there is none, or it is displaced
	keptName     string
	streams      streams
	held         atomic.Bool
	onHold       atomic.Pointer[context.CancelFunc] // ends the latest Sync

	paused, frozen bool
	savedBytes     int64

	mu    sync.Mutex      // held while the files change
	chain *store.Snapshot // all but the top, with no State
	top   *os.File
}

// Start boots or restores a machine, and returns once its agent takes requests.
func (h *Host) Start(ctx context.Context, o *Options) (_ *Machine, err error) {
	shape := &o.From.Shape
	if theirs := shape.Named(); theirs != store.HostPlatform {
		return nil, fmt.Errorf("%w: the guest is for %s, and this host is %s", vmm.ErrCPU, theirs.Describe(), store.HostPlatform.Describe())
	}
	m := &Machine{hostname: o.Hostname, ca: o.CA, bounds: o.Limits, paused: o.Paused, kept: o.Kept}
	if o.Kept != nil {
		m.keptName = o.Kept.Name
	}
	m.foreign = [2]string{o.From.AgentDisk.Foreign, o.From.RootDisk.Foreign}
	var largest int64
	for _, v := range o.Volumes {
		m.volumeBytes, largest = m.volumeBytes+v.Size, max(largest, v.Size)
	}
	limits := h.groupLimits(shape, o.Limits, m.volumeBytes, 0)
	if m.jail, err = h.takeJail(limits, o); err != nil {
		return nil, err
	}
	phase.End(ctx, "jail")
	h.Expect(o)
	m.chain = o.From.Clone()
	m.chain.Manifest = store.Manifest{Shape: *shape, Agent: o.From.Agent}
	m.chain.Shape.Platform = store.HostPlatform
	m.chain.State, m.chain.Network = nil, nil
	stop := context.AfterFunc(ctx, func() { m.kill(context.Cause(ctx)) })
	defer func() {
		if !stop() {
			err = context.Cause(ctx)
		}
		if err != nil {
			_ = m.Close() // the first failure is the one to report
		}
	}()

	if err := m.setLimits(limits, maxFileSize(shape, largest)); err != nil {
		return nil, err
	}
	// This overlaps with the start of the VMM's process.
	if err := m.prepareDisk(); err != nil {
		return nil, err
	}
	request := m.loadRequest(o)
	var marks *os.File
	if m.top, marks, err = m.newTop(request.Files); err != nil {
		return nil, err
	}
	defer marks.Close()
	if err := m.keep(); err != nil {
		return nil, err
	}
	if o.From.State == nil {
		return m, m.boot(ctx, o, request)
	}
	m.frozen = true
	_, err = m.callWithAlarm(request, h.Timeout)
	phase.End(ctx, "load")
	if err != nil || o.Paused {
		return m, err
	}
	return m, m.thaw(ctx, true, o.Setup.Volumes...)
}

func (m *Machine) loadRequest(o *Options) *control.Message {
	shape, from := &m.chain.Shape, m.chain
	r := &control.Message{Op: control.OpLoad, Blob: o.From.State, Paused: o.Paused, Until: o.Until}
	r.Machine = &control.Machine{
		CPUs: shape.CPUs, Model: vmm.Model(shape.CPUModel), Memory: shape.Memory, Disk: shape.Disk, MAC: o.MAC, Prefault: o.Prefault,
		Disks:     []control.Disk{{Size: from.AgentDisk.Size &^ 511}, {Size: from.RootDisk.Size &^ 511}},
		DiskBytes: o.Limits.DiskBytes, DiskOps: o.Limits.DiskOps,
		NetworkBytes: o.Limits.NetworkBytes, NetworkPackets: o.Limits.NetworkPackets,
	}
	r.Prepared = m.prepared.fits(o)
	switch {
	case r.Prepared && len(m.prepared.layers) == len(from.Memory):
		r.Machine.Prefault = nil
	case r.Prepared && o.Prefault == nil:
		// The new layers replace the pages that the spare has ready, and a descendant writes much the same.
		r.Machine.Prefault = m.prepared.machine.Prefault
	}
	r.Files = control.Files{
		control.Disks:        {from.AgentDisk.FD(), from.RootDisk.FD()},
		control.RootDeltas:   descriptors(from.RootDisk.Deltas),
		control.MemoryLayers: descriptors(from.Memory),
		control.DiskLayers:   descriptors(from.Disk),
	}
	for _, f := range from.RootDisk.Deltas {
		r.Machine.RootDeltas = append(r.Machine.RootDeltas, f.Size)
	}
	for i, v := range o.Volumes {
		r.Machine.Disks = append(r.Machine.Disks, control.Disk{Size: v.Size, Writable: !shape.Volumes[i].ReadOnly})
		r.Files[control.Disks] = append(r.Files[control.Disks], int(v.File.Fd()))
	}
	if o.Tap != nil {
		r.Files[control.Tap] = []int{int(o.Tap.Fd())}
	}
	return r
}

func descriptors(files []*store.File) (fds []int) {
	for _, f := range files {
		fds = append(fds, f.FD())
	}
	return fds
}

func (m *Machine) boot(ctx context.Context, o *Options, request *control.Message) error {
	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	conn := protocol.NewConn(&Stream{File: ours, timeout: m.host.Timeout})
	defer conn.Close()

	request.Machine.Arguments = KernelArguments
	request.Files[control.Kernel], request.Files[control.Stream] = []int{o.Kernel.FD()}, []int{theirs}
	_, err = m.callWithAlarm(request, m.host.Timeout)
	_ = unix.Close(theirs)
	if err != nil && errors.Is(err, m.Err()) {
		// A guest can die before its VMM has answered.
		return fmt.Errorf("the guest did not boot: %w", err)
	} else if err != nil {
		return err
	}
	phase.End(ctx, "load")
	setup := o.Setup
	setup.RootVersion = o.From.RootDisk.Edition()
	setup.Identity = *m.identity()
	setup.Identity.UnixNano = 0 // this would be stale, and a kernel that boots gets the time from KVM
	var ready protocol.Reply
	if err = conn.Send(setup); err == nil {
		err = conn.Receive(&ready)
	}
	switch {
	case err != nil:
		err = m.Explain(err)
	case ready.Error != nil:
		err = ready.Error
	case ready.Version < 1 || ready.Version > protocol.Version:
		return fmt.Errorf("the guest's agent has protocol %d: %w", ready.Version, store.ErrVersion)
	default:
		phase.Ended(ctx, "kernel", ready.Took)
		phase.End(ctx, "agent")
		m.chain.Agent = ready.Version
		return nil
	}
	if m.Err() == nil {
		if console, failure := m.Console(); failure == nil {
			err = withLog(err, "the guest's console", console)
		}
	}
	return fmt.Errorf("the guest did not boot: %w", err)
}

// Shape returns the machine's shape.
func (m *Machine) Shape() store.Shape {
	m.mu.Lock()
	defer m.mu.Unlock()
	shape := m.chain.Shape
	shape.Volumes = slices.Clone(shape.Volumes)
	return shape
}

// PID returns the VMM's process id.
func (m *Machine) PID() int { return m.process.PID() }

// Usage reads the cgroup's counters.
func (m *Machine) Usage() (cgroups.Usage, error) { return m.process.Usage() }

// CPUTime returns what the VMM has used in all.
func (m *Machine) CPUTime() time.Duration { return m.process.CPUTime() }

// Pause stops the guest. One whose agent does not answer is stopped all the same,
// but cannot be saved until it has been resumed.
func (m *Machine) Pause(ctx context.Context) error {
	_ = m.freeze(ctx)
	_, err := m.call(&control.Message{Op: control.OpPause}, m.host.Timeout)
	m.paused = err == nil
	return err
}

// Extend lets the guest run until a later time on the clock of package boottime.
func (m *Machine) Extend(until time.Duration) error {
	return m.send(&control.Message{Op: control.OpExtend, Until: until}, m.host.Timeout)
}

// Paused reports whether the guest is stopped.
func (m *Machine) Paused() bool { return m.paused }

// Resume undoes Pause. With renew, the guest takes on its identity afresh.
func (m *Machine) Resume(ctx context.Context, renew bool) error {
	if _, err := m.call(&control.Message{Op: control.OpResume}, m.host.Timeout); err != nil {
		return err
	}
	m.paused = false
	return m.thaw(ctx, renew)
}

// Sync has a running guest write out its files, if its agent can. A guest that will not
// is in no worse state than before, so there is nothing to report.
func (m *Machine) Sync(ctx context.Context) {
	m.mu.Lock()
	able := m.chain.Agent >= protocol.VersionSync
	m.mu.Unlock()
	if !able || m.paused {
		return
	}
	// The guest's own writes can fill the host's disk, and it would then wait for room.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m.onHold.Store(&cancel)
	if !m.Held() {
		_, _ = m.Ask(ctx, &protocol.Request{Op: protocol.OpSync})
	}
}

// Kill ends the VMM for cause, without waiting.
func (m *Machine) Kill(cause error) { m.kill(cause) }

// Close ends the VMM and releases all that the machine holds. Call it once.
func (m *Machine) Close() error {
	err := m.jail.Close()
	if m.door != "" && !m.left {
		done := m.host.Store.User().Act()
		_ = os.Remove(m.door) // or else the next engine does
		done()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.chain.Release()
	_ = m.top.Close() // what the guest flushed has been synced
	return err
}
