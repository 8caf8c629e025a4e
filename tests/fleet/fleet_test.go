//go:build emulate

package fleet

import (
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

const token = "a value that no guest sees"

// listener is an HTTPS server that notes each request that has the secret.
type listener struct {
	mu    sync.Mutex
	beats []beat
}

type beat struct {
	name, from string
	count      int
}

// listen returns the file with the server's certificate.
func (l *listener) listen(c *cluster) string {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		l.mu.Lock()
		defer l.mu.Unlock()
		from, _, _ := net.SplitHostPort(r.RemoteAddr)
		if count, _ := strconv.Atoi(r.FormValue("n")); assert.Equal(c.t, token, r.FormValue("key")) {
			l.beats = append(l.beats, beat{r.FormValue("name"), from, count})
		}
	}))
	var err error
	server.Listener, err = net.Listen("tcp", outside+":443")
	require.NoError(c.t, err)
	server.StartTLS()
	c.t.Cleanup(server.Close)
	return c.write("server.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
}

func (l *listener) of(name string) []beat {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.beats), func(b beat) bool { return b.name != name })
}

// hosts lists where a counter's beats have come from, in order, with no repeats.
func (l *listener) hosts(name string) (hosts []string) {
	for _, b := range l.of(name) {
		hosts = append(hosts, b.from)
	}
	return slices.Compact(hosts)
}

type trial struct {
	*standIn
	listener
	key string
}

func (c *cluster) dial(address, key string) *client.Client {
	api, err := client.New(client.Config{Address: "http://" + address + ":3000", Key: key})
	require.NoError(c.t, err)
	return api
}

func (f *trial) client() *client.Client { return f.dial(f.ready("router")[0].address, f.key) }

func (f *trial) awaitPods() {
	f.await("two workers and two routers are ready", func() bool { return len(f.ready("worker")) == 2 && len(f.ready("router")) == 2 })
}

func output(t *testing.T, c *client.Client, id, script string) string {
	t.Helper()
	var out strings.Builder
	require.NoError(t, c.Run(t.Context(), id, client.Command{Args: []string{"sh", "-c", script}, Stdout: &out, Stderr: &out}), &out)
	return strings.TrimSpace(out.String())
}

// startCounter returns the worker of a sandbox whose one process counts, and tells the listener.
func (f *trial) startCounter(t *testing.T, name string, recovery time.Duration) *running {
	policy := &api.Policy{
		Allow:   []api.Rule{{Host: "api.example.com"}},
		Secrets: []api.Secret{{Name: "TOKEN", Value: token, Hosts: []string{"api.example.com"}, Query: []string{"key"}}},
	}
	c := f.client()
	_, err := c.Create(t.Context(), client.Spec{Name: name, Snapshot: "small", Policy: policy, Recover: recovery, Timeout: time.Hour})
	require.NoError(t, err)
	_, err = c.Background(t.Context(), name, client.Command{Args: []string{"sh", "-c",
		`n=0; while :; do n=$((n+1)); timeout 30 wget -qO- "https://api.example.com/?name=$0&n=$n&key=$TOKEN"; sleep 1; done`, name}})
	require.NoError(t, err)
	f.await(name+" counts", func() bool { return len(f.of(name)) >= 2 })
	workers := f.ready("worker")
	return workers[slices.IndexFunc(workers, func(r *running) bool { return r.address == f.hosts(name)[0] })]
}

