//go:build emulate

package fleet

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

// These addresses count as public, so that only what a worker learns of the cluster closes them. Nothing
// leads out of the namespace that has them.
const (
	// apiAddress is also the first of the services' range, since there is no kube-proxy.
	apiAddress = "11.0.0.1"
	// outside has the bucket, and the server that guests call.
	outside = "11.0.0.100"

	release  = "bulkhead"
	patience = 15 * time.Minute
)

func built(path string) string { return filepath.Join(os.Getenv("BULKHEAD_BUILT"), path) }

// cluster is a control plane, and a bucket.
type cluster struct {
	t          *testing.T
	dir, token string
	http       *http.Client
}

// inCluster runs the test again in namespaces of its own.
func inCluster(t *testing.T, test func(*cluster)) {
	const inside = "BULKHEAD_TEST_IN_CLUSTER"
	if os.Getenv(inside) == "" {
		_, parts, _ := strings.Cut(flag.Lookup("test.run").Value.String(), "/")
		// With its own PID namespace, all that it starts ends with it.
		again := exec.CommandContext(t.Context(), "unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", os.Args[0], "-test.v", "-test.timeout=0", "-test.run=^"+t.Name()+"$/"+parts)
		again.Env, again.Stdout, again.Stderr = append(os.Environ(), inside+"=1"), os.Stdout, os.Stdout
		again.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		require.NoError(t, again.Run())
		return
	}
	// An emulated host sees neither /tmp nor /run.
	dir, err := os.MkdirTemp(built("work"), "cluster")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(dir, 0o755))
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("the logs are in", dir)
		} else {
			require.NoError(t, os.RemoveAll(dir))
		}
	})
	c := &cluster{t: t, dir: dir, token: rand.Text()}
	c.sh(`mount -t tmpfs run /run; ip link set lo up; ip link add lan type bridge; ip link set lan up
		ip address add ` + apiAddress + `/24 dev lan; ip address add ` + outside + `/24 dev lan`)
	c.startControlPlane()
	c.startBucket()
	test(c)
}

func (c *cluster) run(program string, args ...string) string {
	c.t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.dir+"/kubeconfig", "HOME="+c.dir)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(c.t, err, "%s %q: %s%s", program, args, out, &stderr)
	return strings.TrimSpace(string(out))
}

func (c *cluster) sh(script string) { c.t.Helper(); c.run("sh", "-ec", script) }

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.run(built("tools/kubernetes/bin/kubectl"), args...)
}

