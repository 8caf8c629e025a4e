package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// guest is a running machine of any VMM's.
type guest interface {
	// run runs a command to its end. stdin may be nil.
	run(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error
}

// sandbox is a guest by way of Bulkhead's public API.
type sandbox struct{ *bulkhead.Sandbox }

func (b sandbox) run(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	var log bytes.Buffer
	cmd := b.Command(ctx, args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, &log
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w: %.300q", args[0], err, &log)
	}
	return nil
}

// agent is a guest by way of the agent's protocol. It sends a request on a new stream.
type agent func(context.Context, *protocol.Request) (*protocol.Conn, error)

func (a agent) run(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	conn, err := a(ctx, &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{Args: protocol.Convert[protocol.Text](args), Stdin: stdin != nil}})
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if stdin != nil {
		go func() { _, _ = conn.SendAll(stdin) }() // a failure shows on the way back
	}
	var reply protocol.Reply
	if err = conn.Receive(&reply); reply.Error != nil {
		return reply.Error
	}
	var log bytes.Buffer
	if err == nil {
		reply.Exit, err = conn.ReceiveOutput(func(kind protocol.Kind, data []byte) (err error) {
			if kind == protocol.Stderr {
				_, err = log.Write(data)
			} else {
				_, err = stdout.Write(data)
			}
			return err
		})
	}
	if err == nil && *reply.Exit != (protocol.Exit{}) {
		return fmt.Errorf("%s ended with %+v: %.300q", args[0], *reply.Exit, &log)
	}
	return cmp.Or(context.Cause(ctx), err)
}

const greeting = "ready"

var echo = []string{"/echo", greeting}

// firstOutput notes when it is first written to.
type firstOutput struct {
	at   time.Time
	text []byte
}

func (w *firstOutput) Write(p []byte) (int, error) {
	if w.at.IsZero() {
		w.at = time.Now()
	}
	w.text = append(w.text, p...)
	return len(p), nil
}

// greet runs a command that prints the greeting, and returns when that arrived.
func greet(ctx context.Context, g guest, command []string) (time.Time, error) {
	var out firstOutput
	err := g.run(ctx, nil, &out, command...)
	if err == nil && string(out.text) != greeting+"\n" {
		err = fmt.Errorf("%s printed %.100q", command[0], out.text)
	}
	return out.at, err
}

// worker is a process that stays in a guest and does the tasks of package work, so
// that no figure includes its start.
type worker struct {
	in     io.WriteCloser
	out    io.Reader
	buffer []byte
}

func (s *session) startWorker(g guest) *worker {
	stdin, in := io.Pipe()
	out, stdout := io.Pipe()
	go func() {
		err := cmp.Or(g.run(s.ctx, stdin, stdout, "/load"), errors.New("the worker has ended"))
		_, _ = stdin.CloseWithError(err), stdout.CloseWithError(err) // these never fail
	}()
	s.cleanup.Close(in)
	return &worker{in, out, make([]byte, mib)}
}

// task returns a function that has the worker do one.
func (w *worker) task(name string, n int, arg string) func() error {
	return func() error {
		_, err := fmt.Fprintln(w.in, name, n, arg)
		for i := 0; err == nil && i < n && name == "drain"; i++ {
			_, err = w.in.Write(w.buffer)
		}
		for i := 0; err == nil && i < n && name == "send"; i++ {
			_, err = io.ReadFull(w.out, w.buffer)
		}
		if err == nil {
			_, err = io.ReadFull(w.out, w.buffer[:1])
		}
		return err
	}
}
