package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead"
)

type runFlags struct {
	SpecFlags
	timeout          time.Duration
	terminal         bool
	entrypoint, save string
	copies           CopyFlags
	outputs          []string
	outputLimits     bulkhead.CopyLimits
}

func newRunCommand() *cobra.Command {
	f := &runFlags{}
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run one command in a new sandbox",
		Long: `Run one command in a new sandbox, which has no network unless you allow some.

Standard input, output and error are the command's. The exit status is its own,
or 124 if it timed out, 125 if Bulkhead failed, 126 if it cannot run, 127 if it
is not found, and 128+N after signal N. Ctrl-C goes to the command, and a second
one ends the sandbox.`,
		Example: "  bulkhead run -- uname -a\n" +
			"  bulkhead run --image python:3.13 --copy .:/src -w /src --output /src/out:out -- python3 job.py",
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.SortFlags = false
	f.Register(flags)
	RegisterAuditFlag(flags)
	flags.DurationVar(&f.timeout, "timeout", 0, "kill the command and all that it started after this long")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "give the command a terminal")
	flags.BoolP("interactive", "i", false, "give the command this input, as it has anyway")
	flags.StringVar(&f.entrypoint, "entrypoint", "", "replace the image's ENTRYPOINT with this `program`, or with none")
	f.copies.Register(flags)
	flags.StringArrayVar(&f.outputs, "output", nil, "copy one out afterwards, even after a failure, as `GUEST:HOST`")
	flags.Var(sizeFlag{&f.outputLimits.Bytes}, "output-size", "the most that each --output may bring (default 16G)")
	flags.Int64Var(&f.outputLimits.Entries, "output-files", 0, "the same as a `number` of files (default 1000000)")
	registerKeepLinks(flags, &f.outputLimits.KeepLinks)
	flags.StringVar(&f.save, "save", "", "if the command succeeds, keep the sandbox as a snapshot of this `name`")
	return cmd
}

func (f *runFlags) run(cmd *cobra.Command, args []string) (err error) {
	spec, err := f.Build(cmd)
	if err != nil {
		return err
	}
	badCopy := f.copies.Check()
	outputs, badOutput := parsePairs("output", "GUEST:HOST", f.outputs)
	switch {
	case badCopy != nil || badOutput != nil:
		return errors.Join(badCopy, badOutput)
	case f.timeout < 0 || f.outputLimits.Entries < 0:
		return errors.New("--timeout and --output-files cannot be negative")
	case len(args) == 0 && spec.Image == "" && spec.Snapshot == "" && f.entrypoint == "":
		return errors.New(`name a command, as in "bulkhead run -- uname -a"`)
	}
	// An output may bring links, which a later one inside it would follow.
	slices.SortStableFunc(outputs, func(a, b [2]string) int { return depth(b[1]) - depth(a[1]) })
	finishAudit, err := OpenAudit(cmd.Flags(), &spec.Events, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
	if err != nil {
		return err
	}
	defer func() { err = withFailures(err, finishAudit()) }()
	engine, err := openEngine(cmd)
	if err != nil {
		return err
	}
	var failures error // Bulkhead's own, after the command has run
	defer func() { err = withFailures(err, errors.Join(failures, engine.Close())) }()
	if _, err := engine.Snapshot(f.save); cmd.Flags().Changed("save") && !errors.Is(err, bulkhead.ErrNotFound) {
		return cmp.Or(err, fmt.Errorf("--save: snapshot %q already exists", f.save))
	}

	ctx := cmd.Context()
	var pulled func()
	spec.Progress, pulled = imageProgress(cmd.ErrOrStderr())
	box, err := engine.Create(ctx, spec)
	pulled()
	if err != nil {
		return err
	}
	if err := f.copies.copyAll(ctx, box.CopyInWith, cmd.ErrOrStderr()); err != nil {
		return err
	}
	if err = f.execute(cmd, box, args); err != nil {
		reportDenials(cmd.ErrOrStderr(), box.Denials())
	}
	if ctx.Err() != nil {
		return cmp.Or(err, context.Cause(ctx))
	}
	if box.Err() != nil && err != nil {
		if len(outputs) > 0 {
			failures = errors.New("--output: the sandbox has ended, so nothing was copied")
		}
		return err
	}
	f.outputLimits.LeftOut = reportLeftOut(cmd)
	for _, pair := range outputs {
		failures = errors.Join(failures, box.CopyOut(ctx, pair[0], pair[1], f.outputLimits))
	}
	if err == nil && f.save != "" {
		_, err = box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: f.save})
	}
	return err
}

