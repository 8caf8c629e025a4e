// Package control is what the engine and a VMM say to each other, over a Unix
// stream socket that carries descriptors too. The engine does not trust the VMM.
//
// A VMM can outlive the release that started it, so the meaning of a field never
// changes, and each reply states the VMM's [Version].
package control

import (
	"errors"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// Version is the protocol's version. VersionDevices is the first with OpDevices, the
// Alarm and Machine.Model. Version 3 adds Marks and Device.Held, version 4 RootDeltas,
// version 5 an OpLoad with more layers than were prepared, and Hurried, and version 6 Until.
const (
	Version        = 6
	VersionDevices = 2
)

// FixedLanes is how many threads a VMM has for disks, besides one for each volume: one for the
// two that never change, and one for the writable disk and the balloon.
const FixedLanes = 2

// Procs is a VMM's GOMAXPROCS: one for each vCPU and lane, the fast devices, the control
// socket and the runtime. A thread that blocks in the kernel keeps its processor for a
// while, so with fewer a device would wait for a vCPU's.
func Procs(cpus, volumes int) int { return min(cpus, vmm.MaxCPUs) + FixedLanes + volumes + 3 }

// The descriptors that a VMM starts with.
const (
	ControlFD = 3
	KVMFD     = 4
)

// Op names a request. All but OpConnect and OpExtend get one reply.
type Op string

// IsOneWay reports whether a request gets no reply, and so need not wait its turn.
func (op Op) IsOneWay() bool { return op == OpConnect || op == OpExtend }

// The requests.
const (
	// OpPing does nothing.
	OpPing Op = "ping"
	// OpPrepare makes the Machine's vCPUs and memory, from MemoryLayers, for a later
	// OpLoad that has Prepared set, and whose MemoryLayers start with these. Another replaces it.
	// If Hurried is set, it does no work that the OpLoad would not have had to do.
	OpPrepare Op = "prepare"
	// OpLoad makes the Machine, and runs it unless Paused is set. It boots Kernel,
	// with Stream on offer to the agent, or else restores Blob and MemoryLayers.
	OpLoad Op = "load"
	// OpConnect joins Stream to the agent.
	OpConnect Op = "connect"
	// OpExtend lets a machine that was loaded with an Until run to a later one.
	OpExtend Op = "extend"
	OpPause  Op = "pause"
	OpResume Op = "resume"
	// OpDraft writes memory to MemoryOut while the guest runs, for an OpSnapshot
	// to the same file that has Prepared set.
	OpDraft Op = "draft"
	// OpSnapshot writes memory to MemoryOut, completes the disk's top, and replies
	// with the state in Blob. The machine goes on over NewMemory and NewDisk, which
	// are those two files opened for reading, and Top. Any MemoryLayers or
	// DiskLayers replace those below. It stays paused if Paused is set. After an
	// error the layers are as they were.
	OpSnapshot Op = "snapshot"
	// OpConsole replies with the end of the guest's console in Blob.
	OpConsole Op = "console"
	// OpDevices replies with Devices.
	OpDevices Op = "devices"
	// OpDetach makes the VMM outlive the connection, and take the next from Door.
	// With no Door it undoes that.
	OpDetach Op = "detach"
	// OpDescribe replies with the files that the machine runs on.
	OpDescribe Op = "describe"
	// OpEnded is a VMM's last message, with the cause in Error and the console in Blob.
	OpEnded Op = "ended"
)

// Role says what a descriptor is for.
type Role byte

// The roles. Their numbers are on the wire.
const (
	Kernel Role = 'a' + iota
	Stream
	Tap
	Door
	Pagemap
	Disks // the agent's, the root and then the volumes
	MemoryLayers
	DiskLayers
	Top
	MemoryOut
	NewMemory
	NewDisk
	// Alarm may come with any request. The VMM sends it a byte when a device fails, is
	// held or is released.
	Alarm
	// Marks may come with a Top, and makes the guest's flushes of it durable.
	Marks
	// RootDeltas lie over the root, oldest first.
	RootDeltas
)

// Message is a request or a reply.
type Message struct {
	Op       Op       `json:",omitempty"`
	Version  int      `json:",omitempty"`
	Machine  *Machine `json:",omitempty"`
	Paused   bool     `json:",omitempty"`
	Prepared bool     `json:",omitempty"`
	Hurried  bool     `json:",omitempty"`
	// Until, if set, is the time on the host's CLOCK_BOOTTIME from which the vCPUs stand still.
	Until   time.Duration `json:",omitempty"`
	Error   *Error        `json:",omitempty"`
	Devices []Device      `json:",omitempty"`

	Blob  []byte `json:"-"`
	Files Files  `json:"-"`
}

// Machine describes a guest.
type Machine struct {
	CPUs         int
	Memory, Disk int64
	Model        vmm.Model `json:",omitempty"`
	// Disks describes the files of that role.
	Disks []Disk
	// RootDeltas gives the lengths of the files of that role.
	RootDeltas []int64 `json:",omitempty"`
	Arguments  string  `json:",omitempty"`
	MAC        []byte  `json:",omitempty"`
	// Prefault lists pages that a restored guest is about to write, as pairs of
	// 32-bit little-endian numbers: a first page, and the one after the last.
	Prefault []byte `json:",omitempty"`

	DiskBytes, DiskOps           int64 `json:",omitempty"` // per second
	NetworkBytes, NetworkPackets int64 `json:",omitempty"`
}

// Disk is a plain file that the guest sees as a disk.
type Disk struct {
	Size     int64
	Writable bool `json:",omitempty"`
}

// Device is a device's name and counters.
type Device struct {
	Name                                          string
	Notifications, Requests, Interrupts, Failures uint64
	LastFailure                                   string `json:",omitempty"`
	// Held is set while a disk's request waits for room on the host.
	Held bool `json:",omitempty"`
}

// causes are the errors that keep their identity on the way to the engine.
var causes = [...]struct {
	name string
	err  error
}{
	{"panic", vmm.ErrPanic}, {"reset", vmm.ErrReset}, {"triple-fault", vmm.ErrTripleFault}, {"exit", vmm.ErrExit},
	{"kernel", vmm.ErrKernel}, {"cpu", vmm.ErrCPU}, {"corrupt", vmm.ErrCorrupt}, {"version", vmm.ErrVersion},
	{"space", syscall.ENOSPC},
}

// Error is a failure in a VMM.
type Error struct {
	Message string
	Cause   string `json:",omitempty"`
}

// NewError describes err, which may be nil.
func NewError(err error) *Error {
	if err == nil {
		return nil
	}
	e := &Error{Message: err.Error()}
	for _, c := range causes {
		if errors.Is(err, c.err) {
			e.Cause = c.name
		}
	}
	return e
}

// Error returns the message, cut short and made safe to print.
func (e *Error) Error() string { return protocol.Printable(e.Message[:min(len(e.Message), 1024)]) }

// Unwrap returns the error that Cause names, if any.
func (e *Error) Unwrap() error {
	for _, c := range causes {
		if c.name == e.Cause {
			return c.err
		}
	}
	return nil
}
