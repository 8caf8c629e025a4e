//go:build emulate

package fleet

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

// pauseImage returns an archive of the image that holds a pod's namespaces.
func (c *cluster) pauseImage() string {
	c.write("pause.c", "#include <unistd.h>\nint main(void) { for (;;) pause(); }\n")
	c.sh("cd " + quote(c.dir) + "; gcc -static -o pause pause.c; tar -cf layer.tar pause")
	layer, err := tarball.LayerFromFile(c.dir + "/layer.tar")
	require.NoError(c.t, err)
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{Architecture: "amd64", OS: "linux", RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Entrypoint: []string{"/pause"}}})
	require.NoError(c.t, err)
	image, err = mutate.AppendLayers(image, layer)
	require.NoError(c.t, err)
	require.NoError(c.t, tarball.WriteToFile(c.dir+"/pause.tar", name.MustParseReference("localhost/pause:latest"), image))
	return c.dir + "/pause.tar"
}

// startNode runs containerd and a kubelet on an emulated host, and returns a way to run a line there.
func (c *cluster) startNode() func(line string) string {
	images, err := filepath.Glob(built("dist/bulkhead-*-oci.tar"))
	require.NoError(c.t, err)
	require.Len(c.t, images, 1, `"make dist" builds it`)
	runtime := built("tools/runtime")
	c.write("cni/pods.conflist", `{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"ptp","ipam":{"type":"host-local","subnet":"10.244.0.0/24","routes":[{"dst":"0.0.0.0/0"}]}}]}`)
	c.write("containerd.toml", fmt.Sprintf(`version = 2
root = "/scratch/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
disable_apparmor = true
cni = {bin_dir = %q, conf_dir = %q}`, runtime+"/usr/lib/cni", c.dir+"/cni"))
	c.write("kubelet.json", `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs", "failSwapOn": false,
		"resolvConf": "", "makeIPTablesUtilChains": false, "runtimeRequestTimeout": "10m", "podLogsDir": "/scratch/logs",
		"evictionHard": {"memory.available": "50Mi"}, "localStorageCapacityIsolation": false}`)
	const node, address = "node1", "11.0.0.11"
	host := c.emulate(node, address, fmt.Sprintf(`
		export PATH=%[1]s/usr/bin:%[1]s/usr/sbin:$PATH
		cd %[2]s; mount --make-rshared /; mkdir /scratch/logs; modprobe -a overlay veth
		containerd --config containerd.toml --log-level warn &
		until ctr version; do sleep 2; done
		for image in %[3]s %[4]s; do ctr -n k8s.io images import $image; done
		(until ls /scratch/logs/*worker*/*/*.log 2>/dev/null; do sleep 5; done; tail -qF /scratch/logs/*worker*/*/*.log) &
		exec %[5]s --config kubelet.json --kubeconfig kubeconfig --root-dir /scratch/kubelet --cert-dir /scratch/pki \
			--hostname-override %[6]s --node-ip %[7]s --housekeeping-interval 1m`,
		quote(runtime), quote(c.dir), quote(images[0]), quote(c.pauseImage()), quote(built("tools/kubernetes/bin/kubelet")), node, address))
	log := c.log(node)
	host.Stdout, host.Stderr = log, log
	input, err := host.StdinPipe()
	require.NoError(c.t, err)
	require.NoError(c.t, host.Start())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		err := host.Wait()
		assert.Error(c.t, c.t.Context().Err(), "the node has ended: %v", err)
	}()
	c.t.Cleanup(func() {
		_ = host.Process.Kill()
		<-ended
	})
	c.sh("ip route add 10.244.0.0/24 via " + address)
	return func(line string) string { return c.onHost(input, node, line) }
}

// awaitPod returns a pod of the chart's that is ready, and is not that one.
func (c *cluster) awaitPod(role, not string) (found core.Pod) {
	c.await("a "+role+" is ready", func() bool {
		for _, found = range c.pods() {
			if found.Spec.Containers[0].Name == role && found.Name != not && found.DeletionTimestamp == nil &&
				slices.ContainsFunc(found.Status.Conditions, func(c core.PodCondition) bool { return c.Type == core.PodReady && c.Status == core.ConditionTrue }) {
				return true
			}
			for _, status := range found.Status.ContainerStatuses {
				require.Zero(c.t, status.RestartCount, found.Name)
			}
		}
		return false
	})
	return found
}

func TestAKubeletRunsTheWorkersPodWithinItsLimits(t *testing.T) {
	inCluster(t, func(c *cluster) {
		onNode, ctx := c.startNode(), t.Context()
		c.helm(`
templates: ["base=,memory=128M"]
lease: 60s
router: {replicas: 1}
worker: {minReplicas: 1, maxReplicas: 1, resources: {requests: {cpu: 100m, memory: 1Gi}, limits: {memory: 1Gi}}}`)
		worker := c.awaitPod("worker", "")
		fleet := c.dial(c.awaitPod("router", "").Status.PodIP, string(c.secret(release + "-default-key")["key"]))
		box, err := fleet.Create(ctx, client.Spec{Policy: &api.Policy{}})
		require.NoError(t, err)
		output(t, fleet, box.ID, "echo kept >/dev/shm/mark")
		forks, err := fleet.Fork(ctx, box.ID, 1)
		require.NoError(t, err)

		const jails = "/sys/fs/cgroup/kubepods/*/pod%s/*/bulkhead-jails"
		own := fmt.Sprintf(jails, worker.UID)
		vmms := func(group, action string) string {
			return onNode(fmt.Sprintf(`for p in $(cat %s/*/cgroup.procs); do if [[ $(readlink /proc/$p/exe) == *vmm* ]]; then %s; fi; done | sort -u`, group, action))
		}
		const block = `echo $((($(stat -c %u /proc/$p) - 1900000000) >> 16))`
		assert.Len(t, strings.Fields(vmms(own, "echo $p")), 2)
		assert.Equal(t, "1", vmms(own, block))
		assert.Equal(t, fmt.Sprint(0, 1<<30, 768<<20), onNode(fmt.Sprintf("cat %[1]s/../memory.oom.group %[1]s/../memory.max %[1]s/memory.max", own)))
		_, err = fleet.Create(ctx, client.Spec{Memory: 2 << 30})
		require.ErrorIs(t, err, api.ErrFull)

		before := strings.Fields(vmms(own, "echo $p"))
		doomed, err := fleet.Fork(ctx, box.ID, 1)
		require.NoError(t, err)
		vmms(own, fmt.Sprintf("[ $p = %s ] || [ $p = %s ] || kill -9 $p", before[0], before[1]))
		c.await("one has ended alone", func() bool {
			ended, err := fleet.Sandbox(ctx, doomed[0].ID)
			return err == nil && ended.State == api.Ended
		})
		assert.Equal(t, worker.Status.ContainerStatuses[0].ContainerID, c.awaitPod("worker", "").Status.ContainerStatuses[0].ContainerID)

		// The next starts beside it, on the same node.
		c.kubectl("rollout", "restart", "deployment/"+release+"-worker")
		c.awaitPod("worker", worker.Name)
		c.await("the first has drained", func() bool { return len(c.pods()) == 2 })
		for _, id := range []string{box.ID, forks[0].ID} {
			assert.Equal(t, "kept", output(t, fleet, id, "cat /dev/shm/mark"))
		}
		assert.Equal(t, "2", vmms(fmt.Sprintf(jails, "*"), block), "it has jail IDs of its own")
	})
}
