package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"mvdan.cc/sh/v3/interp"
	"mvdan.cc/sh/v3/syntax"
)

// A Go program would ignore these signals, or exit with 2 and a stack trace.
var fatalSignals = []syscall.Signal{
	unix.SIGQUIT, unix.SIGABRT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGXCPU, unix.SIGXFSZ,
}

func (s *shell) takeSignals() {
	for _, sig := range fatalSignals {
		setDefault(sig)
	}
	if s.interactive {
		for _, sig := range []syscall.Signal{unix.SIGINT, unix.SIGQUIT, unix.SIGTSTP} {
			s.catch(sig)
		}
	}
	go func() {
		for sig := range s.signals {
			s.deliver(sig.(syscall.Signal))
		}
	}()
}

func (s *shell) catch(sig syscall.Signal) {
	restoreHandler(sig)
	signal.Notify(s.signals, sig)
}

// deliver queues a signal's trap, or does what the signal does without one.
func (s *shell) deliver(sig syscall.Signal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch action, trapped := s.traps[sig]; {
	case action != "":
		if !slices.Contains(s.pending, sig) {
			s.pending = append(s.pending, sig)
		}
	case trapped, s.interactive && (sig == unix.SIGQUIT || sig == unix.SIGTSTP):
	case s.interactive && sig == unix.SIGINT:
		s.interrupted.Store(true)
	default:
		setDefault(sig)
		_ = unix.Kill(os.Getpid(), sig)
	}
	select {
	case s.signalled <- struct{}{}:
	default:
	}
}

func (s *shell) firstPending() syscall.Signal {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.pending) > 0 {
		return s.pending[0]
	}
	if s.interrupted.Load() {
		return unix.SIGINT
	}
	return 0
}

// takePending returns the traps that are due, as lines of shell. A subshell gets
// none, since an "exit" in one must end the whole shell.
func (s *shell) takePending(at syntax.Pos) (actions string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.nested[at] {
		return ""
	}
	for _, sig := range s.pending {
		actions += s.traps[sig] + "\n"
	}
	s.pending = nil
	return actions
}

func (s *shell) trap(ctx context.Context, args []string) error {
	hc := interp.HandlerCtx(ctx)
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(args) == 0 {
		for sig, action := range s.traps {
			fmt.Fprintf(hc.Stdout, "trap -- %s %s\n", quote(action), strings.TrimPrefix(unix.SignalName(sig), "SIG"))
		}
		return hc.Builtin(ctx, []string{"trap"})
	}
	action := "-"
	if len(args) > 1 {
		action, args = args[0], args[1:]
	}
	for _, name := range args {
		sig, ok := parseSignal(name)
		switch {
		case name == "0" || name == "EXIT" || name == "ERR":
			s.exitTrap = true
			if name == "0" {
				name = "EXIT"
			}
			_ = hc.Builtin(ctx, []string{"trap", "--", action, name})
		case !ok:
			return fail(hc, 1, "trap: %s: no such signal", name)
		case action == "":
			s.traps[sig] = action
			signal.Ignore(sig) // which children inherit
		default:
			if s.traps[sig] = action; action == "-" {
				delete(s.traps, sig)
			}
			s.catch(sig)
		}
	}
	return nil
}

func (s *shell) kill(hc interp.HandlerContext, args []string) (err error) {
	name := "TERM"
	if len(args) > 1 && args[0] == "-s" {
		name, args = args[1], args[2:]
	} else if len(args) > 0 && args[0] != "--" && strings.HasPrefix(args[0], "-") {
		name, args = args[0][1:], args[1:]
	}
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	sig, ok := parseSignal(name)
	if !ok || len(args) == 0 {
		return fail(hc, statusUsage, "usage: kill [-SIGNAL | -s SIGNAL] PID...")
	}
	for _, arg := range args {
		pid, problem := strconv.ParseInt(arg, 10, 32)
		switch {
		case problem != nil:
			err = fail(hc, 1, "kill: %q is not a process ID", arg)
		case int(pid) == os.Getpid() && sig != 0:
			s.deliver(sig) // before the next command, not some time after it
		default:
			if problem := unix.Kill(int(pid), sig); problem != nil {
				err = fail(hc, 1, "kill: %d: %v", pid, problem)
			}
		}
	}
	return err
}

func parseSignal(name string) (syscall.Signal, bool) {
	if n, err := strconv.ParseUint(name, 10, 8); err == nil {
		return syscall.Signal(n), n <= lastSignal
	}
	sig := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG"))
	return sig, sig != 0
}
