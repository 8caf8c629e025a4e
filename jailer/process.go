package jailer

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Process is a jailed process. Its methods are safe for concurrent use.
type Process struct {
	pid   int
	pidfd *os.File

	once sync.Once
	exit Exit
	err  error
}

func newProcess(pid, pidfd int) *Process {
	// In non-blocking mode the descriptor joins the runtime's poller, so that a
	// waiter holds no thread. Should this fail, Wait blocks instead.
	_, _ = unix.FcntlInt(uintptr(pidfd), unix.F_SETFL, unix.O_NONBLOCK)
	return &Process{pid: pid, pidfd: os.NewFile(uintptr(pidfd), "pidfd")}
}

// Pid returns the process's id as the caller sees it. The number can name
// another process once Wait has returned.
func (p *Process) Pid() int { return p.pid }

// Kill ends the process and all that it started, without waiting. It is no error
// if the process has ended already, and it can never reach another one.
func (p *Process) Kill() error {
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	// Control fails only when Wait has closed the descriptor.
	_ = conn.Control(func(fd uintptr) { err = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	if err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("jailer: kill process %d: %w", p.pid, err)
	}
	return nil
}

// Wait waits until the process and all that it started have ended, and releases
// it. Every call returns the same. The error is about waiting, not about how the
// process ended.
func (p *Process) Wait() (Exit, error) {
	p.once.Do(func() {
		if err := p.reap(); err != nil {
			p.err = fmt.Errorf("jailer: wait for process %d: %w", p.pid, err)
		}
	})
	return p.exit, p.err
}

func (p *Process) reap() error {
	defer p.pidfd.Close()
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	// An error here or below leaves it to wait4 to block or to report. The id is
	// safe to use there, since it stays taken until that call.
	_ = conn.Read(func(fd uintptr) bool {
		var info unix.Siginfo
		return !errors.Is(unix.Waitid(unix.P_PIDFD, int(fd), &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EAGAIN)
	})
	var status unix.WaitStatus
	for {
		if _, err = unix.Wait4(p.pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	p.exit.Code = -1
	switch {
	case err != nil:
		return err
	case status.Signaled():
		p.exit.Signal = status.Signal()
	default:
		p.exit.Code = status.ExitStatus()
	}
	return nil
}

// Exit says how a process ended. The zero value is success.
type Exit struct {
	// Code is the exit status, or -1 if a signal ended the process.
	Code int
	// Signal is the signal that ended the process, or 0.
	Signal syscall.Signal
}

// FilterKill reports whether the seccomp filter ended the process. Nothing else
// can do that with SIGSYS: the first process of a PID namespace ignores signals
// that it does not handle, unless the kernel forces them.
func (e Exit) FilterKill() bool { return e.Signal == unix.SIGSYS }

func (e Exit) String() string {
	switch {
	case e.FilterKill():
		return "killed by its seccomp filter for a forbidden system call"
	case e.Signal != 0:
		return fmt.Sprintf("ended by signal %d (%v)", int(e.Signal), e.Signal)
	}
	return fmt.Sprintf("exited with status %d", e.Code)
}
