//go:build emulate

package hosts

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// underSystemd starts the packaged unit under a systemd that has no other service.
const underSystemd = `
	mkdir -p /dev/shm/units/bulkhead.service.d /etc/default
	cp ../../deploy/packaging/bulkhead.service /dev/shm/units
	ln -sf "$BULKHEAD_BUILT/bin/bulkhead" /usr/local/bin/bulkhead
	cd /dev/shm/units
	for target in sysinit basic shutdown network-online; do printf '[Unit]\nDefaultDependencies=no\n' >$target.target; done
	printf '[Unit]\nWants=bulkhead.service\n' >multi-user.target
	printf '[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\nSuccessAction=exit-force\n[Service]\nExecStart=true\n' >down.service
	printf '[Service]\nStandardError=append:/scratch/log\nStandardOutput=null\n' >bulkhead.service.d/log.conf
	echo "OPTIONS=--state $BULKHEAD_STATE --spares 0 --guest-timeout 5m" >/etc/default/bulkhead
	echo +cpu +memory +pids +io >/sys/fs/cgroup/cgroup.subtree_control
	mkdir /sys/fs/cgroup/machine
	unshare --pid --fork --mount-proc --net sh -ec 'echo 0 >/sys/fs/cgroup/machine/cgroup.procs; exec "$@"' sh unshare --cgroup sh -ec '
		umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /run
		exec env -i container=test SYSTEMD_UNIT_PATH=/dev/shm/units SYSTEMD_GENERATOR_PATH=/run/none \
			/lib/systemd/systemd --unit=multi-user.target --log-target=null --show-status=no' &
	machine=$!
	await() { until "$@" >/dev/null 2>&1; do kill -0 $machine; sleep 1; done; }
	systemctl() { nsenter --target $(</proc/$machine/task/$machine/children) --mount --pid systemctl "$@"; }
	await new ls
`

func TestTheServiceDrainsAtAShutdownButNotAtAnUpgrade(t *testing.T) {
	m := newMachine(t)
	assert.Equal(t, []string{"0", "1"}, m.boot("", underSystemd+`
		new volume create data --size 16M >/dev/null
		new create --memory 128M -v data:/data >/scratch/id
		new exec $(</scratch/id) -- sh -c 'echo memory >/dev/shm/mark; echo volume >/data/mark'
		systemctl restart bulkhead
		grep -c suspended /scratch/log || true
		systemctl start --no-block down.service
		wait $machine || true
		grep -c suspended /scratch/log`))
	assert.Equal(t, []string{"memory", "volume"}, m.boot("", underSystemd+`
		running() { new ls | grep running; }
		await running
		new exec $(</scratch/id) -- cat /dev/shm/mark /data/mark`))
}

func TestASandboxsDiskOutlivesAPowerCut(t *testing.T) {
	m := newMachine(t)
	// Nothing on the host syncs before the reset.
	out, err := exec.CommandContext(t.Context(), filepath.Join(os.Getenv("BULKHEAD_BUILT"), "bin/bulkhead-emulate"), "--state-disk", m.disk, "--", "bash", "-euc", prelude+`
		serve "$BULKHEAD_BUILT"
		id=$(new create --memory 128M)
		new exec $id -- sh -c 'echo first >/a'
		new rm $(new fork $id)
		new exec $id -- sh -c 'echo second >/b; sync'
		echo cutting
		sleep 1
		echo b >/proc/sysrq-trigger`).CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(out), "cutting")
	assert.Equal(t, []string{`"the host went down while the sandbox ran"`, "first", "second"}, m.boot("", `
		serve "$BULKHEAD_BUILT"
		new ls --json | grep -o '"the host.*"'
		new restart $(new ls -q)
		new exec $(new ls -q) -- cat /a /b
		stop`))
}
