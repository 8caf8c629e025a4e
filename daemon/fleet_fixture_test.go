package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	cluster "github.com/bulkhead-vm/bulkhead/daemon/fleet/fake"
	"github.com/bulkhead-vm/bulkhead/daemon/router"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keyfile"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// fleetFixture is routers and workers on fake hosts, with a folder for a cluster and another for a bucket.
type fleetFixture struct {
	t       testing.TB
	dir     string
	lease   time.Duration
	trust   *tls.Config
	keys    keys.Dir
	change  func(*Config)
	routing func(*router.Config)
	workers []*pod
	router  *router.Router
	// url is the router's, and key and c are those of the key "team".
	url, key string
	c        *client.Client
}

type pod struct {
	*fixture
	fleet   *fleetFixture
	cluster *cluster.Cluster
	member  fleet.Member
}

// longLease is for tests in which no worker is lost, however slow the machine.
const longLease = 20 * time.Second

func joinFleet(t testing.TB, dir string, lease time.Duration) *fleetFixture {
	trust, err := fleet.TLS([]byte("the peers' key"))
	require.NoError(t, err)
	return &fleetFixture{t: t, dir: dir, lease: lease, trust: trust, keys: keys.In(dir, nil), change: func(*Config) {}, routing: func(*router.Config) {}}
}

func emptyFleet(t testing.TB, lease time.Duration) *fleetFixture {
	dir, err := os.MkdirTemp("/dev/shm", "fleet")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Mkdir(filepath.Join(dir, "bucket"), 0o700))
	_, err = keyfile.File{Path: filepath.Join(dir, "key")}.Make()
	require.NoError(t, err)
	f := joinFleet(t, dir, lease)
	f.key, err = f.keys.Create("team", keys.Quota{Sandboxes: 1e6, CPUs: 1e6, Memory: 1 << 50, Disk: 1 << 50, Snapshots: 100, Rate: 1e6}, templateImage)
	require.NoError(t, err)
	return f
}

func newFleet(t testing.TB, workers int, lease time.Duration) *fleetFixture {
	return emptyFleet(t, lease).start(workers)
}

func (f *fleetFixture) start(workers int) *fleetFixture {
	for range workers {
		f.addWorker(fmt.Sprint(len(f.workers)))
	}
	f.addRouter()
	f.c = f.client(f.key)
	return f
}

func (f *fleetFixture) client(key string) *client.Client { return f.workers[0].client(f.url, key) }

func (f *fleetFixture) cluster() *cluster.Cluster {
	return &cluster.Cluster{Dir: f.dir, Poll: f.lease / 100, Addresses: []netip.Prefix{netip.MustParsePrefix("8.8.4.0/24")}}
}

func (f *fleetFixture) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(f.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
}

func (f *fleetFixture) addWorker(uid string) *pod {
	p := &pod{fixture: &fixture{t: f.t, host: fake.New(f.t)}, fleet: f, cluster: f.cluster(), member: fleet.Member{Name: fleet.WorkerName(uid), Address: "127.0.0.1:0"}}
	config := Config{
		Engine: p.host.Config(), Templates: map[string]api.Spec{defaultTemplate: fake.Spec()}, Keys: f.keys.Path, Registries: []string{"registry.example.com"},
		Ceiling: api.Policy{Allow: []api.Rule{{Host: "*.example.com"}}},
		Worker:  &Worker{Name: p.member.Name, Cluster: p.cluster, TLS: f.trust, Lease: f.lease},
	}
	e := &config.Engine
	e.Remote, e.RemoteKeyFile, e.MaxSandboxes, e.Logger = filepath.Join(f.dir, "bucket"), filepath.Join(f.dir, "key"), 2000, f.logger().With("worker", uid)
	f.change(&config)
	p.socket = filepath.Join(p.host.Dir, "socket")
	p.start(config)
	f.t.Cleanup(func() { p.halt() })
	f.workers = append(f.workers, p)
	return p
}

func (p *pod) start(config Config) {
	s, err := open(config, engine.Options{Jails: p.host, Network: p.host, LiveRoot: p.host.LiveRoot(), GatewayRetry: time.Millisecond})
	require.NoError(p.t, err)
	unix, err := ListenUnix(p.socket)
	require.NoError(p.t, err)
	peers, err := ListenPeers(p.member.Address, p.fleet.trust)
	require.NoError(p.t, err)
	tcp, err := ListenTCP("127.0.0.1:0", nil, false)
	require.NoError(p.t, err)
	p.Server, p.member.Address, p.url = s, peers.Addr().String(), "http://"+tcp.Addr().String()
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- s.Serve(ctx, unix, peers, tcp) }()
	p.halt = sync.OnceFunc(func() {
		stop()
		require.NoError(p.t, errors.Join(<-served, s.Close()))
	})
	p.await("the worker is ready", func() bool { return s.worker.whyUnready() == nil })
	p.member.Ready = true
	require.NoError(p.t, p.fleet.cluster().Set(p.member))
}

// evict does what a kubelet does with a pod that is deleted.
func (p *pod) evict() {
	p.member.Ready, p.member.Terminating = false, true
	require.NoError(p.t, p.fleet.cluster().Set(p.member))
	require.NoError(p.t, p.Leave(context.Background()))
	p.halt()
	require.Empty(p.t, p.host.VMMs())
	require.NoError(p.t, p.fleet.cluster().Set(fleet.Member{Name: p.member.Name}))
}

func (f *fleetFixture) addRouter() {
	config := router.Config{Cluster: f.cluster(), TLS: f.trust, Keys: f.keys.Path, Lease: f.lease, Hold: patience, Logger: f.logger()}
	f.routing(&config)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(f.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	f.router = router.New(config)
	go func() { served <- f.router.Serve(ctx, listener) }()
	f.t.Cleanup(func() {
		_ = listener.Close() // so that it does not linger
		cancel()
		<-served
	})
	f.url = "http://" + listener.Addr().String()
}

// runners returns the workers on which a sandbox's guest can take a step.
func (f *fleetFixture) runners(id string) (found []*pod) {
	for _, p := range f.workers {
		for _, v := range p.host.VMMs() {
			if v.Runs() == id {
				found = append(found, p)
			}
		}
	}
	return found
}

func (f *fleetFixture) runner(id string) *pod {
	f.t.Helper()
	found := f.runners(id)
	require.Len(f.t, found, 1)
	return found[0]
}

func (f *fleetFixture) create(spec client.Spec) string {
	f.t.Helper()
	return f.workers[0].create(f.c, spec).ID
}

func (f *fleetFixture) set(id, value string) {
	f.t.Helper()
	require.NoError(f.t, f.c.Run(f.t.Context(), id, client.Command{Args: []string{"set", value}}))
}

func valueIn(ctx context.Context, c *client.Client, id string) (string, error) {
	var out strings.Builder
	err := c.Run(ctx, id, client.Command{Args: []string{"get"}, Stdout: &out})
	value, _, _ := strings.Cut(out.String(), "\n")
	return value, err
}

func (f *fleetFixture) get(id string) string {
	f.t.Helper()
	value, err := valueIn(f.t.Context(), f.c, id)
	require.NoError(f.t, err)
	return value
}

// bucket lists the remote store's files.
func (f *fleetFixture) bucket() (names []string) {
	root := filepath.Join(f.dir, "bucket")
	require.NoError(f.t, filepath.WalkDir(root, func(path string, entry os.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, strings.TrimPrefix(path, root+"/"))
		}
		return nil
	}))
	return names
}
