//go:build host

package jailer_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

func TestHostEachLayerDeniesWhatItShould(t *testing.T) {
	const otherUser = 4243
	dir := publicDir(t)
	for name, mode := range map[string]os.FileMode{"public": 0o444, "owner": 0o400, "group": 0o040} {
		require.NoError(t, errors.Join(os.WriteFile(dir+"/"+name, nil, mode), os.Chown(dir+"/"+name, 0, extraGroup)))
	}
	setuid := dir + "/setuid"
	require.NoError(t, errors.Join(os.WriteFile(setuid, []byte(read(t, "%s", self)), 0o755),
		os.Chown(setuid, otherUser, otherUser), os.Chmod(setuid, os.ModeSetuid|0o755)))
	large := must(os.Create(dir + "/large"))
	defer large.Close()
	listener := must(net.Listen("tcp4", "127.0.0.1:0"))
	defer listener.Close()
	segment := must(unix.SysvShmGet(unix.IPC_PRIVATE, 4096, 0o666))
	defer func() { must(unix.SysvShmCtl(segment, unix.IPC_RMID, nil)) }()
	cgroup := newCgroup(t)
	// Neither is close-on-exec. One lies among the runtime's own descriptors, and one far off.
	near := must(unix.FcntlInt(large.Fd(), unix.F_DUPFD, 6))
	defer unix.Close(near)
	far := must(unix.FcntlInt(large.Fd(), unix.F_DUPFD, 300))
	defer unix.Close(far)

	for _, c := range []struct {
		name   string
		layer  jailer.Layers
		action []string
		denial string
		file   *os.File
		also   jailer.Layers // other layers that deny it first
	}{
		{name: "read a host file", layer: jailer.MountNS, action: words("open", dir+"/public"), denial: "no such file"},
		{name: "see a root with files", layer: jailer.MountNS, action: words("list", "/"), denial: "it is empty"},
		{name: "climb out of the root", layer: jailer.MountNS, action: words("list", "/../.."), denial: "it is empty"},
		{name: "use the working directory", layer: jailer.MountNS, action: words("list", "."), denial: "it is empty"},
		{name: "write in the root", layer: jailer.MountNS, action: words("mkdir", "/jailer-test"), denial: "read-only", also: jailer.IDs},
		{name: "find a host process", layer: jailer.PIDNS, action: words("find-process", os.Getpid()), denial: "no such process"},
		{name: "reach a host port", layer: jailer.NetNS, action: words("connect", listener.Addr().(*net.TCPAddr).Port), denial: "unreachable"},
		{name: "attach shared memory", layer: jailer.IPCNS, action: words("attach", segment), denial: "invalid argument"},
		{name: "learn the host's name", layer: jailer.UTSNS, action: words("hostname", must(os.Hostname())), denial: "the name is jail"},
		{name: "learn its cgroup", layer: jailer.CgroupNS, action: words("cgroup", filepath.Base(cgroup.Name())), denial: "0::/\n", file: open(t, "/proc")},
		{name: "read as root", layer: jailer.IDs, action: words("openat", "owner"), denial: "permission denied", file: open(t, dir)},
		{name: "read as a group", layer: jailer.Groups, action: words("openat", "group"), denial: "permission denied", file: open(t, dir)},
		{name: "use a capability", layer: jailer.Capabilities, action: words("rename-host"), denial: "not permitted"},
		{name: "keep a bounding set", layer: jailer.Capabilities, action: words("bounding"), denial: "not in the set"},
		{name: "gain a user by exec", layer: jailer.NoNewPrivs, action: words("execute", setuid, "plain", "is-user", otherUser), denial: "the same user", also: jailer.MountNS},
		{name: "read the environment", layer: jailer.Environment, action: words("variable"), denial: "no environment"},
		{name: "share the session", layer: jailer.Session, action: words("session"), denial: "of its own"},
		{name: "find a key", layer: jailer.Keyring, action: words("find-key", keyName), denial: "key not available"},
		{name: "use a near stray descriptor", layer: jailer.Descriptors, action: words("descriptor", near), denial: "bad file"},
		{name: "use a far stray descriptor", layer: jailer.Descriptors, action: words("descriptor", far), denial: "bad file"},
		{name: "hoard descriptors", layer: jailer.Rlimits, action: words("descriptors", 600), denial: "too many open files"},
		{name: "hoard threads", layer: jailer.Rlimits, action: words("threads", 40), denial: "failed to create new OS thread"},
		{name: "grow a file", layer: jailer.Rlimits, action: words("write-at", 1<<20), denial: "file too large", file: large},
		{name: "lock memory", layer: jailer.Rlimits, action: words("lock-memory"), denial: "not permitted"},
		{name: "raise a limit", layer: jailer.Rlimits, action: words("raise-limit"), denial: "not permitted"},
	} {
		t.Run(c.name, func(t *testing.T) {
			config := probe(t, c.action...)
			config.Cgroup, config.Limits = cgroup, jailer.Limits{Threads: 32, FileSize: 1 << 20}
			if c.file != nil {
				config.Files = []*os.File{c.file}
			}
			if exit, out := start(t, config).finish(); !exit.FilterKill() {
				assert.NotZero(t, exit, "in the whole jail")
				assert.Contains(t, out, c.denial, "in the whole jail")
			}
			exit, out := start(t, config.Without(jailer.Filter|c.also)).finish()
			assert.NotZero(t, exit, "with no filter")
			assert.Contains(t, out, c.denial, "with no filter")

			start(t, config.Without(jailer.Filter|c.also|c.layer)).succeeds()
			if c.action[0] == "mkdir" {
				require.NoError(t, os.Remove(c.action[1]))
			}
		})
	}
}

