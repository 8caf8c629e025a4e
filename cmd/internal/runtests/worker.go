package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	workerArg = "worker"
	beatEvery = 10 * time.Second
)

// request is a command for a worker, which gets them on its standard input.
type request struct {
	Dir  string
	Args []string
	Env  []string // added to the worker's own
	// TimerSlack is how late the timers of the command and its descendants may fire. Zero keeps the worker's.
	TimerSlack time.Duration
}

// message is what a worker writes. An empty one is a beat, which shows that the host's clock runs.
type message struct {
	Output []byte `json:",omitempty"`
	// Status ends the answer to a request.
	Status *int `json:",omitempty"`
}

// execute runs the command to its end, and returns its exit status.
func (r request) execute(ctx context.Context, output io.Writer) int {
	cmd := exec.CommandContext(ctx, r.Args[0], r.Args[1:]...)
	cmd.Dir = r.Dir
	cmd.Env = append(cmd.Environ(), r.Env...)
	cmd.Stdout, cmd.Stderr = output, output
	// A group lets an interruption reach what the test has started.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	// A process that the test leaves behind may hold the output open.
	cmd.WaitDelay = 5 * time.Second
	// A child inherits the slack of the thread that starts it. Zero sets the default again.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(r.TimerSlack), 0, 0, 0) // it only saves time
	err := cmd.Run()
	if cmd.ProcessState == nil || !cmd.ProcessState.Exited() {
		fmt.Fprintln(output, err)
	}
	return cmd.ProcessState.ExitCode()
}

// sender writes messages from several goroutines.
type sender struct {
	mu      sync.Mutex
	encoder *json.Encoder
}

func (s *sender) send(m message) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.encoder.Encode(m)
}

func (s *sender) Write(p []byte) (int, error) { return len(p), s.send(message{Output: p}) }

// work runs requests one at a time, until its input ends. It starts no other process,
// since some tests count the host's.
func work(in io.Reader, out io.Writer, beat time.Duration) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	s := &sender{encoder: json.NewEncoder(out)}
	go func() {
		for s.send(message{}) == nil {
			select {
			case <-time.After(beat):
			case <-ctx.Done():
				return
			}
		}
	}()

	// The input is read during a test too, since its end is how an ordinary user stops root's worker.
	requests := make(chan request)
	go func() {
		defer close(requests)
		defer cancel()
		for decoder := json.NewDecoder(in); ; {
			var r request
			if decoder.Decode(&r) != nil {
				return
			}
			requests <- r
		}
	}()
	for r := range requests {
		status := r.execute(ctx, s)
		if err := s.send(message{Status: &status}); err != nil {
			return err
		}
	}
	return nil
}