func TestTheChartRunsAFleet(t *testing.T) {
	inCluster(t, func(c *cluster) {
		f := &trial{standIn: c.newStandIn("node1", "node2")}
		values := fmt.Sprintf(`
templates: ["base=rootfs:%s,memory=256M", "small=,memory=128M"]
allow: ["*.example.com"]
worker: {extraArgs: [--guest-timeout=5m, --spares=0, --root-ca=%s]}`, built("fixtures/debian.img"), f.listen(c))
		c.helm(values)
		secrets := func() []any {
			return []any{c.secret(release + "-remote"), c.secret(release + "-peer"), c.secret(release + "-default-key")}
		}
		before := secrets()
		c.helm(values)
		require.Equal(t, before, secrets(), "an upgrade keeps the keys")
		f.key = string(c.secret(release + "-default-key")["key"])
		f.awaitPods()

		for _, part := range []struct {
			name string
			run  func(*testing.T)
		}{
			{"RBAC", f.rbac}, {"cluster addresses", f.clusterAddresses}, {"eviction", f.eviction}, {"crash", f.crash}, {"killed router", f.killedRouter},
			{"cut off", func(t *testing.T) { f.loss(t, "cut", "ip route add blackhole "+apiAddress, "ip route del "+apiAddress) }},
			{"frozen", func(t *testing.T) {
				f.loss(t, "frozen", "echo 1 >"+podGroup+"/cgroup.freeze", "echo 0 >"+podGroup+"/cgroup.freeze")
			}},
			{"SDKs", f.sdks}, {"manual", f.manual},
		} {
			t.Run(part.name, part.run)
		}
	})
}

func (f *trial) rbac(t *testing.T) {
	for _, denied := range []string{"worker get secrets", "worker patch pods", "worker create pods", "router create leases", "router list nodes"} {
		words := strings.Fields(denied)
		var reply struct{ Status struct{ Allowed bool } }
		require.NoError(t, f.call("POST /apis/authorization.k8s.io/v1/subjectaccessreviews", fmt.Sprintf(
			`{"spec":{"user":"system:serviceaccount:default:%s-%s","resourceAttributes":{"namespace":"default","group":%q,"verb":%q,"resource":%q}}}`,
			release, words[0], map[string]string{"leases": "coordination.k8s.io"}[words[2]], words[1], words[2]), &reply))
		assert.False(t, reply.Status.Allowed, denied)
	}
}

// clusterAddresses is the operator, since the keys' ceiling is narrower.
func (f *trial) clusterAddresses(t *testing.T) {
	worker := f.ready("worker")[0]
	denials := f.onHost(worker.input, worker.name, fmt.Sprintf(`b() { %s "$@"; }; b create --name prober --from small --allow public >&2; `+
		`for a in %s:9000 %s:443 11.0.0.11:9090 11.0.0.12:9090; do b exec prober -- timeout 20 wget -qO- http://$a/ >&2 || true; done; `+
		`curl -s --unix-socket %s http://localhost/bulkhead/v1/sandboxes/prober/denials; b rm prober`, quote(built("bin/bulkhead")), outside, apiAddress, client.DefaultSocket))
	for _, address := range []string{apiAddress, "11.0.0.11", "11.0.0.12", outside} {
		assert.Equal(t, address != outside, strings.Contains(denials, address+":"), "%s in %v", address, denials)
	}
}

func (f *trial) eviction(t *testing.T) {
	first, c := f.startCounter(t, "evicted", 0), f.client()
	var asking sync.WaitGroup
	asking.Go(func() {
		for len(f.hosts("evicted")) < 2 && assert.NoError(t, c.Run(t.Context(), "evicted", client.Command{Args: []string{"true"}})) {
			time.Sleep(time.Second)
		}
	})
	f.kubectl("drain", first.node, "--pod-selector=app.kubernetes.io/component=worker", "--delete-emptydir-data", "--timeout="+patience.String())
	f.await("it counts on the other worker", func() bool { return len(f.hosts("evicted")) == 2 })
	asking.Wait()
	assert.True(t, slices.IsSortedFunc(f.of("evicted"), func(a, b beat) int { return a.count - b.count }), f.of("evicted"))
	assert.NotContains(t, output(t, c, "evicted", "echo $TOKEN"), token)
	require.NoError(t, c.Remove(t.Context(), "evicted"))
	f.kubectl("uncordon", first.node)
	f.awaitPods()
}