func TestHostItsOwnUserCannotReadAJailsMemory(t *testing.T) {
	// A program that cannot read its own file is not dumpable in any case.
	readable := publicDir(t) + "/probe"
	require.NoError(t, os.WriteFile(readable, []byte(read(t, "%s", self)), 0o755))
	peek := func(off jailer.Layers) error {
		c := probe(t, "echo").Without(off)
		c.Program = readable
		j := start(t, c)
		j.answers()
		cmd, _ := startPlain(t, &syscall.Credential{Uid: c.UID, Gid: c.GID}, "open", fmt.Sprintf("/proc/%d/mem", j.Pid()))
		return cmd.Wait()
	}
	assert.EqualError(t, peek(0), "exit status 1")
	assert.NoError(t, peek(jailer.Dumpable))
}

func TestHostJailsShareNoKeyring(t *testing.T) {
	unmodified := func(action ...string) jail {
		c := probe(t, action...)
		c.Args[0] = "plain"
		return startWith(t, c, startUnmodified(mostCalls()))
	}
	unmodified("add-key", "left-behind").succeeds()
	_, out := unmodified("find-key", "left-behind").finish()
	assert.Contains(t, out, "key not available")
}

// checkFromOutside compares what the kernel reports of a jail with what was promised.
func checkFromOutside(t *testing.T, pid int, c jailer.Config) {
	proc := fmt.Sprintf("/proc/%d", pid)
	threads := must(os.ReadDir(proc + "/task"))
	require.Greater(t, len(threads), 1)
	const none = "0000000000000000"
	for _, thread := range threads {
		task := proc + "/task/" + thread.Name()
		status := map[string]string{}
		for line := range strings.Lines(read(t, "%s/status", task)) {
			key, value, _ := strings.Cut(line, ":")
			status[key] = strings.Join(strings.Fields(value), " ")
		}
		assert.Subset(t, status, map[string]string{
			"Uid": fmt.Sprint(c.UID, c.UID, c.UID, c.UID), "Gid": fmt.Sprint(c.GID, c.GID, c.GID, c.GID), "Groups": "",
			"CapInh": none, "CapPrm": none, "CapEff": none, "CapBnd": none, "CapAmb": none,
			"NoNewPrivs": "1", "Seccomp": "2", "NStgid": fmt.Sprint(pid, 1),
		})
		for _, ns := range []string{"mnt", "pid", "net", "ipc", "uts", "cgroup"} {
			assert.NotEqual(t, must(os.Readlink("/proc/self/ns/"+ns)), must(os.Readlink(task+"/ns/"+ns)))
		}
	}
	assert.Regexp(t, `^\d+ \d+ \S+ / / ro,nosuid,nodev,noexec\S* - tmpfs .*\n$`, read(t, "%s/mountinfo", proc))
	assert.Empty(t, must(os.ReadDir(proc+"/cwd")))
	assert.Empty(t, read(t, "%s/environ", proc))
	assert.Regexp(t, `Max open files +512 +512 `, read(t, "%s/limits", proc))
	assert.Regexp(t, `Max processes +1024 +1024 `, read(t, "%s/limits", proc))
	var st unix.Stat_t
	require.NoError(t, unix.Stat(proc+"/mem", &st))
	assert.Zero(t, st.Uid, "root owns the files of a process that is not dumpable")
	for _, fd := range must(os.ReadDir(proc + "/fd")) {
		if number(fd.Name()) >= passed+len(c.Files) {
			assert.Regexp(t, `^anon_inode:\[event(poll|fd)\]$`, must(os.Readlink(proc+"/fd/"+fd.Name())), "only the runtime's poller")
		}
	}
}

