package dockerfile

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

var (
	errMalformed = errors.New("the Dockerfile's planner sent a malformed plan; install all of Bulkhead from one release")
	errSilent    = errors.New("it gave no plan")
)

// planIn has cmd, which is bulkhead-dockerfile, do the planning.
func planIn(ctx context.Context, cmd *exec.Cmd, request plan.Request, host plan.Host) (*plan.Plan, error) {
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	var lastWords head
	cmd.Stderr = &lastWords
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start the Dockerfile's planner: %v", err) //nolint:errorlint // it is not a file of the build's that is missing
	}
	made, line, err := converse(json.NewEncoder(in), out, request, host)
	if !errors.Is(err, errSilent) {
		_ = cmd.Process.Kill() // it may have ended
	}
	exit := cmd.Wait()
	switch {
	case !errors.Is(err, errSilent):
		return made, err
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case passedLimit(cmd, lastWords):
		return nil, &plan.Error{Line: line, Message: fmt.Sprintf("reading it takes more than %d MiB or %d seconds", plan.MaxMemory>>20, plan.MaxSeconds)}
	}
	return nil, fmt.Errorf("the Dockerfile's planner failed: %w: %q", exit, lastWords)
}

// passedLimit goes by how the kernel ends a process that is out of time, and Go one that is out of memory.
func passedLimit(cmd *exec.Cmd, lastWords []byte) bool {
	status := cmd.ProcessState.Sys().(syscall.WaitStatus)
	return status.Signal() == syscall.SIGKILL || bytes.Contains(lastWords, []byte("out of memory")) || bytes.Contains(lastWords, []byte("cannot allocate memory"))
}

// converse returns the last line that the planner began, too.
func converse(in *json.Encoder, out io.Reader, request plan.Request, host plan.Host) (_ *plan.Plan, line int, _ error) {
	if in.Encode(request) != nil {
		return nil, 0, errSilent
	}
	messages := bufio.NewScanner(out)
	messages.Buffer(nil, plan.MaxBytes)
	for messages.Scan() {
		var m plan.Message
		switch err := json.Unmarshal(messages.Bytes(), &m); {
		case err != nil:
			return nil, line, errMalformed
		case m.Plan != nil:
			return m.Plan, line, nil
		case m.Refusal != nil:
			return nil, line, m.Refusal
		case m.Image != "":
			config, err := host.Config(m.Image)
			if err != nil {
				return nil, line, err
			}
			_ = in.Encode(config) // if it has gone, so has its output
		default:
			line = m.Line
			host.Begin(line)
		}
	}
	if errors.Is(messages.Err(), bufio.ErrTooLong) {
		return nil, line, &plan.Error{Message: fmt.Sprintf("its instructions and config take more than %d bytes", plan.MaxBytes)}
	}
	return nil, line, errSilent
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	const most = 512
	*h = append(*h, p[:min(len(p), most-len(*h))]...)
	return len(p), nil
}
