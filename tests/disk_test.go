//go:build host

package tests

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// rootWith makes a root of BusyBox and whatever script adds, in the format of the tests' Debian root.
func rootWith(t *testing.T, disk, script string) {
	cmd := exec.Command("sh", "-ec", `mkdir bin; cp "$0" bin; ln -s busybox bin/sh; `+script+`
		mkfs.erofs --quiet "$1.new" .; mv "$1.new" "$1"`, fixture("debian/bin/busybox"), disk)
	cmd.Dir = t.TempDir()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestImagesFilesBehaveAsOnOneDisk(t *testing.T) {
	tree := t.TempDir()
	out, err := exec.Command("sh", "-ec", `cd "$1"; mkdir -p bin data/folder etc var/lib/docker/layer; cp "$0" bin; ln -s busybox bin/sh
		echo old >data/a; ln data/a data/b; echo kept >data/folder/file; echo still >data/still; head -c 20M /dev/zero | tr '\0' x >data/large
		echo '192.0.2.1 builder' >etc/hosts; ln -s /run/missing etc/resolv.conf
		cd var/lib/docker/layer; echo pulled >file; chown 12:34 file; chmod 4750 file; touch -d @1234567890 file; ln file link; ln -s file symlink; mkfifo fifo`,
		fixture("debian/bin/busybox"), tree).CombinedOutput()
	require.NoError(t, err, "%s", out)
	state := t.TempDir()
	imported := finish(t, command(t, "--state", state, "image", "import", tree, "files"))
	require.Zero(t, imported.status, imported.stderr)
	box := create(t, open(t, bulkhead.Config{StateDir: state}), bulkhead.Spec{Image: "files", Disk: 16 * mib})

	for _, c := range []struct{ name, script, want string }{
		{"hard links", `echo new >>/data/a; cat /data/b; rm /data/a; stat -c %h /data/b`, "old\nnew\n1"},
		{"one device", `touch /new; stat -c %d / /data /data/still /new | uniq | wc -l; find /data/folder -xdev -type f`, "1\n/data/folder/file"},
		{"inode numbers", `before=$(stat -c %i /data/still); echo >>/data/still; test $before = $(stat -c %i /data/still) && echo $((before >> 32))`, "0"},
		{"open files", `exec 3</data/folder/file; echo later >>/data/folder/file; cat <&3`, "kept\nlater"},
		{"renamed folders", `before=$(stat -c %i /data/folder); mv /data/folder /moved; test $before = $(stat -c %i /moved) && ls /moved`, "file"},
		{"a file larger than the disk takes a new owner and name", `chown 7 /data/large; mv /data/large /large; stat -c '%u %s' /large; tail -c 1 /large`, "7 20971520\nx"},
		{"names", `grep -c builder /etc/hosts; sed -i s/ip6-loopback/edited/ /etc/hosts; grep -c edited /etc/hosts
			mv /etc/resolv.conf /etc/saved; cat /etc/saved; rm /etc/hostname`, "0\n1\nnameserver 127.0.0.1"},
		{"a container engine's files", `cd /var/lib/docker/layer; stat -c '%u:%g %a %h %Y' file; cat symlink; stat -c %F fifo`, "12:34 4750 2 1234567890\npulled\nfifo"},
		{"overlays", `for d in docker containerd containers buildkit; do cd /var/lib/$d; mkdir up work view
			mount -t overlay -o lowerdir=/moved,upperdir=up,workdir=work overlay view; echo $d >>view/file; tail -n 1 up/file; done`, "docker\ncontainerd\ncontainers\nbuildkit"},
	} {
		t.Run(c.name, func(t *testing.T) { assert.Equal(t, c.want, sh(t, box, c.script)) })
	}

	t.Run("a copy renames the host in the file that replaced the first", func(t *testing.T) {
		fork := snapFork(t, box, 1)[0]
		assert.Equal(t, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost edited\n127.0.1.1\t"+fork.ID(), sh(t, fork, "cat /etc/hosts; ! test -e /etc/hostname"))
	})
	t.Run("a restart keeps it all, on a full disk too", func(t *testing.T) {
		require.Contains(t, sh(t, box, "! cat /dev/zero 2>&1 >/filler"), "No space left")
		require.NoError(t, box.Suspend(t.Context()))
		require.NoError(t, box.Restart(t.Context()))
		assert.Equal(t, "old\nnew\nx1\ndocker", sh(t, box, "rm /filler && cat /data/b; tail -c 1 /large; grep -c edited /etc/hosts; tail -n 1 /var/lib/docker/up/file"))
	})
}

// The state folder is its own, since a restart in a daemon's opens the root as the daemon's user.
func TestRestartOnAReplacedRootKeepsWhatWasWritten(t *testing.T) {
	root, h := filepath.Join(t.TempDir(), "root"), newDurableHost(t, bulkhead.Config{StateDir: t.TempDir()})
	rootWith(t, root, "echo first >a; ln a b; echo first >mode")
	box := create(t, h.engine, bulkhead.Spec{RootFS: root, Cold: true, Memory: 64 * mib, Labels: h.labels()})
	defer box.Remove() //nolint:errcheck // it is only tidying
	sh(t, box, "echo written >>/a; chmod 600 /mode")

	// The new files get the old ones' inode numbers.
	rootWith(t, root, "echo other >c; ln c d; echo other >more")
	require.NoError(t, box.Restart(t.Context()))
	require.Equal(t, "first\nwritten\nother\nfirst\n4", sh(t, box, "cat /a /c /mode; stat -c %i /a /c /mode /more | sort -u | wc -l"))
}
