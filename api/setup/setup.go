// Package setup holds an engine's settings. Package bulkhead has aliases of them.
//
// They are apart from package api so that the VMM and the agent, which start once for each
// sandbox, need not import what these do.
package setup

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// DefaultStateDir is where an engine keeps its state unless told otherwise.
const DefaultStateDir = "/var/lib/bulkhead"

// Config sets up an engine. The zero value works.
type Config struct {
	// StateDir holds images, snapshots and volumes, and the disks of running
	// sandboxes. Several processes may share it. The default is [DefaultStateDir].
	StateDir string
	// AssetsDir holds the VMM, the gateway, the guest kernel, the agent and the default root.
	// The default is what bulkhead.DefaultAssetsDir returns.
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
	// CPUModel is the default for [api.Spec.CPUModel].
	CPUModel string
	// FirstID and IDs give the range of user and group ids for jails, the gateway's among them. No account
	// or file on the host should have one. The default is 65,536 from 1,900,000,000.
	FirstID, IDs uint32
	// Spares is how many empty jails are kept ready, from the first create on. Each further boot
	// cache or template in use adds one, up to 7. The default is 2, the most is 256, and a negative
	// number means none at all.
	Spares int
	// Timeout is how long a guest may leave any one request unanswered, its boot
	// included. It bounds an S3 store's silence too, but not a command. The
	// default is a minute.
	Timeout time.Duration

	// Durable makes sandboxes outlive the engine and its process. The next engine adopts
	// them with their settings, policies and secrets; until then they have no
	// network. A sandbox's disk outlives its VMM and the host too, for a restart.
	// A state folder has one durable engine at a time.
	Durable bool
	// Events is for the sandboxes that have no [api.Spec.Events], such as those that
	// were adopted. It gets their events one at a time.
	Events func(api.Event)
	// Notices hears of every change in every sandbox's life, in order and one at a time. It
	// must return promptly, and must not call a sandbox or the engine.
	Notices func(api.Notice)

	// Idle is how long a sandbox goes unused before it is suspended, until its next use. It
	// also has the idlest suspended while memory is short. The default is never to do either.
	Idle time.Duration
	// MaxSandboxes and MaxMemory bound the sandboxes that are running or paused, and their
	// guests' memory in all. Past either, a start gets [api.ErrFull]. Zero is no bound.
	MaxSandboxes, MaxMemory int64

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
	ImageLimits api.ImageLimits
	// RegistryMirrors are asked for an image, in order, before its registry is. Each is
	// "HOST=URL", or only the URL for the registry of names that have no host.
	RegistryMirrors []string
	// Upstream says how allowed traffic leaves the host.
	Upstream Upstream
	// Logger hears of failures that no call can return, such as a device's or a
	// checkpoint's, and at the debug level of each change of a sandbox's state. The
	// default is [slog.Default].
	Logger *slog.Logger
}

// RemoteCredentials are the keys to an S3 store.
type RemoteCredentials struct {
	// Only temporary keys have a SessionToken.
	AccessKey, SecretKey, SessionToken string
	// Ambient, with no AccessKey, takes the first of these that is set up: a web identity, the shared
	// credentials file, a container's role, and the instance's. Keys that expire are renewed.
	Ambient bool
}

// Upstream says how allowed traffic leaves the host. The zero value dials directly.
type Upstream struct {
	// Resolver is asked only about allowed names, in this process. By default the gateway
	// goes by the host's /etc/hosts and /etc/resolv.conf.
	Resolver Resolver
	// RootCAs holds PEM certificates to trust, besides the host's.
	RootCAs []byte
	// Proxy is the http:// or https:// URL of a proxy for TCP to public addresses.
	// It may hold a user name and password. The environment is not consulted.
	Proxy string
	// ProxyByName gives the proxy names where it would get checked addresses. The
	// proxy must then keep those names out of private ranges itself.
	ProxyByName bool
	// Limits caps each sandbox's traffic. For bytes and packets, see [api.Limits].
	Limits TrafficLimits
}

// Resolver finds a name's addresses. A *net.Resolver is one. Guests get SRV and TXT records
// only if it also has that type's LookupSRV and LookupTXT.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// TrafficLimits caps what one sandbox can ask of the engine's gateway. A zero field
// takes its default, and the most is 2^24. A rate admits a burst of one second's worth.
type TrafficLimits struct {
	// Connections may be open at once, for each of the guest's TCP, upstream TCP
	// and UDP. The default is 512.
	Connections int
	// Requests may be in progress at once. The default is 512.
	Requests int
	// HeaderBytes bounds the headers of a request or a response. The default is 64 KiB.
	HeaderBytes int
	// The defaults are 2,000 connections, 5,000 requests and 5,000 DNS queries.
	ConnectionsPerSecond, RequestsPerSecond, LookupsPerSecond int
}
