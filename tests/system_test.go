//go:build host

package tests

import (
	"bufio"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestSystemToolsWork(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), software())
	sh(t, box, `useradd -m user; echo 'user ALL=NOPASSWD: ALL' >/etc/sudoers.d/user`)
	for _, c := range []struct{ name, script, want string }{
		{"strace", `strace -f -e trace=exit_group sh -c 'exit 3' 2>&1`, `exit_group\(3\)`},
		{"gdb", `gdb -nx -batch -ex 'catch syscall write' -ex run -ex 'info registers rdi' -ex kill --args /bin/echo hello`, `rdi +0x1 `},
		{"sudo", `sudo id -u 2>&1`, `^0$`},
		{"bubblewrap", `bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp sh -c 'echo $$; touch ~/file 2>&1; :'`, `^2\n.*Read-only`},
		{"FUSE", `cd; mkdir a b; bindfs --no-allow-other a b; echo through >b/file; stat -fc %T b; fusermount3 -u b; cat a/file`, `^fuse\w*\nthrough$`},
		{"iptables", `for i in nft legacy; do sudo iptables-$i -t nat -A OUTPUT -p tcp --dport 9 -j REDIRECT --to-ports 10; sudo iptables-$i -t nat -S OUTPUT; done`, `(?s)REDIRECT.*REDIRECT`},
	} {
		t.Run(c.name, func(t *testing.T) {
			cmd := box.Command(t.Context(), "sh", "-ec", c.script+" || :")
			cmd.User = "user"
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", out)
			assert.Regexp(t, c.want, strings.TrimSpace(string(out)))
		})
	}
}

func TestSystemdManagesServices(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), software())
	// An emulated host would take long over the container engines.
	sh(t, box, `cd /etc/systemd/system; rm -f *.wants/docker* *.wants/containerd* *.wants/podman* *.wants/netavark*`)
	systemd := box.Command(t.Context(), "/sbin/init")
	require.NoError(t, systemd.Start())
	awaitScript(t, box, "test -S /run/systemd/private")
	require.Equal(t, "running", sh(t, box, "systemctl is-system-running --wait || systemctl --failed --plain"))

	unit := "[Service]\nExecStart=/bin/sh -c 'echo started; exec sleep 1d'\nRestart=always\nMemoryMax=50M\nDynamicUser=yes\nType=exec\n"
	require.NoError(t, box.FS().WriteFile("run/systemd/system/demo.service", strings.NewReader(unit), 0o644))
	require.Equal(t, "52428800", sh(t, box, "systemctl start demo && cat /sys/fs/cgroup/system.slice/demo.service/memory.max"))
	awaitScript(t, box, "journalctl -u demo -o cat | grep -x started")

	fork := snapFork(t, box, 1)[0]
	sh(t, fork, "kill $(systemctl show demo -P MainPID)")
	awaitScript(t, fork, "systemctl show demo -P NRestarts | grep -x 1")
	require.NoError(t, fork.Close())

	_ = box.Command(t.Context(), "systemctl", "poweroff").Run() // it may end with the rest
	require.EqualError(t, systemd.Wait(), "signal: interrupt", "that is how Linux ends a PID namespace that powers off")
	require.Equal(t, "0::/..", sh(t, box, "cat /proc/1/cgroup; ! test -e /run/systemd/system"))
}

// A script stands in for systemd here.
func TestCommandsJoinTheSystemsManagerWhileItRuns(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())
	script := "#!/bin/sh\nmount -t tmpfs tmpfs /run; echo $$ $container $(cat /proc/1/cgroup) | tee /run/state; read line\n"
	require.NoError(t, box.FS().WriteFile("opt/systemd", strings.NewReader(script), 0o755))
	sh(t, box, "ln -s /opt/systemd /sbin/init")
	for range 2 {
		manager := box.Command(t.Context(), "init")
		in, err := manager.StdinPipe()
		require.NoError(t, err)
		out, err := manager.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, manager.Start())
		line, err := bufio.NewReader(out).ReadString('\n')
		require.NoError(t, err)
		require.Equal(t, "1 bulkhead 0::/init.scope\n", line)

		require.Equal(t, line+"0::/init.scope\nown", sh(t, box, "cat /run/state /proc/1/cgroup; test -d /proc/$$/fd && echo own"))
		state, err := box.FS().ReadFile("run/state")
		require.NoError(t, err)
		require.Equal(t, line, string(state))

		_, err = io.WriteString(in, "\n")
		require.NoError(t, err)
		require.NoError(t, manager.Wait())
		require.Equal(t, "0::/..", sh(t, box, "cat /proc/1/cgroup; ! test -e /run/state"))
	}
}