func TestHostEveryThreadIsJailed(t *testing.T) {
	c := probe(t, "echo")
	c.Cgroup, c.Files = newCgroup(t), []*os.File{open(t, os.DevNull), open(t, "/dev/zero")}
	j := start(t, c)
	assert.Equal(t, fmt.Sprintln(j.Pid()), read(t, "%s/cgroup.procs", c.Cgroup.Name()))
	j.answers()
	checkFromOutside(t, j.Pid(), c)
	assert.Equal(t, "/dev/zero", must(os.Readlink(fmt.Sprintf("/proc/%d/fd/4", j.Pid()))))
}

func TestHostJailsShareNoNamespace(t *testing.T) {
	a, b := start(t, probe(t, "echo")), start(t, probe(t, "echo"))
	for _, ns := range []string{"mnt", "pid", "net", "ipc", "uts", "cgroup"} {
		link := func(j jail) string { return must(os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", j.Pid(), ns))) }
		assert.NotEqual(t, link(a), link(b))
	}
}

func TestHostJailJoinsTheNetworkNamespaceItIsGiven(t *testing.T) {
	made := make(chan *os.File)
	go func() {
		runtime.LockOSThread()
		home := open(t, "/proc/thread-self/ns/net")
		must(0, unix.Unshare(unix.CLONE_NEWNET))
		ns := open(t, "/proc/thread-self/ns/net")
		must(0, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
		runtime.UnlockOSThread()
		made <- ns
	}()
	c := probe(t, "echo")
	c.NetNS = <-made
	want := must(os.Readlink(fmt.Sprintf("/proc/self/fd/%d", c.NetNS.Fd())))
	assert.Equal(t, want, must(os.Readlink(fmt.Sprintf("/proc/%d/ns/net", start(t, c).Pid()))))
	for _, link := range must(filepath.Glob("/proc/self/task/*/ns/net")) {
		got, _ := os.Readlink(link) // the thread may have ended
		assert.NotEqual(t, want, got, "a thread of the caller stayed in it")
	}

	c.NetNS = open(t, "/proc/self/ns/net")
	_, err := jailer.Start(c)
	assert.ErrorContains(t, err, "the caller's own")
	c.NetNS = open(t, os.DevNull)
	_, err = jailer.Start(c)
	assert.ErrorContains(t, err, "join the network namespace")
}
