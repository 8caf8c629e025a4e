//go:build emulate

package fleet

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
)

// standIn plays the kubelet of every node. A worker's pod is an emulated host, and a router's a network
// namespace. Each gets its pod's arguments, variables, volumes and service account, and nothing else.
type standIn struct {
	*cluster
	nodes map[string]string // their addresses

	mu      sync.Mutex
	pods    map[string]*running
	routers int
}

type running struct {
	name, role, node, address string
	cmd                       *exec.Cmd
	input                     io.Writer
	ended                     chan struct{}
	ready, told, stopping     bool
}

func (c *cluster) newStandIn(nodes ...string) *standIn {
	k := &standIn{cluster: c, nodes: map[string]string{}, pods: map[string]*running{}}
	for i, name := range nodes {
		k.nodes[name] = fmt.Sprint("11.0.0.", 11+i)
		// One worker fills it.
		require.NoError(c.t, c.call("POST /api/v1/nodes", fmt.Sprintf(`{"metadata":{"name":%[1]q,"labels":{"kubernetes.io/arch":"amd64","kubernetes.io/hostname":%[1]q}},
			"status":{"capacity":{"cpu":"1","memory":"3Gi","pods":"9"},"addresses":[{"type":"InternalIP","address":%[2]q}]}}`, name, k.nodes[name]), nil))
	}
	var loop sync.WaitGroup
	loop.Go(func() {
		for ; c.t.Context().Err() == nil; time.Sleep(time.Second) {
			for _, pod := range c.pods() {
				k.sync(&pod)
			}
		}
	})
	c.t.Cleanup(func() {
		loop.Wait()
		for _, r := range k.pods {
			_ = r.cmd.Process.Kill()
			<-r.ended
		}
	})
	return k
}

func (c *cluster) pods() []core.Pod {
	var list core.PodList
	assert.NoError(c.t, c.call("GET "+inNamespace+"/pods", "", &list))
	return list.Items
}

func isReady(address string) bool {
	response, err := (&http.Client{Timeout: 5 * time.Second}).Get("http://" + address + ":9090/readyz")
	return err == nil && response.Body.Close() == nil && response.StatusCode < http.StatusMultipleChoices
}

func (k *standIn) sync(pod *core.Pod) {
	if pod.Spec.NodeName == "" {
		return
	}
	r := k.pods[pod.Name]
	if r == nil {
		r = k.launch(pod)
	}
	ready := isReady(r.address)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.pods[pod.Name] = r
	select {
	case <-r.ended:
		assert.NoError(k.t, k.call("DELETE "+inNamespace+"/pods/"+pod.Name+"?gracePeriodSeconds=0", "", nil))
		assert.True(k.t, r.cmd.ProcessState.Success() || r.role == "router", "%s: %v", pod.Name, r.cmd.ProcessState)
		delete(k.pods, pod.Name)
		return
	default:
	}
	if pod.DeletionTimestamp != nil && !r.stopping {
		r.stopping = true
		assert.NoError(k.t, r.cmd.Process.Signal(syscall.SIGTERM))
	}
	if !r.told || ready != r.ready {
		r.ready, r.told = ready, true
		assert.NoError(k.t, k.call("PATCH "+inNamespace+"/pods/"+pod.Name+"/status", fmt.Sprintf(
			`{"status":{"phase":"Running","podIP":%[1]q,"podIPs":[{"ip":%[1]q}],"conditions":[{"type":"Ready","status":%[2]q}]}}`,
			r.address, map[bool]string{true: "True", false: "False"}[ready]), nil))
	}
}