func (c *cluster) write(name, content string) string {
	path := filepath.Join(c.dir, name)
	require.NoError(c.t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(c.t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func (c *cluster) log(name string) *os.File {
	log, err := os.OpenFile(filepath.Join(c.dir, name+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { log.Close() })
	return log
}

func (c *cluster) start(name string, args ...string) {
	cmd := exec.CommandContext(c.t.Context(), built("tools/kubernetes/bin/"+name), args...)
	cmd.Dir, cmd.Stderr = c.dir, c.log(name)
	require.NoError(c.t, cmd.Start())
	c.t.Cleanup(func() { _ = cmd.Wait() })
}

func (c *cluster) await(what string, done func() bool) {
	c.t.Helper()
	began := time.Now()
	for !done() {
		require.Less(c.t, time.Since(began), patience, what)
		require.False(c.t, c.t.Failed(), what)
		time.Sleep(500 * time.Millisecond)
	}
	c.t.Logf("%s, after %.0fs", what, time.Since(began).Seconds())
}

func (c *cluster) startControlPlane() {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(c.t, err)
	c.write("accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	c.write("tokens", c.token+",admin,admin,system:masters\n")
	c.write("kubeconfig", fmt.Sprintf(`{"apiVersion":"v1","kind":"Config","current-context":"c","contexts":[{"name":"c","context":{"cluster":"c","user":"c"}}],
		"clusters":[{"name":"c","cluster":{"server":"https://%s","certificate-authority":%q}}],"users":[{"name":"c","user":{"token":%q}}]}`, apiAddress, c.ca(), c.token))
	c.start("etcd", "--data-dir=/run/etcd", "--log-level=warn")
	c.start("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=.", "--bind-address="+apiAddress, "--advertise-address="+apiAddress, "--secure-port=443",
		"--service-cluster-ip-range=11.0.0.0/29", "--token-auth-file=tokens", "--authorization-mode=RBAC", "--allow-privileged",
		"--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key", "--service-account-issuer=https://cluster.example.com",
		"--disable-admission-plugins=TaintNodesByCondition", "--kubelet-preferred-address-types=InternalIP")
	c.await("the API server is ready", func() bool {
		roots := x509.NewCertPool()
		certificate, _ := os.ReadFile(c.ca())
		roots.AppendCertsFromPEM(certificate)
		c.http = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
		return c.call("GET /readyz", "", nil) == nil
	})
	c.start("kube-scheduler", "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
	c.start("kube-controller-manager", "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0", "--root-ca-file="+c.ca(),
		"--controllers=deployment,replicaset,endpointslice,disruption,serviceaccount,root-ca-cert-publisher,horizontalpodautoscaling")
}

func (c *cluster) ca() string { return filepath.Join(c.dir, "apiserver.crt") }

// call sends "METHOD PATH" as the administrator.
func (c *cluster) call(line, body string, out any) error {
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(context.Background(), method, "https://"+apiAddress+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+c.token)
	request.Header.Set("Content-Type", map[bool]string{true: "application/merge-patch+json", false: "application/json"}[method == http.MethodPatch])
	response, err := c.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if response.StatusCode >= http.StatusMultipleChoices {
		return fmt.Errorf("%s: %s: %s", line, response.Status, reply)
	} else if err != nil || out == nil {
		return err
	}
	return json.Unmarshal(reply, out)
}

const inNamespace = "/api/v1/namespaces/default"

func (c *cluster) secret(name string) map[string][]byte {
	var secret struct{ Data map[string][]byte }
	require.NoError(c.t, c.call("GET "+inNamespace+"/secrets/"+name, "", &secret))
	return secret.Data
}

func (c *cluster) startBucket() {
	server := s3test.Start(c.t, built("tools/s3/bin/weed"))
	listener, err := net.Listen("tcp", outside+":9000")
	require.NoError(c.t, err)
	c.t.Cleanup(func() { listener.Close() })
	go server.Relay(listener)
	c.kubectl("create", "secret", "generic", "bucket", "--from-literal=AWS_ACCESS_KEY_ID="+server.AccessKey, "--from-literal=AWS_SECRET_ACCESS_KEY="+server.SecretKey)
}

// helm installs or upgrades the chart, with values in YAML over those that an emulated host needs.
func (c *cluster) helm(values string) {
	c.t.Helper()
	base := c.write("base.yaml", `
remote: {url: "s3://`+s3test.Bucket+`/fleet?endpoint=http://`+outside+`:9000&region=us-east-1", credentialsSecret: bucket}
lease: 30s
worker:
  cpuModel: host
  extraArgs: [--guest-timeout=5m, --spares=0]
  resources: {requests: {cpu: 500m, memory: 2Gi}, limits: {memory: 2Gi}}
router: {resources: {requests: {cpu: 10m, memory: 10Mi}}}`)
	c.run(built("tools/kubernetes/bin/helm"), "upgrade", "--install", release, "../../deploy/helm/bulkhead", "-f", base, "-f", c.write("values.yaml", values))
}

// emulate prepares a host on the cluster's network, which runs script. Each line of its input is then a command.
func (c *cluster) emulate(node, address, script string) *exec.Cmd {
	c.sh(fmt.Sprintf("ip link show %[1]s || { ip tuntap add %[1]s mode tap; ip link set %[1]s master lan up; }", node))
	return exec.Command(built("bin/bulkhead-emulate"), "--tap", node, "--", "bash", "-euc", `
		modprobe virtio_net || true
		card=$(ls /sys/class/net | grep -m1 '^e')
		ip address add `+address+`/24 dev $card; ip link set $card up; ip route add default via `+outside+`
		echo "`+outside+` api.example.com" >>/etc/hosts
		exec 3<&0
		while read -r line <&3; do (eval "$line") || true; done &
		exec 3<&- </dev/null
		`+script)
}
