package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/interp"
	"mvdan.cc/sh/v3/syntax"
)

const (
	// ownPrefix hides a builtin's name from the interpreter. No file has it.
	ownPrefix = "\x00"
	// These stand for "&", "$!" and "$$" in a prepared program. A job inherits the last two.
	startJobWord = "&"
	lastJobVar   = "_sh_last_job"
	pidVar       = "_sh_pid"

	statusInterrupted = statusSignal + int(syscall.SIGINT)
)

var (
	errInterrupted = errors.New("interrupted")
	standIns       = map[string]string{"!": lastJobVar, "$": pidVar}
)

// shell is shared with subshells, which are goroutines.
type shell struct {
	name        string
	interactive bool
	runner      *interp.Runner
	interrupted atomic.Bool   // by Ctrl-C, since the last prompt
	signalled   chan struct{} // wakes "wait"
	signals     chan os.Signal

	mu       sync.Mutex
	nested   map[syntax.Pos]bool // calls that stand in a subshell
	final    map[syntax.Pos]bool // calls after which the shell has nothing to do
	traps    map[syscall.Signal]string
	exitTrap bool
	pending  []syscall.Signal
	jobs     map[int]*job
}

func newShell(name string, params []string, interactive bool) (s *shell, err error) {
	s = &shell{
		name: name, interactive: interactive,
		signalled: make(chan struct{}, 1), signals: make(chan os.Signal, 16),
		traps: map[syscall.Signal]string{}, jobs: map[int]*job{},
	}
	env := os.Environ()
	if _, ok := os.LookupEnv("PATH"); !ok {
		env = append(env, "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
	}
	open := interp.DefaultOpenHandler()
	s.runner, err = interp.New(
		interp.StdIO(os.Stdin, os.Stdout, os.Stderr), interp.Env(expand.ListEnviron(env...)),
		interp.Interactive(interactive), interp.CallHandler(s.beforeCall),
		interp.ExecHandlers(func(interp.ExecHandlerFunc) interp.ExecHandlerFunc { return s.execute }),
		interp.OpenHandler(func(ctx context.Context, path string, flag int, _ os.FileMode) (io.ReadWriteCloser, error) {
			return open(ctx, path, flag, 0o666)
		}))
	if err != nil {
		return nil, err
	}
	s.takeSignals()
	if err := s.runOwn(fmt.Sprintf("%s=%d", pidVar, os.Getpid())); err != nil {
		return nil, err
	}
	// The options come last, so that -x and -a do not see that assignment.
	return s, interp.Params(params...)(s.runner)
}

// prepare rewrites a program's jobs, and notes where each call stands. Text that
// goes through eval or "." is not seen here, and gets the interpreter's own ways.
func (s *shell) prepare(program *syntax.File, whole bool) {
	nested, final := map[syntax.Pos]bool{}, map[syntax.Pos]bool{}
	inFunction := map[syntax.Pos]bool{}
	mark := func(set map[syntax.Pos]bool, root syntax.Node) {
		for node := range syntax.Preorder(root) {
			if call, ok := node.(*syntax.CallExpr); ok && len(call.Args) > 0 {
				set[call.Args[0].Pos()] = true
			}
		}
	}
	feedsPipes := false // from a goroutine, which exec would end
	syntax.Walk(program, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.Stmt:
			if node.Background {
				rewriteJob(node)
			}
		case *syntax.ParamExp:
			if node.Param != nil && standIns[node.Param.Value] != "" {
				node.Param.Value, node.Short = standIns[node.Param.Value], false
			}
		case *syntax.Subshell, *syntax.CmdSubst:
			mark(nested, node)
		case *syntax.BinaryCmd:
			if node.Op == syntax.Pipe || node.Op == syntax.PipeAll {
				mark(nested, node)
				// The interpreter would run the last stage in this shell, where its
				// "exit" would end the script.
				node.Y = &syntax.Stmt{Cmd: &syntax.Subshell{Stmts: []*syntax.Stmt{node.Y}}}
			}
		case *syntax.FuncDecl:
			mark(inFunction, node)
		case *syntax.ProcSubst:
			feedsPipes = true
		case *syntax.Redirect:
			feedsPipes = feedsPipes || node.Hdoc != nil || node.Op == syntax.WordHdoc
		case *syntax.CallExpr:
			if len(node.Args) > 1 && node.Args[0].Lit() == "exec" {
				pos := node.Args[0].Pos()
				final[pos] = !nested[pos] && !inFunction[pos]
			}
		}
		return true
	})
	if n := len(program.Stmts); whole && n > 0 && !program.Stmts[n-1].Negated {
		if call, ok := program.Stmts[n-1].Cmd.(*syntax.CallExpr); ok && len(call.Args) > 0 {
			final[call.Args[0].Pos()] = true
		}
	}
	if feedsPipes {
		final = nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.nested, s.final = nested, final
}

