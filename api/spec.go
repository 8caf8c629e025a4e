package api

import "time"

// What a [Spec] gets by default.
const (
	DefaultCPUs   = 1
	DefaultMemory = 512 << 20
	DefaultDisk   = 4 << 30
)

// Limits on a [Spec], and on a fork.
const (
	MaxCPUs    = 32
	MaxVolumes = 8
	MaxForks   = 1024
	MaxTimeout = 100 * 366 * 24 * time.Hour
)

// Spec describes a sandbox. The zero value is a small shell environment with no
// network.
type Spec struct {
	// Image names an OCI image, which is pulled if the store lacks it.
	Image string `json:"image,omitempty"`
	// RootFS is the path of an EROFS, ext4 or SquashFS disk to use as the root.
	// It is never written to. If something else writes to it, the sandbox gets [ErrRootChanged].
	RootFS string `json:"rootfs,omitempty"`
	// Snapshot names a snapshot to start a copy of, or for a daemon one of its templates. Its processes
	// carry on. Its size, CPU model and volumes cannot be changed. Its Env, User, Dir, Limits
	// and Policy hold unless they are set here; secrets are never in a snapshot.
	// Set at most one of Image, RootFS and Snapshot.
	Snapshot string `json:"snapshot,omitempty"`
	// Cold boots a kernel, where the default is to restore the boot cache, which is
	// made on first use.
	Cold bool `json:"cold,omitempty"`

	// CPUs is the number of vCPUs, from 1, the default, to 32.
	CPUs int `json:"cpus,omitempty"`
	// CPUModel says which CPU features the guest is offered, and so where its snapshots
	// can resume. "x86-64-v2", "x86-64-v3" and "x86-64-v4" resume on any host of the same
	// vendor that has that level. "host" is all of this host's features, less those that
	// updates and later CPUs are known to take away. The default is Config.CPUModel,
	// or else "host".
	CPUModel string `json:"cpu_model,omitempty"`
	// Memory is a whole number of MiB from 64 MiB to 512 GiB, in bytes. The
	// default is 512 MiB. The host gives only what the guest uses.
	Memory int64 `json:"memory,omitempty"`
	// Disk is the size of the writable disk over the root, a whole number of MiB
	// from 16 MiB to 1 TiB, in bytes. The default is 4 GiB.
	Disk   int64  `json:"disk,omitempty"`
	Limits Limits `json:"limits,omitzero"`
	// Volumes lists up to eight volumes to mount.
	Volumes []Mount `json:"volumes,omitempty"`

	// Env holds NAME=VALUE pairs for every command, over the image's.
	Env []string `json:"env,omitempty"`
	// User is USER or USER:GROUP, by name or number. The default is the image's, or root.
	User string `json:"user,omitempty"`
	// Dir is the working folder, which is made if need be. The default is the image's, or /.
	Dir string `json:"dir,omitempty"`

	// Policy says what the sandbox may reach. Nil gives it no network device at
	// all, for good. An empty policy can be widened later.
	Policy *Policy `json:"-"`
	// Labels is the caller's own, up to 64 KiB, or 32 KiB for a daemon. The guest never sees it.
	Labels map[string]string `json:"labels,omitempty"`

	// Timeout is how long the sandbox runs, from its creation or from a resume, before it
	// is removed or, with SuspendOnTimeout, suspended. Zero is no limit, and the most is 100 years.
	Timeout          time.Duration `json:"timeout,omitempty"`
	SuspendOnTimeout bool          `json:"suspend_on_timeout,omitempty"`
	// AutoResume lets any use wake it from a suspension that was asked for.
	AutoResume bool `json:"auto_resume,omitempty"`

	// The next three are for the library alone, and a client refuses them.

	// Events gets the network's audit events, one at a time, from forks too.
	// Traffic waits for it, and it must not call a sandbox.
	Events func(Event) `json:"-"`
	// Checkpoints has snapshots taken on an interval.
	Checkpoints Checkpoints `json:"-"`
	// Progress hears how far the pull of an image has come.
	Progress func(ImageProgress) `json:"-"`

	// The rest are for a daemon alone, and the library refuses them.

	// Name stands for the sandbox's ID among its owner's. It is up to 63 letters, digits, dots, dashes and underscores.
	Name string `json:"name,omitempty"`
	// Recover has a fleet upload a checkpoint this often, from a second to a day, and resume the last one
	// elsewhere if the sandbox's worker is lost. Forks and snapshots do not inherit it.
	Recover time.Duration `json:"recover,omitempty"`
	// PublicPorts lets HTTP requests reach the guest's ports without a token.
	PublicPorts bool `json:"public_ports,omitempty"`
	// IdempotencyKey makes a repeated create return the same sandbox, while that exists.
	IdempotencyKey string `json:"-"`
}

// Limits bounds what a sandbox takes from its neighbours. A zero rate is no limit.
type Limits struct {
	// CPU is processor time in CPUs, from 0.01. It counts the work of the
	// sandbox's devices too. The default is one more than its vCPUs.
	CPU float64 `json:"cpu,omitempty"`
	// DiskBytes and DiskOps are rates per second, for each of the guest's disks.
	DiskBytes int64 `json:"disk_bytes,omitempty"`
	DiskOps   int64 `json:"disk_ops,omitempty"`
	// NetworkBytes and NetworkPackets are rates per second, for each direction.
	NetworkBytes   int64 `json:"network_bytes,omitempty"`
	NetworkPackets int64 `json:"network_packets,omitempty"`
	// HostDiskBytes and HostDiskOps are rates per second, for each direction, of
	// what gets past the page cache to the disk under the state folder.
	HostDiskBytes int64 `json:"host_disk_bytes,omitempty"`
	HostDiskOps   int64 `json:"host_disk_ops,omitempty"`
}

// Mount puts a volume in a sandbox. A volume has one writer or many readers.
type Mount struct {
	Volume string `json:"volume"`
	// Path is an absolute path in the guest.
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}

// Checkpoints is a rule for rolling snapshots. They outlast the sandbox, unless
// it is removed with Remove. Forks do not inherit the rule.
type Checkpoints struct {
	// Every is the time from one to the next, at least 100 ms. Zero means none.
	Every time.Duration `json:"every,omitempty"`
	// Keep is how many of the newest are kept, up to 1,000. The default is 3.
	Keep int `json:"keep,omitempty"`
}
