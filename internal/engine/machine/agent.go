package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
)

// Stream is the engine's end of a vsock connection.
type Stream struct {
	File    *os.File
	timeout time.Duration // of each read and write; zero for none
	// excused, if set, says whether the guest has a reason for its silence.
	excused func() bool
	uncount func() // nil for the one that the guest opens as it boots
}

func (s *Stream) Read(p []byte) (int, error) {
	for {
		if s.timeout != 0 {
			_ = s.File.SetReadDeadline(time.Now().Add(s.timeout)) // if closed, the read says so
		}
		if n, err := s.File.Read(p); !s.waitsOn(err) {
			return n, err
		}
	}
}

func (s *Stream) Write(p []byte) (written int, err error) {
	for {
		if s.timeout != 0 {
			_ = s.File.SetWriteDeadline(time.Now().Add(s.timeout)) // if closed, the write says so
		}
		n, err := s.File.Write(p[written:])
		written += n
		if !s.waitsOn(err) {
			return written, err
		}
	}
}

func (s *Stream) waitsOn(err error) bool {
	return s.excused != nil && s.timeout != 0 && errors.Is(err, os.ErrDeadlineExceeded) && s.excused()
}

// Close closes the stream.
func (s *Stream) Close() error {
	if s.uncount != nil {
		s.uncount()
	}
	return s.File.Close()
}

// Call is one request to the agent.
type Call struct {
	*protocol.Conn
	Stream  *Stream
	machine *Machine
	ctx     context.Context
	stop    func() bool
}

// Open sends a request. Until Release, the call is bound by ctx, and each read
// and write by the timeout, which starts afresh while excused, if set, returns true.
func (m *Machine) Open(ctx context.Context, r *protocol.Request, excused func() bool) (*Call, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	frame, err := protocol.AppendMessage(nil, r)
	if err != nil {
		return nil, err
	}
	uncount, err := m.streams.take(r.Op)
	if err != nil {
		return nil, err
	}
	ours, theirs, err := socketPair()
	if err != nil {
		uncount()
		return nil, err
	}
	c := &Call{Stream: &Stream{File: ours, timeout: m.host.Timeout, excused: excused, uncount: uncount}, machine: m, ctx: ctx}
	c.Conn, c.stop = protocol.NewConn(c.Stream), context.AfterFunc(ctx, func() { _ = ours.Close() })
	// What fits in the socket is there by the time that the guest accepts.
	early := min(len(frame), 32<<10)
	if _, err = ours.Write(frame[:early]); err == nil {
		err = m.send(&control.Message{Op: control.OpConnect, Files: control.Files{control.Stream: {theirs}}}, m.host.Timeout)
	}
	_ = unix.Close(theirs)
	if err == nil && early < len(frame) {
		_, err = c.Stream.Write(frame[early:])
	}
	if err != nil {
		_ = c.Close()
		return nil, c.Explain(err)
	}
	return c, nil
}

// Reply receives a reply, and returns its error.
func (c *Call) Reply() (*protocol.Reply, error) {
	reply := &protocol.Reply{}
	if err := c.Receive(reply); err != nil {
		return nil, c.Explain(err)
	}
	if reply.Error != nil {
		return nil, reply.Error
	}
	return reply, nil
}

// Release frees the call of its context and timeout, for a stream that lasts as
// long as its user likes.
func (c *Call) Release() error {
	if !c.stop() {
		return context.Cause(c.ctx)
	}
	c.ctx, c.Stream.timeout = context.Background(), 0
	return c.Stream.File.SetDeadline(time.Time{})
}

// AfterClose has f called when the call is closed. It must bear being called twice.
func (c *Call) AfterClose(f func()) {
	before := c.Stream.uncount
	c.Stream.uncount = func() {
		before()
		f()
	}
}

// Close ends the call.
func (c *Call) Close() error {
	c.stop()
	return c.Conn.Close()
}

// Explain replaces an error of the connection with its cause.
func (c *Call) Explain(err error) error {
	if err != nil && !errors.Is(err, io.EOF) && c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	return c.machine.Explain(err)
}

// Explain replaces an error of a connection to the agent with its cause.
func (m *Machine) Explain(err error) error {
	_, fromGuest := errors.AsType[*protocol.Error](err)
	switch {
	case fromGuest:
		return err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the guest's agent gave %w", api.ErrUnresponsive)
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		if _, cause := m.call(&control.Message{Op: control.OpPing}, m.snapshotTimeout()); cause != nil {
			return cause
		}
		return fmt.Errorf("the guest's agent dropped the connection: %w", io.ErrUnexpectedEOF)
	case err != nil && !errors.Is(err, io.EOF) && m.Err() != nil:
		return m.Err()
	}
	return err
}

// AgentVersion returns the version of the protocol that the guest's agent speaks.
func (m *Machine) AgentVersion() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.chain.Agent
}

// Ask makes a request that has one reply.
func (m *Machine) Ask(ctx context.Context, r *protocol.Request) (*protocol.Reply, error) {
	call, err := m.Open(ctx, r, nil)
	if err != nil {
		return nil, err
	}
	defer call.Close()
	return call.Reply()
}

func (m *Machine) identity() *protocol.Identity {
	seed := make([]byte, 32)
	_, _ = rand.Read(seed) // never fails
	return &protocol.Identity{Hostname: m.hostname, Seed: seed, UnixNano: time.Now().UnixNano(), CA: m.ca}
}

// freeze and thaw see their request through, whatever becomes of ctx: one that
// was abandoned could still arrive, after its opposite.
func (m *Machine) freeze(ctx context.Context) error {
	_, err := m.Ask(context.WithoutCancel(ctx), &protocol.Request{Op: protocol.OpFreeze})
	m.frozen = err == nil
	phase.End(ctx, "freeze")
	return err
}

func (m *Machine) thaw(ctx context.Context, renew bool, mount ...protocol.Volume) error {
	request := &protocol.Request{Op: protocol.OpThaw, Volumes: mount}
	if renew {
		request.Identity = m.identity()
	}
	m.frozen = false
	_, err := m.Ask(context.WithoutCancel(ctx), request)
	phase.End(ctx, "thaw")
	return err
}