// beforeCall sees every simple command, and returns the one to run instead.
func (s *shell) beforeCall(ctx context.Context, args []string) ([]string, error) {
	hc := interp.HandlerCtx(ctx)
	if s.interrupted.Load() {
		return nil, errInterrupted
	}
	if actions := s.takePending(hc.Pos); actions != "" {
		return []string{"eval", actions + quote(args...)}, nil
	}
	switch args[0] {
	case "eval", ".", "source":
		// Positions in other text could be mistaken for the program's.
		s.mu.Lock()
		s.final = nil
		s.mu.Unlock()
	case "echo", "printf":
		if brokenPipe(hc.Stdout) {
			return []string{"exit", strconv.Itoa(statusSignal + int(syscall.SIGPIPE))}, nil
		}
	case startJobWord, "kill", "trap", "umask", "wait":
		return append([]string{ownPrefix + args[0]}, args[1:]...), nil
	}
	return args, nil
}

// brokenPipe stands in for SIGPIPE, without which a loop that feeds head(1) never ends.
func brokenPipe(w io.Writer) (broken bool) {
	if f, ok := w.(*os.File); ok {
		// Files in sysfs and cgroupfs poll as errors too.
		if info, err := f.Stat(); err != nil || info.Mode()&(os.ModeNamedPipe|os.ModeSocket) == 0 {
			return false
		}
		if conn, err := f.SyscallConn(); err == nil {
			_ = conn.Control(func(fd uintptr) {
				poll := []unix.PollFd{{Fd: int32(fd)}}
				_, _ = unix.Poll(poll, 0)
				broken = poll[0].Revents&unix.POLLERR != 0
			})
		}
	}
	return broken
}

// execute runs whatever is not a function or one of the interpreter's builtins.
func (s *shell) execute(ctx context.Context, args []string) (err error) {
	hc := interp.HandlerCtx(ctx)
	switch args[0] {
	case ownPrefix + startJobWord:
		err = s.startJob(ctx, args[1:])
	case ownPrefix + "kill":
		err = s.kill(hc, args[1:])
	case ownPrefix + "trap":
		err = s.trap(ctx, args[1:])
	case ownPrefix + "umask":
		err = umask(hc, args[1:])
	case ownPrefix + "wait":
		err = s.wait(ctx, args[1:])
	default:
		err = s.runProgram(hc, args)
	}
	if actions := s.takePending(hc.Pos); actions != "" {
		var status interp.ExitStatus
		errors.As(err, &status)
		return hc.Builtin(ctx, []string{"eval", fmt.Sprintf("%s(exit %d)", actions, status)})
	}
	return err
}

func umask(hc interp.HandlerContext, args []string) error {
	if len(args) == 0 {
		mask := syscall.Umask(0o777)
		syscall.Umask(mask)
		fmt.Fprintf(hc.Stdout, "%04o\n", mask)
		return nil
	}
	mask, err := strconv.ParseUint(args[0], 8, 9)
	if err != nil {
		return fail(hc, statusUsage, "umask: %q is not an octal mask", args[0])
	}
	syscall.Umask(int(mask))
	return nil
}

// fail reports a command's failure, which does not end the shell.
func fail(hc interp.HandlerContext, status int, format string, args ...any) error {
	fmt.Fprintf(hc.Stderr, "sh: "+format+"\n", args...)
	return exitStatus(status)
}

func exitStatus(status int) error {
	if status == 0 {
		return nil
	}
	return interp.ExitStatus(status)
}

func quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		var err error
		if quoted[i], err = syntax.Quote(word, syntax.LangBash); err != nil {
			quoted[i] = "''" // it holds a NUL, which no program could be given
		}
	}
	return strings.Join(quoted, " ")
}
