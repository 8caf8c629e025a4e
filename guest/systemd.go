package guest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// systemdStage is the name under which the agent's program prepares systemd's namespaces.
	systemdStage = "bulkhead-systemd"
	// systemdGroup is where systemd expects to be if the cgroup above is the whole system's.
	systemdGroup = "init.scope"
)

// systemd manages services only as PID 1, and systemctl must share its view of processes and
// mounts. So it gets namespaces of its own, and while it runs all requests are served in them.
type systemd struct {
	mu    sync.Mutex
	pidfd *os.File // nil unless it runs
	ready chan struct{}
}

// isSystemManager goes by names, so that other commands pay nothing.
func (l *launch) isSystemManager() bool {
	if name := filepath.Base(l.program); name != "init" && name != "systemd" {
		return false
	}
	program, _ := filepath.EvalSymlinks(inFolder(l.attr.Dir, l.program))
	return filepath.Base(program) == "systemd" && l.attr.Sys.Credential.Uid == 0 && !slices.Contains(l.args, "--user")
}

// claim turns a launch of the system's manager into one in new namespaces, and returns what to
// call once it has started or failed. It returns nil for any other launch, and for a second manager.
func (s *systemd) claim(l *launch) (started func(), _ error) {
	if !l.isSystemManager() {
		return nil, nil
	}
	s.mu.Lock()
	if s.pidfd != nil {
		s.mu.Unlock()
		return nil, nil
	}
	// The stage's end of this closes as it becomes systemd.
	staging, err := l.pipe(1, user{})
	if err != nil {
		s.mu.Unlock()
		return nil, err
	}
	pidfd := -1
	l.program, l.args = agentProgram, append([]string{systemdStage, l.program}, l.args...)
	l.attr.Sys.Cloneflags, l.attr.Sys.PidFD, l.group = unix.CLONE_NEWPID|unix.CLONE_NEWNS, &pidfd, systemdGroup
	l.attr.Env = append(l.attr.Env, "container=bulkhead")
	return func() {
		defer s.mu.Unlock()
		if pidfd < 0 {
			return
		}
		ready := make(chan struct{})
		s.pidfd, s.ready = os.NewFile(uintptr(pidfd), "pidfd"), ready
		go func() {
			_, _ = io.Copy(io.Discard, staging)
			_ = staging.Close()
			close(ready)
		}()
	}, nil
}

// ended returns later requests to the agent's own namespaces.
func (s *systemd) ended() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.pidfd.Close()
	s.pidfd = nil
}

// join moves the calling goroutine into systemd's namespaces for the rest of its life, if systemd runs.
func (s *systemd) join() error {
	s.mu.Lock()
	pidfd, ready := s.pidfd, s.ready
	s.mu.Unlock()
	if pidfd == nil {
		return nil
	}
	<-ready
	runtime.LockOSThread() // and so the thread ends with the goroutine
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	err := control(pidfd, func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWPID|unix.CLONE_NEWNS) })
	if errno, failed := errors.AsType[unix.Errno](err); failed && errno != unix.ESRCH {
		return fmt.Errorf("join systemd's namespaces: %w", err)
	}
	return nil // or it has just ended
}

// becomeSystemd runs as the first process of the new namespaces. args are a program and its arguments.
func becomeSystemd(args []string) error {
	const staging = 3
	unix.CloseOnExec(staging)
	// What systemd mounts and unmounts ends with it.
	if err := mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := errors.Join(mount("proc", "/proc", "proc", hardened, ""), mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "")); err != nil {
		return err
	}
	mountBinaryFormats()
	// The kernel has no modules, and without this capability systemd tries to load none.
	runtime.LockOSThread()
	if err := unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_MODULE, 0, 0, 0); err != nil {
		return os.NewSyscallError("prctl", err)
	}
	return fmt.Errorf("%q: %w", args[0], unix.Exec(args[0], args[1:], os.Environ()))
}
