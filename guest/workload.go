package guest

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupMount = "/sys/fs/cgroup"
	// reserve is the memory that the workload must leave to the kernel and the agent.
	reserve = 10 << 20
	// maxTasks leaves the agent some of the kernel's 32,768 process ids.
	maxTasks = 30000
)

// workload is the cgroup of all that the agent starts. Commands see it as the top
// of the hierarchy, so the cgroups of a container engine or of systemd fall inside it too.
type workload struct {
	dir, freezer, events, memoryEvents int
	namespace                          int // the cgroup namespace whose top it is

	mu        sync.Mutex
	thawed    sync.Cond
	frozen    bool
	groups    int
	idle      []*group
	lingering []*group // with processes that outlived their command
}

// group is the cgroup of one command.
type group struct {
	name        string
	dir, events int
	spent       bool // it is not to be used again
}

func newWorkload() (*workload, error) {
	if err := mount("cgroup2", cgroupMount, "cgroup2", hardened, ""); err != nil {
		return nil, err
	}
	_, available, err := memoryInfo()
	if err != nil {
		return nil, err
	}
	const dir = cgroupMount + "/workload"
	w := &workload{}
	w.thawed.L = &w.mu
	err = errors.Join(
		writeFile("/proc/sys/kernel/threads-max", "32768"),
		writeFile(cgroupMount+"/cgroup.subtree_control", "+cpu +cpuset +io +memory +pids"),
		os.Mkdir(dir, 0o755),
		writeFile(dir+"/memory.max", strconv.FormatUint(available-min(reserve+available/128, available/2), 10)),
		writeFile(dir+"/pids.max", strconv.Itoa(maxTasks)),
		openAt(&w.dir, unix.AT_FDCWD, dir, unix.O_DIRECTORY),
		openAt(&w.freezer, w.dir, "cgroup.freeze", unix.O_WRONLY),
		openAt(&w.events, w.dir, "cgroup.events", unix.O_RDONLY),
		openAt(&w.memoryEvents, w.dir, "memory.events", unix.O_RDONLY),
	)
	if err == nil {
		err = w.becomeTop(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("set up the workload's cgroup: %w", err)
	}
	return w, nil
}

// becomeTop makes the namespace, whose top is the cgroup that its maker is in, and leaves
// only its view of the hierarchy mounted.
func (w *workload) becomeTop(dir string) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return errors.Join(
		writeFile(dir+"/cgroup.procs", "0"),
		os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWCGROUP)),
		writeFile(cgroupMount+"/cgroup.procs", "0"),
		openAt(&w.namespace, unix.AT_FDCWD, "/proc/thread-self/ns/cgroup", unix.O_RDONLY),
		os.NewSyscallError("umount", unix.Unmount(cgroupMount, unix.MNT_DETACH)),
		mount("cgroup2", cgroupMount, "cgroup2", hardened, ""),
	)
}

// freeze keeps all user code from running until thaw.
func (w *workload) freeze() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, err := unix.Write(w.freezer, []byte("1")); err != nil {
		return fmt.Errorf("freeze the workload: %w", err)
	}
	w.frozen = true
	// No task can return to user space from here on. Waiting for them to settle
	// only spares each copy that work, so one that is stuck costs little.
	w.await("frozen ", 1, 20*time.Millisecond)
	return nil
}

func (w *workload) thaw() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, err := unix.Write(w.freezer, []byte("0")); err != nil {
		return fmt.Errorf("thaw the workload: %w", err)
	}
	w.frozen = false
	w.thawed.Broadcast()
	return nil
}

// await looks again and again, since the kernel holds events back for up to 10 ms.
func (w *workload) await(key string, value uint64, limit time.Duration) {
	for delay := 50 * time.Microsecond; readField(w.events, key) != value && delay < limit; delay *= 2 {
		pause := unix.NsecToTimespec(int64(delay))
		_ = unix.Nanosleep(&pause, nil) // waking early does no harm
	}
}

func (w *workload) killAll() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.frozen = true // so that nothing else starts
	err := kill(w.dir)
	w.await("populated ", 0, time.Second)
	return err
}