func registerKeepLinks(flags *pflag.FlagSet, keep *bool) {
	flags.BoolVar(keep, "keep-links", false, "copy out even the links that lead out of the copy, to files of this host")
}

func reportLeftOut(cmd *cobra.Command) func(name, target string) {
	return func(name, target string) {
		fmt.Fprintf(cmd.ErrOrStderr(), "bulkhead: left out the link %q, since %q is outside the copy\n", name, target)
	}
}

func depth(path string) int {
	path, _ = filepath.Abs(path) // if this fails, so does the copy
	return strings.Count(path, "/")
}

// withFailures keeps a failed command's status, and adds what else went wrong.
func withFailures(err, failures error) error {
	if status, ok := errors.AsType[*exitStatus](err); ok {
		return &exitStatus{status.code, errors.Join(status.cause, failures)}
	}
	if stopped, ok := errors.AsType[interruption](err); ok {
		return &exitStatus{statusSignal + int(stopped), failures}
	}
	return errors.Join(err, failures)
}

func (f *runFlags) execute(cmd *cobra.Command, box *bulkhead.Sandbox, args []string) error {
	ctx, cancel := withTimeout(cmd.Context(), f.timeout)
	defer cancel()
	c := box.Entrypoint(ctx, args...)
	if f.entrypoint != "" {
		c.Args = append([]string{f.entrypoint}, args...)
	} else if cmd.Flags().Changed("entrypoint") {
		c.Args = args
	}
	c.Stdin, c.Stdout, c.Stderr = os.Stdin, os.Stdout, os.Stderr
	if f.terminal {
		restore, err := rawTerminal()
		if err != nil {
			return err
		}
		defer restore()
		c.Terminal = new(terminalSize())
	}
	// The command can write, and be answered with a signal, before Start returns.
	started := make(chan struct{})
	defer forwardSignals(ctx, func(s syscall.Signal) {
		select {
		case <-started:
			_ = c.Process.SignalGroup(ctx, s) // it may just have ended
		case <-ctx.Done():
		}
	})()
	ended := make(chan error, 1)
	go func() {
		err := c.Start()
		if err == nil {
			close(started)
			if f.terminal {
				go followSize(ctx, *c.Terminal, c.Process.Resize)
			}
			err = c.Wait()
		}
		ended <- commandStatus(err)
	}()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	// After a timeout there may be output to copy, but a guest that has stopped
	// answering must not hold this program up.
	select {
	case <-ended:
		return context.Cause(ctx)
	case <-cmd.Context().Done():
	case <-time.After(signalGrace):
	}
	return withFailures(context.Cause(ctx), box.Close())
}

func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, timeout, &exitStatus{statusTimeout, fmt.Errorf("the command timed out after %v", timeout)})
}

// commandStatus turns how a command ended into how this program does.
func commandStatus(err error) error {
	exit, exited := errors.AsType[*bulkhead.ExitError](err)
	switch {
	case exited && exit.OutOfMemory:
		return &exitStatus{exit.Code, errors.New("the guest ran out of memory and killed a process; raise --memory")}
	case exited:
		return &exitStatus{code: exit.Code}
	case errors.Is(err, bulkhead.ErrCommandNotFound):
		return &exitStatus{statusNotFound, err}
	case errors.Is(err, bulkhead.ErrCannotRun):
		return &exitStatus{statusCannotRun, err}
	case errors.Is(err, syscall.EPIPE):
		return &exitStatus{code: statusSignal + int(syscall.SIGPIPE)}
	}
	return err
}
