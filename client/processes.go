package client

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// ProcessInfo describes a command that is running, or has exited unseen.
type ProcessInfo struct {
	PID  int      `json:"pid"`
	Args []string `json:"args"`
	// Stdin means that it takes [Process.Input], as one with a Terminal does.
	Terminal bool      `json:"terminal,omitempty"`
	Stdin    bool      `json:"stdin,omitempty"`
	Started  time.Time `json:"started,omitzero"`
	Deadline time.Time `json:"deadline,omitzero"`
	// ExitCode is nil while it runs.
	ExitCode *int `json:"exit_code,omitempty"`
}

// Processes lists a sandbox's commands, oldest first.
func (c *Client) Processes(ctx context.Context, id string) ([]ProcessInfo, error) {
	return fetch[[]ProcessInfo](ctx, c, http.MethodGet, sandboxPath(id)+"/commands", nil)
}

// Process returns a handle for Signal, Kill, Resize and Input, without asking the daemon.
func (c *Client) Process(id string, pid int) *Process {
	return &Process{PID: pid, client: c, path: sandboxPath(id) + "/commands"}
}

// Background starts a command with nobody attached, and returns its PID. The guest keeps the last 256 KiB
// of its output. Its streams are not used, but with a Stdin it takes [Process.Input].
func (c *Client) Background(ctx context.Context, id string, cmd Command) (pid int, err error) {
	first, err := cmd.encode(true)
	if err != nil {
		return 0, err
	}
	response, err := c.send(ctx, http.MethodPost, sandboxPath(id)+"/commands", http.Header{"Content-Type": {wire.StreamType}}, bytes.NewReader(first))
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	var started wire.Progress
	err = wire.Frames(response.Body, nil).Receive(&started)
	return started.PID, err
}

// Logs writes what the guest has kept of a command's output, and with follow goes on until the command
// exits. It takes nothing away, so it can be called again.
func (c *Client) Logs(ctx context.Context, id string, pid int, follow bool, stdout, stderr io.Writer) error {
	p := c.newProcess(ctx, id, stdout, stderr)
	if _, err := p.follow(ctx, http.MethodGet, p.path+"/"+strconv.Itoa(pid)+"/log?follow="+strconv.FormatBool(follow), nil); err != nil {
		return err
	}
	return p.Wait()
}

// Input writes up to 1 MiB to a command that has a terminal, or that Background started with a Stdin. With last it
// then ends the input.
func (p *Process) Input(ctx context.Context, data []byte, last bool) error {
	header := http.Header{"Content-Type": {"application/octet-stream"}}
	response, err := p.client.send(ctx, http.MethodPut, p.route("/input?close="+strconv.FormatBool(last)), header, bytes.NewReader(data))
	if err != nil {
		return err
	}
	return receive(response, nil)
}
