//go:build host

package trust

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// withOwnMounts runs the test again in a mount namespace of its own, and reports whether this is that run.
func withOwnMounts(t *testing.T) bool {
	const inside = "BULKHEAD_TEST_OWN_MOUNTS"
	if os.Getenv(inside) != "" {
		return true
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run", "^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), inside+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return false
}

func mount(t *testing.T, source, target, kind string, flags uintptr, options string) {
	require.NoError(t, unix.Mount(source, target, kind, flags, options))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(target, unix.MNT_DETACH)) })
}

// watchedRoot is an overlay on image, as a guest's root is.
func watchedRoot(t *testing.T, image *testRoot) (r *testRoot, disk string) {
	r, disk = newRoot(t, nil), t.TempDir()
	mount(t, "tmpfs", disk, "tmpfs", 0, "")
	require.NoError(t, os.Mkdir(disk+"/upper", 0o755))
	require.NoError(t, os.Mkdir(disk+"/work", 0o755))
	mount(t, "overlay", r.top, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%[2]s/upper,workdir=%[2]s/work,redirect_dir=on", image.top, disk))
	r.install()

	folder, err := os.Open(disk)
	require.NoError(t, err)
	defer folder.Close()
	w, err := watch(r.top, int(folder.Fd()), "upper")
	require.NoError(t, err)
	t.Cleanup(func() {
		changing.Lock()
		defer changing.Unlock()
		w.closeLocked()
	})
	return r, disk
}

func (r *testRoot) awaitCA(store string) {
	r.t.Helper()
	require.Eventually(r.t, func() bool {
		data, _ := os.ReadFile(r.top + store)
		return strings.Contains(string(data), r.ca) || strings.Contains(string(data), derOf(r.ca))
	}, time.Minute, 5*time.Millisecond, store)
}

// settle returns once the watcher has seen all the folders that were made before it.
func (r *testRoot) settle() {
	folder, err := os.MkdirTemp(r.top+"/opt", "")
	require.NoError(r.t, err)
	store := strings.TrimPrefix(folder, r.top) + cacertsIn
	r.addStore(store)
	r.awaitCA(store)
}

func TestHostWatcherKeepsUpWithInstallers(t *testing.T) {
	if !withOwnMounts(t) {
		return
	}
	image := fullRoot(t)
	image.addStore("/usr/local/lib/python3.9/site-packages/certifi/cacert.pem")
	r, disk := watchedRoot(t, image)
	rename := func(from, to string) { require.NoError(t, os.Rename(r.top+from, r.top+to)) }
	step := func(name string, test func(*testing.T)) {
		t.Run(name, func(t *testing.T) {
			r.t = t
			test(t)
		})
	}
	venv := func(name string) string {
		r.write(files{name + "/pyvenv.cfg": "", path.Dir(name+certifiIn) + "/": ""})
		return name + certifiIn
	}

	step("a file that is written slowly is amended once it is whole", func(t *testing.T) {
		store := venv("/slow")
		f, err := os.Create(r.top + store)
		require.NoError(t, err)
		_, _ = f.WriteString(r.public)
		r.write(files{path.Dir(store) + "/" + javaFile: "an event for this folder"})
		r.settle()
		_, _ = f.WriteString(r.public)
		require.NoError(t, f.Close())
		r.awaitCA(store)
		assert.Equal(t, r.public+r.public+r.ca, r.read(store))
	})
	step("a hard link", func(t *testing.T) {
		store := venv("/linked")
		r.write(files{"/cached": r.public})
		r.settle()
		require.NoError(t, os.Link(r.top+"/cached", r.top+store))
		r.awaitCA(store)
		assert.Equal(t, r.public, r.read("/cached"))
	})
	step("an upgrade that replaces the image's folder", func(t *testing.T) {
		const folder = "/usr/local/lib/python3.9/site-packages/certifi"
		rename(folder, path.Dir(folder)+"/~ertifi")
		r.addStore(folder + "/cacert.pem")
		r.awaitCA(folder + "/cacert.pem")
		require.NoError(t, os.RemoveAll(r.top+path.Dir(folder)+"/~ertifi"))
	})
	step("an upgrade that replaces the image's file", func(t *testing.T) {
		r.write(files{"/opt/jdk" + cacertsIn + ".new": testdata(t, "cacerts.jks")})
		rename("/opt/jdk"+cacertsIn+".new", "/opt/jdk"+cacertsIn)
		r.awaitCA("/opt/jdk" + cacertsIn)
	})
	step("a tree that has moved before the watcher looks", func(t *testing.T) {
		changing.Lock()
		r.addStore("/tmp/unpacked" + cacertsIn)
		rename("/tmp/unpacked", "/opt/moved")
		changing.Unlock()
		r.awaitCA("/opt/moved" + cacertsIn)
	})
	step("storage outside the upper layer is left alone", func(t *testing.T) {
		outside := &testRoot{t: t, top: disk}
		outside.addStore("/engine/opt/jdk" + cacertsIn)
		r.settle()
		assert.Equal(t, testdata(t, "cacerts.jks"), outside.read("/engine/opt/jdk"+cacertsIn))
	})
	step("a later CA takes over", func(t *testing.T) {
		old := r.ca
		r.ca = newCA(t, "Bulkhead gateway NEW")
		r.install()
		r.settle()
		assert.Empty(t, r.holders(old))
	})
}

func TestHostWatcherMakesUpForLostEvents(t *testing.T) {
	if !withOwnMounts(t) {
		return
	}
	r, _ := watchedRoot(t, newRoot(t, files{"/a/": ""}))
	limit, err := os.ReadFile("/proc/sys/fs/fanotify/max_queued_events")
	require.NoError(t, err)
	var events int
	_, err = fmt.Sscan(string(limit), &events)
	require.NoError(t, err)

	changing.Lock()
	// Some may be read before the watcher waits for the lock.
	for i := range events + 200 {
		require.NoError(t, unix.Mkdir(fmt.Sprint(r.top, "/a/", i), 0o755))
		require.NoError(t, unix.Rmdir(fmt.Sprint(r.top, "/a/", i)))
	}
	r.addStore("/opt/jdk" + cacertsIn)
	changing.Unlock()
	r.awaitCA("/opt/jdk" + cacertsIn)
}

func TestHostOtherMountsAreLeftAlone(t *testing.T) {
	if !withOwnMounts(t) {
		return
	}
	volume := newRoot(t, files{"/certs/ca-certificates.crt": newCA(t, "the volume's"), "/jdk" + cacertsIn: testdata(t, "cacerts.jks")})
	before := volume.state()
	r := newRoot(t, files{"/etc/ssl/": "", "/opt/": "", "/root/": ""})
	for _, target := range []string{"/etc/ssl", "/opt", "/root"} {
		mount(t, volume.top, r.top+target, "", unix.MS_BIND, "")
	}
	r.install()
	assert.Equal(t, before, volume.state())
	assert.Equal(t, r.public+r.ca, r.read(protocol.TrustBundle))
	r.remove()
	assert.Equal(t, before, volume.state())
}

func TestHostHomesKeepTheirOwners(t *testing.T) {
	r := fullRoot(t)
	r.write(files{"/etc/passwd": "app:x:1001:1002::/srv/app:/bin/sh\nnobody:x:65534:65534::/opt:/bin/false\n"})
	require.NoError(t, os.Chown(r.top+"/srv/app", 1001, 1002))
	require.NoError(t, os.Chown(r.top+venvStore, 1001, 1002))
	r.install()
	for _, name := range []string{"/srv/app/.pki", "/srv/app/.pki/nssdb", "/srv/app" + oldModules, venvStore} {
		var info unix.Stat_t
		require.NoError(t, unix.Stat(r.top+name, &info))
		assert.Equal(t, [2]uint32{1001, 1002}, [2]uint32{info.Uid, info.Gid}, name)
	}
	assert.NoDirExists(t, r.top+"/opt/.pki")
}
