// Package helper does all that an engine needs root for: jails, cgroups, network namespaces
// and nftables. A root engine calls it in its own process. The daemon has it run as
// bulkhead-helper, and then gives up root.
//
// It does not trust its caller. A request names no path and no program, and reaches only
// what this helper made, or what its own engine's predecessor did. It reads nothing that a
// guest, a VMM, a registry or a network client has sent.
package helper

import (
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// Config is fixed before the caller gives up root.
type Config struct {
	AssetsDir string
	// StateDir lies on the disk that [Limits] throttles.
	StateDir string
	IDs      jailer.IDRange
	// These are as in [setup.Config].
	CgroupParent                string
	NoCgroups, NoCoreScheduling bool
	MemoryLimit                 int64
	Durable                     bool
	RemoteKeyFile               string

	// Owner starts the name of each cgroup, and Pools lists where its earlier ones may be.
	Owner string
	Pools []string
	// Front is the user of the state folder, if it has one.
	Front *account.User
	// LiveDir is locked by the helper's process, so that one has ended before the next starts.
	LiveDir string
}

// Jails starts and adopts VMMs. It is a [*Client], or a fake.
type Jails interface {
	// Prepare readies KVM and the cgroups, or returns [api.ErrHost]. It returns the cgroup that
	// holds the jails, if any does.
	Prepare() (pool string, err error)
	// CPU names what a guest of that model gets here.
	CPU(vmm.Model) (identity string, err error)
	// StartVMM returns a VMM, with its control socket and its standard error.
	StartVMM(Limits) (_ Process, control, log *os.File, err error)
	// AdoptVMM takes a VMM that an earlier helper started, with the name of its cgroup. If that
	// has ended the error is [api.ErrNotFound], and also [api.ErrHostMemory] if that was why.
	AdoptVMM(pid int, group string) (Process, error)
	// Reclaim ends and removes the cgroups of earlier helpers, apart from those named.
	Reclaim(keep []string) error
	// MemoryShare says how much of their bound all jails hold together, from 0 to 1.
	MemoryShare() float64
}

// Process is a jailed process.
type Process interface {
	PID() int
	// Group returns the path of its cgroup, if it has one.
	Group() string
	Tune(Tuning) error
	// Pagemap opens its page map, which shows no physical address.
	Pagemap() (*os.File, error)
	Usage() (cgroups.Usage, error)
	// CPUTime is what it has used in all. It needs no cgroup.
	CPUTime() time.Duration
	Kill() error
	// Wait cannot say how an adopted one ended.
	Wait() (jailer.Exit, error)
	// Close ends it and removes its jail. Leave lets go of both, and leaves them as they are.
	Close() error
	Leave() error
}

// Limits are as in [cgroups.Limits]. The disk's are for each direction.
type Limits struct {
	CPU                      float64
	Memory, MemoryHigh, Pids int64
	DiskBytes, DiskOps       int64
}

// Tuning changes what is set.
type Tuning struct {
	Limits *Limits `json:",omitempty"`
	// FileSize is the offset past which it can write no file.
	FileSize uint64 `json:",omitempty"`
	// Calm lets its runtime's monitor oversleep.
	Calm bool `json:",omitempty"`
}

// The requests, besides package link's.
const (
	prepare      calls.Method[calls.None, string]   = "prepare"
	describeCPU  calls.Method[vmm.Model, string]    = "cpu"
	startVMM     calls.Method[Limits, started]      = "start-vmm"
	startGateway calls.Method[calls.None, started]  = "start-gateway"
	adoptVMM     calls.Method[orphan, started]      = "adopt"
	reclaim      calls.Method[[]string, calls.None] = "reclaim"
	memoryShare  calls.Method[calls.None, float64]  = "memory"

	tune    calls.Method[tuning, calls.None]          = "tune"
	pagemap calls.Method[calls.Handle, calls.None]    = "pagemap"
	usage   calls.Method[calls.Handle, cgroups.Usage] = "usage"
	kill    calls.Method[calls.Handle, calls.None]    = "kill"
	wait    calls.Method[calls.Handle, jailer.Exit]   = "wait"
	release calls.Method[releasing, calls.None]       = "release"

	findLogin calls.Method[string, login.Credentials] = "login"
	// remoteKey makes the key first, if it is asked to and there is none.
	remoteKey calls.Method[bool, []byte]     = "remote-key"
	goingDown calls.Method[calls.None, bool] = "going-down"
)

type started struct {
	Handle calls.Handle
	PID    int
	Group  string `json:",omitempty"`
}

type orphan struct {
	PID   int
	Group string
}

type tuning struct {
	Handle calls.Handle
	Tuning
}

type releasing struct {
	Handle calls.Handle
	Leave  bool
}
