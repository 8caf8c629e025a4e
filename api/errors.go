package api

// Errors about requests.
var (
	// ErrInvalid means that a setting or an argument makes no sense.
	ErrInvalid error = &Code{"invalid", "invalid"}
	// ErrHost means that this host cannot run sandboxes.
	ErrHost error = &Code{"unfit-host", "this host cannot run sandboxes"}
	// ErrFull means that the host is short of memory or of disk, or at its limit, and starts nothing more.
	ErrFull error = &Code{"full", "the host is full"}
	// ErrDraining means that the engine has been drained.
	ErrDraining error = &Code{"draining", "the host is being drained, and starts no sandbox"}
	// ErrClosed means that the sandbox, or its engine, has been closed.
	ErrClosed error = &Code{"closed", "the sandbox is closed"}
	// ErrState means that the sandbox is in the wrong [State] for the call.
	ErrState error = &Code{"state", "wrong state"}
	// ErrNotFound means that there is no such sandbox, process, snapshot or volume.
	ErrNotFound error = &Code{"not-found", "not found"}
	// ErrExists means that the name of a snapshot or a volume is taken.
	ErrExists error = &Code{"exists", "already exists"}
	// ErrInUse means that another sandbox or process has a volume, a suspended sandbox or the state folder.
	ErrInUse error = &Code{"in-use", "in use"}
	// ErrLimit means that a guest sent more, or has more open, than a stated limit allows.
	ErrLimit error = &Code{"limit", "over the limit"}
	// ErrUnresponsive means that a guest used up Config.Timeout.
	ErrUnresponsive error = &Code{"unresponsive", "no answer in time"}
	// ErrWritableVolume means that a copy of the sandbox would be a second writer of its volume.
	ErrWritableVolume error = &Code{"writable-volume", "a sandbox with a writable volume cannot be forked or snapshotted"}
	// ErrLost means that a sandbox was on a fleet's worker when that was lost. It comes with [ErrNotFound].
	ErrLost error = &Code{"lost", "lost with its worker"}
	// ErrNoRemote means that a call needs Config.Remote.
	ErrNoRemote error = &Code{"no-remote", "no remote store is set"}
	// ErrRemoteKey means that Config.RemoteKeyFile is missing, or is not that of the store's other hosts.
	ErrRemoteKey error = &Code{"remote-key", "the remote store is encrypted under a key that this host lacks"}
)

// Errors about commands.
var (
	// ErrCommandNotFound means that the guest has no such program.
	ErrCommandNotFound error = &Code{"command-not-found", "command not found"}
	// ErrCannotRun means that the guest has the program, and could not start it.
	ErrCannotRun error = &Code{"cannot-run", "cannot run the command"}
	// ErrDetached means that the caller has left the command to run in the background.
	ErrDetached error = &Code{"detached", "detached from the command"}
)

// Errors about what is stored.
var (
	// ErrKernel means that the guest kernel is missing or cannot be booted.
	ErrKernel error = &Code{"kernel", "not a bootable kernel"}
	// ErrCorrupt means that a root, a snapshot or a record is damaged.
	ErrCorrupt error = &Code{"corrupt", "corrupt or truncated"}
	// ErrVersion means that something was stored by a later release.
	ErrVersion error = &Code{"version", "written by a newer release of Bulkhead"}
	// ErrCPU means that this host's CPU lacks a feature of a snapshot or a CPU model.
	ErrCPU error = &Code{"cpu", "this host's CPU lacks what the guest needs"}
	// ErrStale means that a snapshot's volume has been written to since.
	ErrStale error = &Code{"stale", "the snapshot is out of date"}
	// ErrRootChanged means that a [Spec.RootFS] was written to while a sandbox ran on it.
	ErrRootChanged error = &Code{"root-changed", "its root disk was changed while in use"}
)

// Errors about images. A pull or an import that fails stores nothing.
var (
	// ErrImageNotFound means that the store, or the registry, has no such image.
	ErrImageNotFound error = &Code{"image-not-found", "image not found"}
	// ErrImageDenied means that the registry refused the credentials, or the lack of them.
	ErrImageDenied error = &Code{"image-denied", "access denied"}
	// ErrRegistry means that a registry could not be reached, or kept failing.
	ErrRegistry error = &Code{"registry", "the registry failed"}
	// ErrImageInUse means that a sandbox runs the image.
	ErrImageInUse error = &Code{"image-in-use", "image in use"}
	// ErrImageName means that a name is not of the form [HOST/]NAME[:TAG][@DIGEST].
	ErrImageName error = &Code{"image-name", "invalid image name"}
	// ErrImagePlatform means that the image is for another system or architecture.
	ErrImagePlatform error = &Code{"image-platform", "wrong platform"}
	// ErrImageDigest means that a part of the image does not match its digest.
	ErrImageDigest error = &Code{"image-digest", "digest mismatch"}
	// ErrImageTruncated means that a layer or an archive ends early.
	ErrImageTruncated error = &Code{"image-truncated", "data is truncated"}
	// ErrImageLimit means that the image passes [ImageLimits] or a fixed limit.
	ErrImageLimit error = &Code{"image-limit", "over the limit"}
)

// Causes for which a sandbox ends by itself.
var (
	// ErrGuestPanic means that the guest's kernel panicked.
	ErrGuestPanic error = &Code{"panic", "the guest's kernel panicked"}
	// ErrGuestReset means that the guest rebooted.
	ErrGuestReset error = &Code{"reset", "the guest rebooted or shut down"}
	// ErrTripleFault means that a vCPU could not deliver an exception.
	ErrTripleFault error = &Code{"triple-fault", "the guest hit a triple fault"}
	// ErrKVM means that KVM stopped the guest for a reason that has no remedy.
	ErrKVM error = &Code{"kvm", "KVM cannot go on running the guest"}
	// ErrFilterKill means that the VMM made a forbidden system call.
	ErrFilterKill error = &Code{"filter", "the VMM was killed by its seccomp filter, for a forbidden system call"}
	// ErrHostMemory means that the host killed the VMM for want of memory.
	ErrHostMemory error = &Code{"memory", "the VMM was killed for want of memory on the host or in its cgroup"}
	// ErrHostRestart means that the host went down while a durable sandbox was not suspended.
	ErrHostRestart error = &Code{"host", "the host went down while the sandbox ran"}
)

var codes = []error{
	ErrInvalid, ErrHost, ErrFull, ErrDraining, ErrClosed, ErrState, ErrNotFound,
	ErrExists, ErrInUse, ErrLimit, ErrUnresponsive, ErrWritableVolume, ErrLost, ErrNoRemote, ErrRemoteKey,
	ErrCommandNotFound, ErrCannotRun, ErrDetached,
	ErrKernel, ErrCorrupt, ErrVersion, ErrCPU, ErrStale, ErrRootChanged,
	ErrImageNotFound, ErrImageDenied, ErrImageInUse, ErrImageName, ErrImagePlatform, ErrImageDigest, ErrImageTruncated,
	ErrImageLimit, ErrRegistry,
	ErrGuestPanic, ErrGuestReset, ErrTripleFault, ErrKVM, ErrFilterKill, ErrHostMemory, ErrHostRestart,
}
