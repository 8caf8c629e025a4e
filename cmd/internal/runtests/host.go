package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/bulkhead-vm/bulkhead/emulate"
)

// errHostLost is the only failure that may earn a job another try.
var errHostLost = errors.New("the host has died or stopped its clock")

// startPatience allows for the download of a host's kernel.
const startPatience = 15 * time.Minute

// host is the near end of a worker.
type host struct {
	place    place
	silence  time.Duration
	cmd      *exec.Cmd
	requests io.WriteCloser
	messages chan message // closed when the worker's output ends
}

// startHost runs a command that leads to a worker, and waits for its first beat.
func startHost(ctx context.Context, where place, silence time.Duration, args []string) (*host, error) {
	h := &host{place: where, silence: silence, cmd: exec.Command(args[0], args[1:]...), messages: make(chan message)}
	h.cmd.Stderr = os.Stderr
	var err error
	if h.requests, err = h.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	out, err := h.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := h.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(h.messages)
		for decoder := json.NewDecoder(out); ; {
			var m message
			if decoder.Decode(&m) != nil {
				return
			}
			h.messages <- m
		}
	}()
	if _, err := h.receive(ctx, max(silence, startPatience)); err != nil {
		return nil, err
	}
	return h, nil
}

// execute returns a request's exit status. After an error the host is closed.
func (h *host) execute(ctx context.Context, r request, output io.Writer) (int, error) {
	_ = json.NewEncoder(h.requests).Encode(r) // if the host is gone, receive says how
	for {
		m, err := h.receive(ctx, h.silence)
		if err != nil {
			return 0, err
		}
		if m.Status != nil {
			return *m.Status, nil
		}
		_, _ = output.Write(m.Output) // it is kept in memory
	}
}

// receive closes the host if it fails.
func (h *host) receive(ctx context.Context, patience time.Duration) (message, error) {
	select {
	case m, ok := <-h.messages:
		if ok {
			return m, nil
		}
		h.close()
		if h.cmd.ProcessState.ExitCode() == emulate.StatusFailed {
			return m, errHostLost
		}
		return m, fmt.Errorf("the worker ended: %v", h.cmd.ProcessState)
	case <-time.After(patience):
		h.close()
		return message{}, errHostLost
	case <-ctx.Done():
		h.close()
		return message{}, context.Cause(ctx)
	}
}

// close cuts an emulated host's power, since it keeps nothing. Root's worker on this
// machine ends with its input.
func (h *host) close() {
	_ = h.requests.Close()
	// The output ends only as the emulator exits, so this cannot change a status that receive reads.
	if h.place.kind == emulated {
		_ = h.cmd.Process.Kill()
	}
	for range h.messages {
	}
	_ = h.cmd.Wait()
}
