package bulkhead

import (
	"errors"

	"github.com/bulkhead-vm/bulkhead/guest/tree"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// Errors about requests, for use with [errors.Is].
var (
	// ErrInvalid means that a setting or an argument makes no sense.
	ErrInvalid = errors.New("invalid")
	// ErrHost means that this host cannot run sandboxes. [Diagnose] says more.
	ErrHost = errors.New("this host cannot run sandboxes")
	// ErrFull means that the host is short of memory or of disk, and starts nothing more.
	ErrFull = errors.New("the host is full")
	// ErrClosed means that the sandbox, or its engine, has been closed.
	ErrClosed = machine.ErrClosed
	// ErrState means that the sandbox is in the wrong [State] for the call.
	ErrState = errors.New("wrong state")
	// ErrNotFound means that there is no such sandbox, snapshot or volume.
	ErrNotFound = store.ErrNotFound
	// ErrExists means that the name of a snapshot or a volume is taken.
	ErrExists = store.ErrExists
	// ErrInUse means that another sandbox or process has a volume, a suspended
	// sandbox or the state folder.
	ErrInUse = store.ErrBusy
	// ErrLimit means that a guest sent more, or has more open, than a stated limit allows.
	ErrLimit = tree.ErrLimit
	// ErrUnresponsive means that a guest used up [Config.Timeout].
	ErrUnresponsive = machine.ErrUnresponsive
	// ErrWritableVolume means that a sandbox cannot be copied, since the copy
	// would be a second writer of its volume.
	ErrWritableVolume = errors.New("a sandbox with a writable volume cannot be forked or snapshotted")
)

// Errors about what is stored.
var (
	// ErrKernel means that the guest kernel is missing or cannot be booted.
	ErrKernel = vmm.ErrKernel
	// ErrCorrupt means that a root, a snapshot or a record is damaged.
	ErrCorrupt = store.ErrCorrupt
	// ErrVersion means that something was stored by a later release.
	ErrVersion = store.ErrVersion
	// ErrCPU means that this host's CPU lacks a feature of a snapshot or a CPU model.
	ErrCPU = vmm.ErrCPU
	// ErrStale means that a snapshot's volume has been written to since.
	ErrStale = store.ErrStale
	// ErrRootChanged means that a [Spec.RootFS] was written to while a sandbox ran on it.
	ErrRootChanged = machine.ErrRootChanged
)

// Causes for which a sandbox ends by itself. See [Sandbox.Err].
var (
	// ErrGuestPanic means that the guest's kernel panicked.
	ErrGuestPanic = vmm.ErrPanic
	// ErrGuestReset means that the guest rebooted.
	ErrGuestReset = vmm.ErrReset
	// ErrTripleFault means that a vCPU could not deliver an exception.
	ErrTripleFault = vmm.ErrTripleFault
	// ErrKVM means that KVM stopped the guest for a reason that has no remedy.
	ErrKVM = vmm.ErrExit
	// ErrFilterKill means that the VMM made a forbidden system call.
	ErrFilterKill = machine.ErrFilter
	// ErrHostMemory means that the host killed the VMM for want of memory.
	ErrHostMemory = machine.ErrMemory
	// ErrHostRestart means that the host went down while a durable sandbox was not suspended.
	ErrHostRestart = errors.New("the host went down while the sandbox ran")
)
