package main

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
)

const firstPause, longestPause = 100 * time.Millisecond, 5 * time.Second

// supervisor is a container's first process, whose end would kill every VMM.
type supervisor struct {
	args, env []string
	ready     chan struct{}
	// wasReady is set once a daemon has been, and so there may be sandboxes.
	wasReady bool
}

// supervise runs this program with args until it has stopped in good order, or has failed without ever being ready.
func supervise(ctx context.Context, args []string, log *slog.Logger) error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("prctl", err)
	}
	address := "@bulkhead-" + rand.Text()
	notices, err := net.ListenPacket("unixgram", address)
	if err != nil {
		return err
	}
	defer notices.Close()
	if err := os.Setenv("NOTIFY_SOCKET", address); err != nil {
		return err
	}
	s := &supervisor{args: args, env: os.Environ(), ready: make(chan struct{}, 1)}
	go func() {
		for _, _, err := notices.ReadFrom(nil); err == nil; _, _, err = notices.ReadFrom(nil) {
			s.ready <- struct{}{}
		}
	}()
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		began := time.Now()
		status, err := s.runOnce(ctx)
		switch {
		case err == nil && status == 0 && ctx.Err() != nil:
			return nil
		case !s.wasReady && err != nil:
			return err
		case !s.wasReady:
			return cli.Exit(1) // it has said why
		case time.Since(began) > time.Minute:
			pause = firstPause
		}
		log.Error("the daemon has ended, and is started again", "status", status.ExitStatus(), "signal", int(status.Signal()), "error", err)
		time.Sleep(pause)
	}
}

func (s *supervisor) runOnce(ctx context.Context) (status syscall.WaitStatus, err error) {
	daemon, err := os.StartProcess("/proc/self/exe", s.args, &os.ProcAttr{Env: s.env, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}})
	if err != nil {
		return 0, err
	}
	defer daemon.Release() //nolint:errcheck // it only closes a descriptor
	ended := make(chan error, 1)
	go func() { ended <- reapUntil(daemon.Pid, &status) }()
	// One that is not ready would take the signal as the end of its start, and move nothing.
	var stopping <-chan struct{}
	for {
		select {
		case <-s.ready:
			s.wasReady, stopping = true, ctx.Done()
		case <-stopping:
			stopping = nil
			_ = daemon.Signal(syscall.SIGTERM) // it may just have ended
		case err := <-ended:
			return status, err
		}
	}
}

// reapUntil also collects the orphans, such as the VMMs of a daemon that crashed.
func reapUntil(pid int, status *syscall.WaitStatus) error {
	for {
		if reaped, err := syscall.Wait4(-1, status, 0, nil); reaped == pid || err != nil && !errors.Is(err, syscall.EINTR) {
			return os.NewSyscallError("wait4", err)
		}
	}
}
