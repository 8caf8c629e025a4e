package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// lastOutput is how long a command that has been killed at its deadline has to hand that over.
const lastOutput = 2 * time.Second

// startCommand reads a command and its input, and sends its output meanwhile.
func (s *Server) startCommand(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	request := wire.Frames(r.Body, nil)
	var in wire.Command
	if err := envd.ReadWhole(c.w, &in, func() (text []byte, err error) {
		err = request.Receive((*json.RawMessage)(&text))
		return text, err
	}); err != nil {
		return err
	}
	if in.Timeout < 0 || in.Timeout > api.MaxTimeout {
		return invalid("a command's timeout is from 0 to 100 years")
	}

	cmd := c.box.library.Command(context.Background(), "")
	cmd.Args, cmd.Env = protocol.Convert[string](in.Args), protocol.Convert[string](in.Env)
	cmd.Dir, cmd.User, cmd.Terminal = string(in.Dir), string(in.User), in.Terminal
	if in.Stdin && !in.Detach {
		input := newInput(c, request, end)
		defer input.close()
		cmd.Stdin = input
	} else if !hasEnded(request) {
		return invalid("the request has input, and its command takes none")
	}
	note := process.Note{Dir: cmd.Dir}
	if in.Timeout != 0 {
		note.Deadline = time.Now().Add(in.Timeout)
	}
	if in.Detach {
		cmd.KeepStdin, note.Stdin = in.Stdin, in.Stdin
		return s.startInBackground(c, cmd, note)
	}
	f, err := c.box.commands.Start(cmd, note)
	if err != nil {
		return c.box.blameGuest(err)
	}
	return s.follow(r.Context(), c, f)
}

// hasEnded reads a request to its end. Only then does the server notice a client that has gone.
func hasEnded(request *protocol.Conn) bool {
	n, _ := io.CopyN(io.Discard, request.Rest(), 1)
	return n == 0
}

// input is the rest of a request, as a command's standard input.
type input struct {
	control *http.ResponseController
	request *protocol.Conn
	body    io.Reader
	lost    func()
	closed  chan struct{}
	// reading keeps the request from being read after its handler has returned.
	reading sync.Mutex
}

// newInput calls lost if the request breaks off.
func newInput(c *call, request *protocol.Conn, lost func()) *input {
	if c.r.ProtoMajor == 1 {
		c.w.Header().Set("Connection", "close") // since some input may be left unread
	}
	return &input{control: http.NewResponseController(c.w), request: request, body: request.Body(), lost: lost, closed: make(chan struct{})}
}

func (in *input) Read(p []byte) (int, error) {
	n, err := in.read(p)
	if err == nil || errors.Is(err, io.EOF) {
		return n, err
	}
	// A client that goes has detached, which must come before any end of the input.
	in.lost()
	<-in.closed
	return n, io.EOF
}

func (in *input) read(p []byte) (int, error) {
	in.reading.Lock()
	defer in.reading.Unlock()
	select {
	case <-in.closed:
		return 0, io.EOF
	default:
	}
	n, err := in.body.Read(p)
	if err == io.EOF && !hasEnded(in.request) {
		err = protocol.ErrMalformed
	}
	return n, err
}

func (in *input) close() {
	close(in.closed)
	_ = in.control.SetReadDeadline(time.Now()) // if the connection has gone, so has any read
	in.reading.Lock()
	defer in.reading.Unlock()
	in.body = nil
}

func (s *Server) attachCommand(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	f, err := c.box.commands.Join(r.Context(), selectorOf(c))
	if err != nil {
		return c.box.blameGuest(err)
	}
	return s.follow(r.Context(), c, f)
}

// selectorOf leaves a PID that is no number to be refused as a missing one is.
func selectorOf(c *call) process.Selector {
	pid, _ := strconv.Atoi(c.r.PathValue("pid"))
	return process.Selector{PID: pid}
}

// follow sends a command's output, and how it ended.
func (s *Server) follow(ctx context.Context, c *call, f *process.Follower) error {
	defer f.Leave()
	deadline := process.ReadNote(f.Process()).Deadline
	if !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, max(time.Until(deadline), 0)+lastOutput)
		defer cancel()
	}
	c.w.Header().Set("Content-Type", wire.StreamType)
	frames := wire.Frames(nil, flushing{c.w})
	if err := frames.Send(wire.Progress{PID: f.Process().PID}); err != nil {
		return err
	}
	err := f.Follow(ctx, func(output process.Output) error {
		switch {
		case output.Data == nil:
			return frames.Send(wire.Progress{})
		case output.Stderr:
			return frames.SendData(protocol.Stderr, output.Data)
		}
		return frames.SendData(protocol.Data, output.Data)
	})

	exit, exited := errors.AsType[*api.ExitError](err)
	killed := exited && exit.Signal == syscall.SIGKILL || errors.Is(err, context.DeadlineExceeded)
	switch {
	case killed && !deadline.IsZero() && !time.Now().Before(deadline):
		err = fmt.Errorf("the command timed out: %w", context.DeadlineExceeded)
	case err == nil:
		return frames.Send(wire.Progress{Exit: &wire.Exit{}})
	case exited:
		return frames.Send(wire.Progress{Exit: &wire.Exit{Code: exit.Code, Signal: int(exit.Signal), OutOfMemory: exit.OutOfMemory}})
	case s.stopping.Err() != nil:
		err = refuse(http.StatusServiceUnavailable, "the daemon is stopping, and the command goes on")
	}
	_ = frames.Send(wire.Progress{Failure: &s.tell(c, c.box.blameGuest(err)).Failure}) // the client may have gone
	return err
}

type flushing struct{ http.ResponseWriter }

func (w flushing) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(w.ResponseWriter).Flush()
}

func (s *Server) withCommand(c *call, use func(*bulkhead.Process) error) (none, error) {
	p, err := c.box.commands.Find(c.ctx, selectorOf(c))
	if err == nil {
		err = use(p)
	}
	return none{}, c.box.blameGuest(err)
}

func (s *Server) signalCommand(c *call, in *wire.Signal) (none, error) {
	signal := unix.SignalNum(in.Name)
	if signal == 0 {
		return none{}, invalid("there is no signal %.40q", in.Name)
	}
	return s.withCommand(c, func(p *bulkhead.Process) error { return p.SignalGroup(c.ctx, signal) })
}

func (s *Server) killCommand(c *call, _ *none) (none, error) {
	return s.withCommand(c, func(p *bulkhead.Process) error {
		err := p.Kill(c.ctx)
		if !errors.Is(err, engine.ErrPaused) {
			return err
		}
		c.box.commands.KillAtResume(p)
		return nil
	})
}

func (s *Server) resizeCommand(c *call, in *api.TerminalSize) (none, error) {
	return s.withCommand(c, func(p *bulkhead.Process) error { return p.Resize(c.ctx, *in) })
}
