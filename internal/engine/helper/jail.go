package helper

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/sysmon"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// jail is a process and what confines it.
type jail struct {
	pid      int
	pidfd    *os.File
	child    *jailer.Process // nil if it was adopted
	id       *jailer.ID      // likewise
	group    *cgroups.Group  // nil without cgroups
	outlives bool

	// alive is held while the number is in use, so that a child is not reaped meanwhile.
	alive sync.RWMutex
	ended chan struct{} // closed once exit is set
	exit  jailer.Exit
	err   error
}

var errEnded = fmt.Errorf("the process has ended: %w", api.ErrNotFound)

func (j *jail) proc(name string) string { return "/proc/" + strconv.Itoa(j.pid) + "/" + name }

// follow ties the jail to the process that has that number now.
func (j *jail) follow(pid int) error {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) { // the last two are for a thread's number
		return errEnded
	}
	if err != nil {
		return os.NewSyscallError("pidfd_open", err)
	}
	j.pid, j.pidfd, j.ended = pid, os.NewFile(uintptr(fd), "pidfd"), make(chan struct{})
	go j.watch()
	return nil
}

func hasEnded(pidfd uintptr) bool {
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
			return n != 0
		}
	}
}

func (j *jail) watch() {
	defer close(j.ended)
	raw, err := j.pidfd.SyscallConn()
	if err == nil {
		err = raw.Read(hasEnded)
	}
	j.alive.Lock()
	defer j.alive.Unlock()
	switch {
	case j.child == nil:
		j.err = err
	case err != nil:
		// It has been left to run on, and must be reaped all the same.
		j.err = err
		go func() { _, _ = j.child.Wait() }()
	default:
		j.exit, j.err = j.child.Wait()
	}
}

func (j *jail) withPidfd(f func(fd uintptr)) error {
	raw, err := j.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(f)
}

// whileAlive runs f, which goes by the process's number. For a child, that cannot name another
// meanwhile. For an adopted process it may, and then the error says so.
func (j *jail) whileAlive(f func() error) error {
	j.alive.RLock()
	defer j.alive.RUnlock()
	isAlive := func() (alive bool) {
		return j.withPidfd(func(fd uintptr) { alive = !hasEnded(fd) }) == nil && alive
	}
	if !isAlive() {
		return errEnded
	}
	err := f()
	if !isAlive() {
		return errEnded
	}
	return err
}

func (j *jail) kill() (failure error) {
	err := j.withPidfd(func(fd uintptr) { failure = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	if errors.Is(failure, unix.ESRCH) {
		return nil
	}
	return errors.Join(err, failure)
}

func (j *jail) wait(r *calls.Request) (jailer.Exit, error) {
	select {
	case <-j.ended:
		return j.exit, j.err
	case <-r.Context.Done():
		return jailer.Exit{}, r.Context.Err()
	}
}

func (s *server) tune(_ *calls.Request, t tuning) (none calls.None, err error) {
	j, err := s.jails.Get(t.Handle)
	if err != nil {
		return none, err
	}
	if t.Limits != nil && j.group != nil {
		if err := j.group.Set(s.groupLimits(*t.Limits)); err != nil {
			return none, err
		}
	}
	// An adopted process has had the rest done, and its number is not safe to act on.
	if j.child == nil || t.FileSize == 0 && !t.Calm {
		return none, nil
	}
	err = j.whileAlive(func() error {
		if t.Calm {
			sysmon.Calm(j.pid, 10*time.Millisecond)
		}
		if t.FileSize == 0 {
			return nil
		}
		return os.NewSyscallError("limit the size of its files", unix.Prlimit(j.pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: t.FileSize, Max: t.FileSize}, nil))
	})
	if errors.Is(err, errEnded) {
		return none, nil // whoever waits for it learns why
	}
	return none, err
}

func (j *jail) usage(*calls.Request) (cgroups.Usage, error) {
	if j.group == nil {
		return cgroups.Usage{}, fmt.Errorf("usage is counted by cgroups, which are turned off: %w", errors.ErrUnsupported)
	}
	return j.group.Usage()
}

func (j *jail) givePagemap(r *calls.Request) (none calls.None, err error) {
	var f *os.File
	err = j.whileAlive(func() (err error) {
		f, err = openWithoutAdmin(j.proc("pagemap"))
		return err
	})
	if err != nil {
		_ = f.Close() // it may be nil
		return none, err
	}
	r.Give(f)
	return none, nil
}

// openWithoutAdmin opens a file without CAP_SYS_ADMIN, with which a page map would show
// the host's physical addresses.
func openWithoutAdmin(path string) (f *os.File, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var all [2]unix.CapUserData
		if err = unix.Capget(&header, &all[0]); err != nil {
			runtime.UnlockOSThread()
			return
		}
		fewer := all
		fewer[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
		if err = unix.Capset(&header, &fewer[0]); err == nil {
			f, err = os.Open(path)
		}
		// Otherwise the thread ends with the goroutine.
		if unix.Capset(&header, &all[0]) == nil {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return f, err
}

// release ends a child and whatever is in the cgroup, unless they are to be left.
func (j *jail) release(leave bool) (err error) {
	if j.child != nil && !leave {
		err = j.child.Kill()
		if j.ended != nil {
			<-j.ended
		}
		_, _ = j.child.Wait() // it has been asked how it ended, if anyone cared
	}
	switch {
	case j.group != nil && leave:
		err = j.group.Close()
	case j.group != nil:
		err = errors.Join(err, j.group.Remove())
	}
	if j.pidfd != nil {
		err = errors.Join(err, j.pidfd.Close())
	}
	if j.id != nil {
		err = errors.Join(err, j.id.Close())
	}
	return err
}