func (k *standIn) ready(role string) (found []*running) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, r := range k.pods {
		if r.role == role && r.ready && !r.stopping {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, func(a, b *running) int { return strings.Compare(a.address, b.address) })
	return found
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// mounts returns a script that makes the pod's volumes.
func (k *standIn) mounts(pod *core.Pod) string {
	script := "mount -t tmpfs run /run\n"
	for _, mount := range pod.Spec.Containers[0].VolumeMounts {
		volume := pod.Spec.Volumes[slices.IndexFunc(pod.Spec.Volumes, func(v core.Volume) bool { return v.Name == mount.Name })]
		folder := filepath.Join(pod.Name, volume.Name)
		switch {
		case volume.EmptyDir != nil && volume.EmptyDir.Medium == "":
			script += fmt.Sprintf("mkdir -p /scratch/%[1]s %[2]s; mount --bind /scratch/%[1]s %[2]s\n", volume.Name, mount.MountPath)
			continue
		case volume.Secret != nil:
			k.project(pod, folder, core.VolumeProjection{Secret: &core.SecretProjection{LocalObjectReference: core.LocalObjectReference{Name: volume.Secret.SecretName}}})
		case volume.Projected != nil:
			for _, source := range volume.Projected.Sources {
				k.project(pod, folder, source)
			}
		default:
			script += "mkdir -p " + mount.MountPath + "\n"
			continue
		}
		script += fmt.Sprintf("mkdir -p %[2]s; mount -t tmpfs volume %[2]s; cp %[1]s/* %[2]s; mount -o remount,ro %[2]s\n", quote(filepath.Join(k.dir, folder)), mount.MountPath)
	}
	return script
}

func (k *standIn) project(pod *core.Pod, folder string, source core.VolumeProjection) {
	switch {
	case source.Secret != nil:
		data := k.secret(source.Secret.Name)
		for name, content := range data {
			if source.Secret.Items == nil {
				k.write(folder+"/"+name, string(content))
			}
		}
		for _, item := range source.Secret.Items {
			k.write(folder+"/"+item.Path, string(data[item.Key]))
		}
	case source.ServiceAccountToken != nil:
		var reply struct{ Status struct{ Token string } }
		require.NoError(k.t, k.call("POST "+inNamespace+"/serviceaccounts/"+pod.Spec.ServiceAccountName+"/token", `{"spec":{"expirationSeconds":86400}}`, &reply))
		ca, err := os.ReadFile(k.ca())
		require.NoError(k.t, err)
		for name, content := range map[string]string{"token": reply.Status.Token, "ca.crt": string(ca), "namespace": pod.Namespace} {
			k.write(folder+"/"+name, content)
		}
	}
}

func (k *standIn) commandLine(pod *core.Pod) string {
	container := &pod.Spec.Containers[0]
	words := []string{"env", "-i", "KUBERNETES_SERVICE_HOST=" + apiAddress, "KUBERNETES_SERVICE_PORT=443"}
	for _, variable := range container.Env {
		if variable.ValueFrom != nil {
			variable.Value = map[string]string{"metadata.name": pod.Name, "metadata.uid": string(pod.UID)}[variable.ValueFrom.FieldRef.FieldPath]
		}
		words = append(words, variable.Name+"="+variable.Value)
	}
	for _, from := range container.EnvFrom {
		for name, value := range k.secret(from.SecretRef.Name) {
			words = append(words, name+"="+string(value))
		}
	}
	words = append(append(words, built("bin/bulkhead")), container.Args...)
	for i := range words {
		words[i] = quote(words[i])
	}
	return strings.Join(words, " ")
}

// podGroup is a worker's cgroup, on its host.
const podGroup = "/sys/fs/cgroup/pod"

func (k *standIn) launch(pod *core.Pod) *running {
	container := &pod.Spec.Containers[0]
	r := &running{name: pod.Name, role: container.Name, node: pod.Spec.NodeName, address: k.nodes[pod.Spec.NodeName], ended: make(chan struct{})}
	if r.role == "worker" {
		r.cmd = k.emulate(r.node, r.address, k.mounts(pod)+fmt.Sprintf(`
			echo +cpu +memory +pids +io >/sys/fs/cgroup/cgroup.subtree_control
			mkdir %[1]s; echo %[2]d >%[1]s/memory.max; echo 1 >%[1]s/memory.oom.group; echo $$ >%[1]s/cgroup.procs
			exec %[3]s`, podGroup, container.Resources.Limits.Memory().Value(), k.commandLine(pod)))
	} else {
		k.routers++
		space := fmt.Sprint("router", k.routers)
		r.address = fmt.Sprint("11.0.0.", 20+k.routers)
		k.sh(fmt.Sprintf(`ip netns add %[1]s; ip link add %[1]s type veth peer eth0 netns %[1]s; ip link set %[1]s master lan up
			ip -n %[1]s address add %[2]s/24 dev eth0; ip -n %[1]s link set eth0 up`, space, r.address))
		r.cmd = exec.Command("ip", "netns", "exec", space, "sh", "-ec", k.mounts(pod)+fmt.Sprintf(
			"exec setpriv --reuid %[1]d --regid %[1]d --clear-groups %[2]s", *container.SecurityContext.RunAsUser, k.commandLine(pod)))
	}
	log := k.log(pod.Name)
	r.cmd.Stdout, r.cmd.Stderr = log, log
	var err error
	r.input, err = r.cmd.StdinPipe()
	require.NoError(k.t, err)
	require.NoError(k.t, r.cmd.Start())
	go func() {
		defer close(r.ended)
		_ = r.cmd.Wait() // sync looks at how
	}()
	return r
}

// onHost runs a line on a worker's host, outside its pod, and returns its first line of output.
func (c *cluster) onHost(input io.Writer, logName, line string) (answer string) {
	c.t.Helper()
	mark := fmt.Sprint("answer-", time.Now().UnixNano(), " ")
	_, err := fmt.Fprintf(input, "echo %s$(%s)\n", quote(mark), line)
	require.NoError(c.t, err)
	c.await(fmt.Sprintf("%.60s", line), func() bool {
		log, _ := os.ReadFile(filepath.Join(c.dir, logName+".log"))
		_, rest, _ := strings.Cut(string(log), mark)
		var whole bool
		answer, _, whole = strings.Cut(rest, "\n")
		return whole
	})
	return answer
}
