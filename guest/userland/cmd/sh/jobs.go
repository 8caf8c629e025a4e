package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/interp"
	"mvdan.cc/sh/v3/syntax"
)

// A job is a background command. It runs in a new shell that is told this one's
// state, so that it has a process ID and can outlive its parent.
type job struct {
	done   chan struct{}
	status int
}

// rewriteJob turns "COMMAND &" into a call of startJob.
func rewriteJob(stmt *syntax.Stmt) {
	stmt.Background = false
	var source strings.Builder
	_ = syntax.NewPrinter().Print(&source, stmt)
	param := func(name string) syntax.WordPart {
		return &syntax.DblQuoted{Parts: []syntax.WordPart{&syntax.ParamExp{Short: true, Param: &syntax.Lit{Value: name}}}}
	}
	call := &syntax.CallExpr{}
	for _, part := range []syntax.WordPart{
		&syntax.SglQuoted{Left: stmt.Pos(), Value: startJobWord}, &syntax.SglQuoted{Value: source.String()}, param("-"), param("@"),
	} {
		call.Args = append(call.Args, &syntax.Word{Parts: []syntax.WordPart{part}})
	}
	*stmt = syntax.Stmt{Position: stmt.Position, Cmd: call}
}

// startJob takes the job's source, the shell's options and its parameters.
func (s *shell) startJob(ctx context.Context, args []string) error {
	hc := interp.HandlerCtx(ctx)
	if len(args) < 2 {
		return fail(hc, statusNotFound, "%s: not found", startJobWord)
	}
	var script strings.Builder
	for name, v := range variables(hc.Env) {
		switch {
		case v.Exported || v.ReadOnly && strings.HasSuffix(name, "ID"): // the new shell has these
		case v.Kind == expand.String:
			fmt.Fprintf(&script, "%s=%s\n", name, quote(v.Str))
		case v.Kind == expand.Indexed:
			fmt.Fprintf(&script, "%s=(%s)\n", name, quote(v.List...))
		}
	}
	for name, body := range s.runner.Funcs {
		fmt.Fprintf(&script, "%s() ", name)
		_ = syntax.NewPrinter().Print(&script, body)
		script.WriteString("\n")
	}
	if s.interactive {
		script.WriteString("trap '' INT QUIT\n")
	}
	options := "-c"
	for _, letter := range args[1] {
		if strings.ContainsRune("aefu", letter) {
			options += string(letter)
		}
	}
	cmd := newCommand(hc, self, append([]string{"sh", options, "--", script.String() + args[0], s.name}, args[2:]...))
	cmd.Stdin = nil
	if err := cmd.Start(); err != nil {
		return fail(hc, statusCannotRun, "cannot start a job: %v", err)
	}
	j, pid := &job{done: make(chan struct{})}, cmd.Process.Pid
	s.mu.Lock()
	s.jobs[pid] = j
	s.mu.Unlock()
	go func() {
		j.status = waitFor(cmd)
		close(j.done)
	}()
	return hc.Builtin(ctx, []string{"eval", fmt.Sprintf("%s=%d", lastJobVar, pid)})
}

func (s *shell) wait(ctx context.Context, args []string) error {
	hc := interp.HandlerCtx(ctx)
	s.mu.Lock()
	jobs := maps.Clone(s.jobs)
	s.mu.Unlock()
	pids := slices.Collect(maps.Keys(jobs))
	if len(args) > 0 {
		pids = nil
	}
	for _, arg := range args {
		pid, _ := strconv.Atoi(arg)
		if jobs[pid] == nil {
			return hc.Builtin(ctx, append([]string{"wait"}, args...)) // it may come from eval
		}
		pids = append(pids, pid)
	}
	status := 0
	for len(pids) > 0 {
		select {
		case <-jobs[pids[0]].done:
			status, pids = jobs[pids[0]].status, pids[1:]
		case <-s.signalled:
			if sig := s.firstPending(); sig != 0 {
				return exitStatus(statusSignal + int(sig))
			}
		}
	}
	if len(args) == 0 {
		return hc.Builtin(ctx, []string{"wait"})
	}
	return exitStatus(status)
}
