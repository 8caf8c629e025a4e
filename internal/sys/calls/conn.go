// Package calls carries typed calls and descriptors between two of Bulkhead's processes,
// in both directions and any number at once.
//
// Neither end trusts the other. Each message is bounded, and so are all the calls in
// progress together. Both ends are of one release, so the format has no version.
package calls

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
)

// A frame is a header, a method's name and JSON. The header has a kind, the length of the
// name, the call's number and the length of the JSON. Descriptors ride on its first byte.
const (
	headerSize = 14
	maxFiles   = 4
	// MaxMessage is over the largest policy.
	MaxMessage = 48 << 20
	// maxPending bounds the bytes of the calls in progress, each of which counts for callCost too.
	maxPending = 256 << 20
	callCost   = 8 << 10
)

// The kinds of frame.
const (
	kindCall byte = 1 + iota
	kindReply
	kindFailure
)

// ErrGone means that the other process has ended, or has broken the protocol.
var ErrGone = errors.New("the other process has gone")

type frame struct {
	kind   byte
	number uint64
	method string
	body   []byte
	files  []*os.File
}

// Conn is one end of a connection. It is safe for concurrent use.
type Conn struct {
	socket   *net.UnixConn
	table    Table
	ctx      context.Context // ends with the connection
	cancel   context.CancelCauseFunc
	handlers sync.WaitGroup
	pending  atomic.Int64

	sending sync.Mutex

	mu      sync.Mutex
	last    uint64
	waiting map[uint64]chan *frame
}

// Pair returns the two ends of a new socket.
func Pair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "calls"), os.NewFile(uintptr(fds[1]), "calls"), nil
}

// Open takes over socket, and answers the other end's calls from table. A handler that
// needs the connection finds it in its Request.
func Open(socket *os.File, table Table) (*Conn, error) {
	defer socket.Close()
	opened, err := net.FileConn(socket)
	if err != nil {
		return nil, err
	}
	stream, ok := opened.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("not a Unix socket"), opened.Close())
	}
	c := &Conn{socket: stream, table: table, waiting: map[uint64]chan *frame{}}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	c.handlers.Go(func() { c.end(c.dispatch()) })
	return c, nil
}

// Done is closed once the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.ctx.Done() }

// Close ends the connection, without waiting for its handlers.
func (c *Conn) Close() error {
	c.end(net.ErrClosed)
	return nil
}

// Wait waits for the end of the connection, and for its handlers.
func (c *Conn) Wait() { c.handlers.Wait() }

func (c *Conn) end(cause error) {
	c.cancel(fmt.Errorf("%w: %s", ErrGone, cause.Error()))
	_ = c.socket.Close() // it may be closed already
}

func (c *Conn) dispatch() error {
	for {
		f, err := c.receive()
		if err != nil {
			return err
		}
		if f.kind != kindCall {
			c.deliver(f)
			continue
		}
		cost := int64(callCost + len(f.body))
		if c.pending.Add(cost) > maxPending {
			CloseAll(f.files)
			return errors.New("it has too many calls in progress")
		}
		c.handlers.Go(func() {
			defer c.pending.Add(-cost)
			c.answer(f)
		})
	}
}

func (c *Conn) deliver(reply *frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	waiter := c.waiting[reply.number]
	if waiter == nil {
		CloseAll(reply.files) // its caller has given up
		return
	}
	delete(c.waiting, reply.number)
	waiter <- reply
}

func (c *Conn) answer(call *frame) {
	request := &Request{Context: c.ctx, Caller: c, Files: call.files}
	out, err := c.table.decodeAndRun(call.method, request, call.body)
	CloseAll(call.files)
	defer CloseAll(request.given)

	reply := &frame{kind: kindReply, number: call.number, files: request.given}
	if err == nil {
		reply.body, err = encode(out)
	}
	if err != nil {
		reply.kind, reply.files = kindFailure, nil
		reply.body, _ = json.Marshal(api.Describe(err)) // its types cannot fail
	}
	_ = c.send(reply) // if it fails, the connection has ended
}

func encode(message any) ([]byte, error) {
	body, err := json.Marshal(message)
	if len(body) > MaxMessage {
		return nil, fmt.Errorf("a message of %d bytes is %w of %d", len(body), api.ErrLimit, MaxMessage)
	}
	return body, err
}

func (c *Conn) call(ctx context.Context, method string, in any, files []*os.File, out result) ([]*os.File, error) {
	body, err := encode(in)
	if err != nil {
		return nil, err
	}
	number, replies := c.expect()
	defer c.abandon(number, replies)
	if err := c.send(&frame{kindCall, number, method, body, files}); err != nil {
		return nil, err
	}

	var reply *frame
	select {
	case reply = <-replies:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
	if err := c.decodeReply(reply, out); err != nil {
		CloseAll(reply.files)
		return nil, err
	}
	return reply.files, nil
}

func (c *Conn) decodeReply(reply *frame, out result) error {
	var failure api.Failure
	into := out.address()
	if reply.kind == kindFailure {
		into = &failure
	}
	if json.Unmarshal(reply.body, into) != nil {
		c.end(errors.New("it sent a malformed reply"))
		return context.Cause(c.ctx)
	}
	if reply.kind == kindFailure {
		return &failure
	}
	return nil
}

func (c *Conn) expect() (number uint64, replies chan *frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last++
	replies = make(chan *frame, 1)
	c.waiting[c.last] = replies
	return c.last, replies
}

func (c *Conn) abandon(number uint64, replies chan *frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.waiting, number)
	select {
	case late := <-replies:
		CloseAll(late.files)
	default:
	}
}

// CloseAll closes files that have not been written to.
func CloseAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