func (w *workload) oomKills() uint64 { return readField(w.memoryEvents, "oom_kill ") }

// start has spawn start a process in a group of its own, which has any name if name is empty.
// It waits out a freeze: a child that froze before its exec would hang the agent.
func (w *workload) start(name string, spawn func(cgroup int) error) (*group, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.frozen {
		w.thawed.Wait()
	}
	// A child has the namespaces of the thread that starts it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Setns(w.namespace, unix.CLONE_NEWCGROUP); err != nil {
		return nil, os.NewSyscallError("setns", err)
	}
	g, err := w.take(name)
	if err != nil {
		return nil, fmt.Errorf("make the command's cgroup: %w", err)
	}
	if err := spawn(g.dir); err != nil {
		w.remove(g)
		return nil, err
	}
	return g, nil
}

func (w *workload) take(name string) (*group, error) {
	if name != "" {
		return w.create(&group{name: name, spent: true})
	}
	for len(w.idle) > 0 {
		g := w.idle[len(w.idle)-1]
		w.idle = w.idle[:len(w.idle)-1]
		if readField(g.events, "populated ") == 0 {
			return g, nil
		}
		w.lingering = append(w.lingering, g) // the workload has used or removed it
	}
	w.groups++
	return w.create(&group{name: "command-" + strconv.Itoa(w.groups)})
}

func (w *workload) create(g *group) (*group, error) {
	g.dir, g.events = -1, -1
	err := errors.Join(unix.Mkdirat(w.dir, g.name, 0o755),
		openAt(&g.dir, w.dir, g.name, unix.O_DIRECTORY), openAt(&g.events, g.dir, "cgroup.events", unix.O_RDONLY))
	if err != nil {
		w.remove(g)
		return nil, err
	}
	return g, nil
}

// release takes back the group of a command that has ended. A killed one is not
// used again: some kernels kill every later process that is born into it.
func (w *workload) release(g *group) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !g.spent && len(w.idle) < 8 && readField(g.events, "populated ") == 0 {
		w.idle = append(w.idle, g)
		return
	}
	w.lingering = slices.DeleteFunc(append(w.lingering, g), func(g *group) bool {
		if readField(g.events, "populated ") == 1 {
			return false
		}
		w.remove(g)
		return true
	})
}

func (w *workload) remove(g *group) {
	// At worst an empty cgroup stays.
	_, _, _ = unix.Close(g.events), unix.Close(g.dir), unix.Unlinkat(w.dir, g.name, unix.AT_REMOVEDIR)
}

// kill ends every process in a cgroup, however fast they fork.
func kill(cgroup int) error {
	var fd int
	if err := openAt(&fd, cgroup, "cgroup.kill", unix.O_WRONLY); err != nil {
		return err
	}
	_, err := unix.Write(fd, []byte("1"))
	return errors.Join(err, unix.Close(fd))
}

func openAt(fd *int, dir int, name string, flags int) (err error) {
	if *fd, err = unix.Openat(dir, name, flags|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open %s: %w", name, err)
	}
	return nil
}

func writeFile(path, text string) error {
	var fd int
	if err := openAt(&fd, unix.AT_FDCWD, path, unix.O_WRONLY); err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, []byte(text)); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

// readField returns the number after key near the start of a kernel's file, or
// all ones if it cannot.
func readField(fd int, key string) uint64 {
	var buf [256]byte
	n, _ := unix.Pread(fd, buf[:], 0)
	_, rest, _ := bytes.Cut(buf[:max(n, 0)], []byte(key))
	rest = bytes.TrimLeft(rest, " ")
	value, err := strconv.ParseUint(string(rest[:max(bytes.IndexAny(rest, " \n"), 0)]), 10, 64)
	if err != nil {
		return ^uint64(0)
	}
	return value
}

func memoryInfo() (total, available uint64, err error) {
	var fd int
	if err := openAt(&fd, unix.AT_FDCWD, "/proc/meminfo", unix.O_RDONLY); err != nil {
		return 0, 0, err
	}
	defer unix.Close(fd)
	return readField(fd, "MemTotal:") << 10, readField(fd, "MemAvailable:") << 10, nil
}
