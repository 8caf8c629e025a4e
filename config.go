package bulkhead

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// DefaultStateDir is where an engine keeps its state unless told otherwise.
const DefaultStateDir = "/var/lib/bulkhead"

// The files of [Config.AssetsDir].
const (
	assetVMM    = "bulkhead-vmm"
	assetKernel = "vmlinux"
	assetAgent  = "agent.erofs"
	assetRoot   = "root.erofs"
)

const maxSpares = 256

// Config sets up an [Engine]. The zero value works.
type Config struct {
	// StateDir holds images, snapshots and volumes, and the disks of running
	// sandboxes. Several processes may share it. The default is [DefaultStateDir].
	StateDir string
	// AssetsDir holds the VMM, the guest kernel, the agent and the default root.
	// The default is [DefaultAssetsDir].
	AssetsDir string

	// CgroupParent is the cgroup that sandboxes go below, as /proc/self/cgroup
	// spells it. The default is the caller's systemd unit if that is delegated,
	// and otherwise the top of the hierarchy.
	CgroupParent string
	// NoCgroups runs sandboxes with no limit on CPU time, threads or the VMM's
	// memory. Without it a host that lacks the controllers is refused.
	NoCgroups bool
	// NoCoreScheduling lets a sandbox share a core's threads with other processes. By
	// default it never does, on a host that has SMT and whose kernel can prevent it.
	NoCoreScheduling bool
	// MemoryLimit bounds the host's memory that all sandboxes below CgroupParent take
	// together, whichever engine has them. By default a bound that is there stays, and a
	// new one leaves the host a tenth of its memory, or 512 MiB if that is more.
	MemoryLimit int64
	// DiskReserve is the free space in StateDir below which no sandbox, volume or image is
	// added. The default is a twentieth of the file system, up to 4 GiB. A negative number means none.
	DiskReserve int64
	// CPUModel is the default for [Spec.CPUModel].
	CPUModel string
	// FirstID and IDs give the range of user and group ids for jails. No account
	// or file on the host should have one. The default is 65,536 from 1,900,000,000.
	FirstID, IDs uint32
	// Spares is how many empty jails are kept ready, from the first create on.
	// The default is 2, the most is 256, and a negative number means none.
	Spares int
	// Timeout is how long a guest may leave any one request unanswered, its boot
	// included. It bounds an S3 store's silence too, but not a command. The
	// default is a minute.
	Timeout time.Duration

	// Durable makes sandboxes outlive the engine and its process. [Open] adopts
	// them with their settings, policies and secrets; until then they have no
	// network. A sandbox's disk outlives its VMM and the host too, for [Sandbox.Restart].
	// A state folder has one durable engine at a time.
	Durable bool
	// Events is for the sandboxes that have no [Spec.Events], such as those that
	// were adopted.
	Events func(Event)
	// Notices hears of what happens to sandboxes by itself. It must return promptly.
	Notices func(Notice)

	// Remote is where suspended sandboxes go, so that any host can resume them: a
	// folder, or s3://bucket/prefix?endpoint=URL&region=R. By default they stay in
	// the state folder.
	Remote string
	// RemoteKeyFile holds the key under which the remote store is encrypted, which all its
	// hosts need. The first to use the store makes it. The default is remote.key in StateDir.
	RemoteKeyFile string
	// RemoteCredentials sign the requests to an S3 store. Without them they are anonymous.
	RemoteCredentials RemoteCredentials

	// ImageLimits bounds pulls and imports.
	ImageLimits ImageLimits
	// Upstream says how allowed traffic leaves the host.
	Upstream Upstream
	// Logger hears of failures that no call can return, such as a device's or a
	// checkpoint's, and at the debug level of each change of a sandbox's state. The
	// default is [slog.Default].
	Logger *slog.Logger
}

// RemoteCredentials are the keys to an S3 store. Only temporary ones have a SessionToken.
type RemoteCredentials struct{ AccessKey, SecretKey, SessionToken string }

// DefaultAssetsDir returns the first of these that holds the VMM, or else the
// first: ../lib/bulkhead from this program, the same from the bulkhead command
// in PATH, /usr/local/lib/bulkhead and /usr/lib/bulkhead.
func DefaultAssetsDir() string {
	beside := func(program string, err error) string {
		if err == nil {
			program, err = filepath.EvalSymlinks(program)
		}
		if err != nil {
			return ""
		}
		return filepath.Join(program, "../../lib/bulkhead")
	}
	has := func(dir string) bool {
		_, err := os.Stat(filepath.Join(dir, assetVMM))
		return dir != "" && err == nil
	}
	first := beside(os.Executable())
	if has(first) {
		return first
	}
	for _, dir := range []string{beside(exec.LookPath("bulkhead")), "/usr/local/lib/bulkhead", "/usr/lib/bulkhead"} {
		if has(dir) {
			return dir
		}
	}
	return cmp.Or(first, "/usr/lib/bulkhead")
}

func (c Config) withDefaults() (_ Config, err error) {
	if c.Spares > maxSpares {
		return c, fmt.Errorf("%w number of spares %d: the limit is %d", ErrInvalid, c.Spares, maxSpares)
	}
	if c.MemoryLimit < 0 || c.MemoryLimit > 0 && (c.MemoryLimit < minMemory || c.NoCgroups) {
		return c, fmt.Errorf("%w memory limit of %d bytes: it is at least %d MiB, and needs cgroups", ErrInvalid, c.MemoryLimit, minMemory>>20)
	}
	if c.Timeout < 0 {
		return c, fmt.Errorf("%w timeout %v", ErrInvalid, c.Timeout)
	}
	if err := c.Upstream.check(); err != nil {
		return c, err
	}
	if c.CPUModel, err = parseModel(c.CPUModel); err != nil {
		return c, err
	}
	if c.AssetsDir == "" {
		c.AssetsDir = DefaultAssetsDir()
	}
	c.StateDir = cmp.Or(c.StateDir, DefaultStateDir)
	c.Spares = max(cmp.Or(c.Spares, 2), 0)
	c.Timeout = cmp.Or(c.Timeout, time.Minute)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.AssetsDir, err = filepath.Abs(c.AssetsDir)
	return c, err
}

func (c *Config) asset(name string) string { return filepath.Join(c.AssetsDir, name) }
