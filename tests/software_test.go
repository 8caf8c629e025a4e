//go:build host

package tests

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestPythonJobRunsFromStandardInput(t *testing.T) {
	cmd := command(t, "run", "--memory=256M", "--rootfs", fixture("debian.img"), "--", "python3", "-")
	cmd.Stdin = strings.NewReader(`
import _socket, _thread, os, sys
server = _socket.socket()
server.bind(("localhost", 0))
server.listen()
if os.fork() == 0:
    client = _socket.socket()
    client.connect(server.getsockname())
    client.send(b"%d" % sum(range(1000)))
    os._exit(0)
done = _thread.allocate_lock()
done.acquire()
_thread.start_new_thread(lambda: (print(os.read(server._accept()[0], 99).decode()), done.release()), ())
done.acquire()
print("warning", file=sys.stderr)
sys.exit(3)
`)
	require.Equal(t, result{"499500\n", "warning\n", 3}, finish(t, cmd))
}

func TestOrdinarySoftwareWorks(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())

	t.Run("node", func(t *testing.T) {
		require.Equal(t, "from disk", output(t, box, "node", "-e", `
			fs.promises.writeFile("/tmp/n", "from disk").then(() => {
				const server = net.createServer(c => c.end(fs.readFileSync("/tmp/n"))).listen(0, "127.0.0.1", () =>
					net.connect(server.address().port, "127.0.0.1").on("data", d => { fs.writeSync(1, d); process.exit() }))
			})`))
	})

	t.Run("git", func(t *testing.T) {
		require.Equal(t, "first\ntext", sh(t, box, `set -e; cd /tmp; git init -q a; cd a; echo text >f; git add f
			git -c user.name=test -c user.email=test@example.com -c maintenance.auto=false commit -qm first
			git clone -q . ../b; cd ../b; git log --format=%s; cat f`))
	})

	t.Run("apt", func(t *testing.T) {
		require.Equal(t, "configured\nhello", sh(t, box, `set -e; mkdir -p /repo /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
			printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: test@example.com\nDescription: greets\n' >DEBIAN/control
			printf '#!/bin/sh\necho configured >/etc/greet\n' >DEBIAN/postinst
			printf '#!/bin/sh\necho hello\n' >usr/bin/greet
			chmod +x DEBIAN/postinst usr/bin/greet
			dpkg-deb -Znone -b . /repo/greet.deb >&2
			cd /repo
			{ cat /tmp/p/DEBIAN/control; echo Filename: ./greet.deb; echo Size: $(wc -c <greet.deb); echo SHA256: $(sha256sum <greet.deb | cut -c-64); } >Packages
			echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list
			apt-get -q update >&2
			apt-get -qy install greet >&2
			cat /etc/greet; greet`))
	})

	t.Run("runc", func(t *testing.T) {
		cmd := box.Command(t.Context(), "sh", "-ec", `mkdir -p /bundle/rootfs; cd /bundle; cp /bin/busybox rootfs; cat >config.json; runc run inner`)
		cmd.Stdin = strings.NewReader(`{
			"ociVersion": "1.0.2", "hostname": "inner", "root": {"path": "rootfs", "readonly": true},
			"process": {"cwd": "/", "args": ["/busybox", "sh", "-c",
				"echo $$; hostname; cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/memory.max; grep Seccomp: /proc/1/status"]},
			"mounts": [
				{"destination": "/proc", "type": "proc", "source": "proc"},
				{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
				{"destination": "/sys", "type": "sysfs", "source": "sysfs"},
				{"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup"}],
			"linux": {
				"namespaces": [{"type": "pid"}, {"type": "network"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}, {"type": "cgroup"}],
				"resources": {"devices": [{"allow": false, "access": "rwm"}], "pids": {"limit": 50}, "memory": {"limit": 67108864}},
				"seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["reboot"], "action": "SCMP_ACT_ERRNO"}]}}}`)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Equal(t, "1\ninner\n50\n67108864\nSeccomp:\t2\n", string(out))
	})
}
