package main

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/interp"
)

const self = "/proc/self/exe"

func (s *shell) runProgram(hc interp.HandlerContext, args []string) error {
	path := args[0]
	if !strings.Contains(path, "/") {
		var err error
		if path, err = interp.LookPathDir(hc.Dir, hc.Env, path); err != nil {
			return fail(hc, statusNotFound, "%s: not found", args[0])
		}
	}
	cmd := newCommand(hc, path, args)
	s.mu.Lock()
	final := s.final[hc.Pos] && len(s.traps) == 0 && !s.exitTrap
	s.mu.Unlock()
	if final {
		replaceShell(cmd)
	}
	err := cmd.Start()
	if errors.Is(err, syscall.ENOEXEC) {
		cmd = newCommand(hc, self, append([]string{"sh", "--", path}, args[1:]...))
		err = cmd.Start()
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fail(hc, statusNotFound, "%s: not found", args[0])
	case err != nil:
		return fail(hc, statusCannotRun, "%v", err)
	}
	return exitStatus(waitFor(cmd))
}

func newCommand(hc interp.HandlerContext, path string, args []string) *exec.Cmd {
	cmd := &exec.Cmd{Path: path, Args: args, Dir: hc.Dir, Env: []string{}, Stdin: hc.Stdin, Stdout: hc.Stdout, Stderr: hc.Stderr}
	for name, v := range variables(hc.Env) {
		if v.Exported && v.Kind == expand.String {
			cmd.Env = append(cmd.Env, name+"="+v.Str)
		}
	}
	return cmd
}

// variables flattens the scopes, which Each lists from the outermost.
func variables(env expand.Environ) map[string]expand.Variable {
	all := map[string]expand.Variable{}
	for name, v := range env.Each {
		if all[name] = v; !v.IsSet() {
			delete(all, name)
		}
	}
	return all
}

func waitFor(cmd *exec.Cmd) int {
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return complain(1, err)
	}
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return statusSignal + int(status.Signal())
	}
	return cmd.ProcessState.ExitCode()
}

// replaceShell lets cmd take over this process, so that a signal for the shell
// reaches it. If that fails it changes nothing, and starting cmd will say why.
func replaceShell(cmd *exec.Cmd) {
	var wanted, saved [3]int
	for fd, stream := range []any{cmd.Stdin, cmd.Stdout, cmd.Stderr} {
		f, ok := stream.(*os.File)
		if !ok || f == nil {
			return
		}
		// Copies, since the streams may be a permutation of 0, 1 and 2.
		var err error
		if wanted[fd], err = unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 3); err != nil {
			return
		}
		defer unix.Close(wanted[fd])
		if saved[fd], err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 3); err != nil {
			return
		}
		defer unix.Close(saved[fd])
	}
	// The interpreter keeps its own folder, and does not mind this one changing.
	if os.Chdir(cmd.Dir) != nil {
		return
	}
	install := func(fds [3]int) error {
		return errors.Join(unix.Dup3(fds[0], 0, 0), unix.Dup3(fds[1], 1, 0), unix.Dup3(fds[2], 2, 0))
	}
	if install(wanted) == nil {
		_ = syscall.Exec(cmd.Path, cmd.Args, cmd.Env)
	}
	_ = install(saved)
}
