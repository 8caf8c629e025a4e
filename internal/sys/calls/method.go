package calls

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
)

// None is the request or the reply of a method that has none.
type None struct{}

// Peer answers calls. It is a [*Conn], or a [Table] in this process.
type Peer interface {
	call(ctx context.Context, method string, in any, files []*os.File, out result) ([]*os.File, error)
}

// Method names a call, and gives the types of its request and its reply.
type Method[In, Out any] string

// Call makes a call that has no files. If ctx ends first, the other end may still act on it.
func (m Method[In, Out]) Call(ctx context.Context, peer Peer, in In) (Out, error) {
	out, _, err := m.Exchange(ctx, peer, in, 0)
	return out, err
}

// Exchange lends files to a call, and takes exactly want files from its reply.
func (m Method[In, Out]) Exchange(ctx context.Context, peer Peer, in In, want int, lend ...*os.File) (out Out, files []*os.File, err error) {
	files, err = peer.call(ctx, string(m), in, lend, slot[Out]{&out})
	if err == nil && len(files) != want {
		CloseAll(files)
		return out, nil, fmt.Errorf("the reply to %s has %d descriptors, not %d: %w", string(m), len(files), want, unix.EMFILE)
	}
	return out, files, err
}

// Handle has table answer the method with f.
func (m Method[In, Out]) Handle(table Table, f func(*Request, In) (Out, error)) {
	table[string(m)] = handler{
		run: func(r *Request, in any) (any, error) { return f(r, in.(In)) },
		decode: func(body []byte) (any, error) {
			var in In
			err := json.Unmarshal(body, &in)
			return in, err
		},
	}
}

// result is where a reply goes.
type result interface {
	address() any
	set(any)
}

type slot[T any] struct{ value *T }

func (s slot[T]) address() any { return s.value }
func (s slot[T]) set(v any)    { *s.value = v.(T) }

// Request is a call that is being answered.
type Request struct {
	// Context ends with the connection.
	Context context.Context
	// Caller takes calls in return. It is nil for a caller in this process.
	Caller *Conn
	// Files are lent until the handler returns.
	Files []*os.File

	given []*os.File
}

// Give hands files over with the reply. The handler must not use them again.
func (r *Request) Give(files ...*os.File) { r.given = append(r.given, files...) }

// Table holds the methods that one end answers. Fill it before its first use.
type Table map[string]handler

type handler struct {
	decode func(body []byte) (any, error)
	run    func(*Request, any) (any, error)
}

func (t Table) decodeAndRun(method string, r *Request, body []byte) (any, error) {
	h, known := t[method]
	if !known {
		return nil, fmt.Errorf("the call %.40q: %w; install all of Bulkhead from one release", method, errors.ErrUnsupported)
	}
	in, err := h.decode(body)
	if err != nil {
		return nil, fmt.Errorf("%w request for %s", api.ErrInvalid, method)
	}
	return h.run(r, in)
}

func (t Table) call(ctx context.Context, method string, in any, files []*os.File, out result) ([]*os.File, error) {
	request := &Request{Context: ctx, Files: files}
	reply, err := t[method].run(request, in)
	if err != nil {
		CloseAll(request.given)
		return nil, err
	}
	out.set(reply)
	return request.given, nil
}