// crash kills the daemon, in a host that this test started.
func (f *trial) crash(t *testing.T) {
	worker, c := f.startCounter(t, "survivor", 0), f.client()
	assert.Equal(t, "0", f.onHost(worker.input, worker.name, "cat "+podGroup+"/memory.oom.group"))
	f.onHost(worker.input, worker.name, `for p in $(cat `+podGroup+`/bulkhead-host/cgroup.procs); do if grep -qa -e --supervised /proc/$p/cmdline; then kill -9 $p; fi; done`)
	count := len(f.of("survivor"))
	f.await("it counts under the next daemon", func() bool { return len(f.of("survivor")) > count+2 })
	assert.Len(t, f.hosts("survivor"), 1)
	require.NoError(t, c.Remove(t.Context(), "survivor"))
	f.awaitPods()
}

func (f *trial) killedRouter(t *testing.T) {
	routers := f.ready("router")
	doomed, other := f.dial(routers[0].address, f.key), f.dial(routers[1].address, f.key)
	box, err := doomed.Create(t.Context(), client.Spec{Snapshot: "small"})
	require.NoError(t, err)
	p, err := doomed.Start(t.Context(), box.ID, client.Command{Args: []string{"sh", "-c", "until [ -e /go ]; do sleep 1; done; echo finished"}})
	require.NoError(t, err)
	require.NoError(t, routers[0].cmd.Process.Kill())
	require.ErrorContains(t, p.Wait(), "may still be running")
	var out strings.Builder
	p, err = other.Attach(t.Context(), box.ID, p.PID, &out, &out)
	require.NoError(t, err)
	output(t, other, box.ID, "touch /go")
	require.NoError(t, p.Wait())
	assert.Equal(t, "finished\n", out.String())
	require.NoError(t, other.Remove(t.Context(), box.ID))
	<-routers[0].ended
	f.await("it is replaced", func() bool { return len(f.ready("router")) == 2 && !slices.Contains(f.ready("router"), routers[0]) })
}

func (f *trial) loss(t *testing.T, name, cut, mend string) {
	first, c, began := f.startCounter(t, name, 20*time.Second), f.client(), time.Now()
	f.await("it has a checkpoint", func() bool {
		box, err := c.Sandbox(t.Context(), name)
		return err == nil && box.Checkpointed.After(began)
	})
	f.onHost(first.input, first.name, cut)
	f.await("it counts on the other worker", func() bool { return len(f.hosts(name)) > 1 })
	f.onHost(first.input, first.name, mend)
	f.awaitPods()
	f.await("the old guest has gone", func() bool {
		return f.onHost(first.input, first.name, "cat "+podGroup+"/bulkhead-jails/*/cgroup.procs | xargs -rI@ readlink /proc/@/exe | grep -c vmm") == "0"
	})
	count := len(f.of(name))
	f.await("it counts on", func() bool { return len(f.of(name)) > count+1 })
	assert.Len(t, f.hosts(name), 2, "the old guest has spoken since its successor: %v", f.of(name))
	box, err := c.Sandbox(t.Context(), name)
	require.NoError(t, err)
	assert.NotZero(t, box.WentBack)
	require.NoError(t, c.Remove(t.Context(), name))
}

func (f *trial) sdks(t *testing.T) {
	var failures error
	for i, args := range [][]string{{built("fixtures/e2b/bin/python"), "-B", "../testdata/e2b/suite.py"}, {built("fixtures/e2b/bin/node"), "../testdata/e2b/suite.cjs"}} {
		url := "http://" + f.ready("router")[i].address + ":3000"
		suite := exec.CommandContext(t.Context(), args[0], args[1:]...)
		suite.Env = []string{
			"E2B_API_URL=" + url, "E2B_SANDBOX_URL=" + url, "E2B_API_KEY=" + f.key,
			"PYTHONPATH=" + built("fixtures/e2b/python"), "NODE_PATH=" + built("fixtures/e2b/node_modules"),
		}
		suite.Stdout, suite.Stderr = os.Stdout, os.Stdout
		failures = errors.Join(failures, suite.Run())
	}
	require.NoError(t, failures)
}
