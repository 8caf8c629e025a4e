// Package envd serves, on the host, the API that E2B's guests serve from a program
// of that name: processes, terminals, files and watches. The work is done by a
// sandbox's own agent. Callers have been authorised already, but neither their
// requests nor the guest's answers are trusted.
package envd

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"mime"
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
)

const (
	// Version is the release of envd whose API this follows. The SDKs go by it.
	Version = "0.6.4"
	// Port is the guest port that the SDKs address this API to.
	Port = 49983

	// bodyTime is how long a client may take over a JSON request.
	bodyTime = time.Minute

	loggerProcess, loggerFiles = "process", "filesystem"
)

// Guest holds what the API remembers of one sandbox between requests.
type Guest struct {
	box      *bulkhead.Sandbox
	commands *process.Table
	template string
	// Log has what was done through this API, and what the daemon adds.
	Log Log

	preparing chan struct{} // holds a value while the guest is being prepared
	prepared  atomic.Pointer[bool]

	mu       sync.Mutex
	watchers map[string]*poller
}

// New returns the API of box, which was made from template.
func New(box *bulkhead.Sandbox, commands *process.Table, template string) *Guest {
	return &Guest{box: box, commands: commands, template: template, preparing: make(chan struct{}, 1), watchers: map[string]*poller{}}
}

// Variables returns those that tell a program which sandbox it is in, as NAME=VALUE.
func (g *Guest) Variables() []string {
	return []string{"E2B_SANDBOX=true", "E2B_SANDBOX_ID=" + g.box.ID(), "E2B_TEMPLATE_ID=" + g.template}
}

// Reset forgets a guest whose connections have been cut, and its watches.
func (g *Guest) Reset() {
	g.prepared.Store(nil)
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, p := range g.watchers {
		p.stop()
	}
	clear(g.watchers)
}

// Route is one call of the API. Serve writes the whole response, and returns the
// failure, if any, for the log.
type Route struct {
	openapi.Operation
	Serve func(*Guest, http.ResponseWriter, *http.Request) error
}

// WaitsOutPause reports whether the call carries a process's input, which must not be lost.
func (r *Route) WaitsOutPause() bool {
	return strings.HasSuffix(r.Path, "Input") || strings.HasSuffix(r.Path, "/CloseStdin")
}

// Routes returns the API.
func Routes() []Route {
	const commands, files = "/process.Process/", "/filesystem.Filesystem/"
	return append([]Route{
		streaming(commands+"Start", "Start a process, and follow it", (*Guest).start),
		streaming(commands+"Connect", "Follow a process", (*Guest).connect),
		unary(commands+"List", "List the running processes", (*Guest).listProcesses),
		unary(commands+"Update", "Resize a terminal", (*Guest).resize),
		unary(commands+"SendInput", "Write to a process", (*Guest).sendInput),
		unary(commands+"CloseStdin", "End a process's input", (*Guest).closeInput),
		unary(commands+"SendSignal", "Signal a process", (*Guest).signal),
		stream[rpc.InputEvent, rpc.Empty](commands+"StreamInput", "Write a stream to a process", (*Guest).streamInput),
		unary(files+"Stat", "Describe a file", (*Guest).stat),
		unary(files+"MakeDir", "Make a folder and its parents", (*Guest).makeDir),
		unary(files+"Move", "Rename a file", (*Guest).move),
		unary(files+"ListDir", "List a folder", (*Guest).listDir),
		unary(files+"Remove", "Remove a file or a tree", (*Guest).remove),
		streaming(files+"WatchDir", "Follow the changes in a folder", (*Guest).watch),
		unary(files+"CreateWatcher", "Start a watch to poll", (*Guest).createWatcher),
		unary(files+"GetWatcherEvents", "Poll a watch", (*Guest).pollWatcher),
		unary(files+"RemoveWatcher", "End a polled watch", (*Guest).removeWatcher),
	}, transferRoutes()...)
}

func operation[In, Out any](path, summary, media string) openapi.Operation {
	return openapi.Operation{
		Method: http.MethodPost, Path: path, Summary: summary, Status: http.StatusOK,
		Request:  openapi.Body{Media: media, Type: reflect.TypeFor[In]()},
		Response: openapi.Body{Media: media, Type: reflect.TypeFor[Out]()},
	}
}

// begin checks a call's headers, and applies its timeout.
func begin(r *http.Request, media string) (context.Context, context.CancelFunc, error) {
	if given, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); given != media {
		return nil, nil, rpc.Errorf(rpc.InvalidArgument, "the content type %.100q is not supported; use %s", given, media)
	}
	text := r.Header.Get("Connect-Timeout-Ms")
	if text == "" {
		return r.Context(), func() {}, nil
	}
	ms, err := strconv.ParseUint(text, 10, 34) // Connect allows ten digits
	if err != nil {
		return nil, nil, rpc.Errorf(rpc.InvalidArgument, "Connect-Timeout-Ms is not a number of milliseconds")
	}
	ctx, cancel := context.WithTimeout(r.Context(), time.Duration(ms)*time.Millisecond)
	return ctx, cancel, nil
}

// ReadRequest decodes a JSON body, within limits of size and time.
func ReadRequest(w http.ResponseWriter, r *http.Request, request any) error {
	return ReadWhole(w, request, func() ([]byte, error) { return io.ReadAll(http.MaxBytesReader(w, r.Body, rpc.MaxMessage)) })
}

// ReadWhole decodes what read returns, within a limit of time.
func ReadWhole(w http.ResponseWriter, request any, read func() ([]byte, error)) error {
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(bodyTime)) // if the connection has gone, the read says so
	data, err := read()
	if _, large := errors.AsType[*http.MaxBytesError](err); large || errors.As(err, new(*rpc.Error)) {
		return err
	} else if err != nil {
		return rpc.Errorf(rpc.InvalidArgument, "read the request: %v", err)
	}
	_ = control.SetReadDeadline(time.Time{})
	return rpc.Decode(data, request)
}

// WriteJSON writes a whole response.
func WriteJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", openapi.JSON)
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has gone
}

func unary[In, Out any](path, summary string, f func(*Guest, context.Context, *http.Request, *In) (Out, error)) Route {
	call := func(g *Guest, w http.ResponseWriter, r *http.Request) (out Out, err error) {
		ctx, cancel, err := begin(r, openapi.JSON)
		if err != nil {
			return out, err
		}
		defer cancel()
		var in In
		if err := ReadRequest(w, r, &in); err != nil {
			return out, err
		}
		return f(g, ctx, r, &in)
	}
	return Route{operation[In, Out](path, summary, openapi.JSON), func(g *Guest, w http.ResponseWriter, r *http.Request) error {
		out, err := call(g, w, r)
		if failure := g.classify(err); failure != nil {
			WriteJSON(w, failure.Code.Status(), failure)
		} else {
			WriteJSON(w, http.StatusOK, out)
		}
		return err
	}}
}

func stream[In, Out any](path, summary string, f func(*Guest, context.Context, http.ResponseWriter, *http.Request) error) Route {
	return Route{operation[In, Out](path, summary, rpc.StreamType), func(g *Guest, w http.ResponseWriter, r *http.Request) error {
		w.Header().Set("Content-Type", rpc.StreamType)
		ctx, cancel, err := begin(r, rpc.StreamType)
		if err == nil {
			defer cancel()
			err = f(g, ctx, w, r)
		}
		_ = rpc.End(w, g.classify(err)) // the client has gone
		return err
	}}
}

// streaming makes a route that takes one message and sends many.
func streaming[In, Out any](path, summary string, f func(*Guest, context.Context, *http.Request, *In, func(Out) error) error) Route {
	return stream[In, Out](path, summary, func(g *Guest, ctx context.Context, w http.ResponseWriter, r *http.Request) error {
		var in In
		err := ReadWhole(w, &in, func() ([]byte, error) {
			data, err := rpc.Read(r.Body)
			if err == nil {
				// The server notices a lost client only once the body has been read to its end.
				if n, _ := io.CopyN(io.Discard, r.Body, 1); n > 0 {
					err = errors.New("it has more than one message")
				}
			}
			return data, err
		})
		if err != nil {
			return err
		}
		control := http.NewResponseController(w)
		return f(g, ctx, r, &in, func(out Out) error {
			if err := rpc.Write(w, out); err != nil {
				return err
			}
			return control.Flush()
		})
	})
}

// Gone words the failure of a call to a sandbox that is not running. The SDKs
// look for "was not found".
func Gone(why string) string { return "a running sandbox was not found: " + why }

func (g *Guest) classify(err error) *rpc.Error {
	if err == nil {
		return nil
	}
	if failure, ok := errors.AsType[*rpc.Error](err); ok {
		return failure
	}
	failure := &rpc.Error{Code: rpc.Internal, Message: err.Error()}
	is := func(targets ...error) bool {
		for _, target := range targets {
			if errors.Is(err, target) {
				return true
			}
		}
		return false
	}
	switch {
	case is(context.DeadlineExceeded, bulkhead.ErrUnresponsive):
		failure.Code = rpc.DeadlineExceeded
	case is(bulkhead.ErrCommandNotFound):
		failure.Code, failure.Reason = rpc.InvalidArgument, rpc.ReasonCommandNotFound
	case is(bulkhead.ErrCannotRun):
		failure.Code, failure.Reason = rpc.InvalidArgument, rpc.ReasonCannotRun
	case g.box.Err() != nil:
		// These are the SDKs' words for a call that the sandbox's end has cut short.
		failure.Code, failure.Message = rpc.Unavailable, Gone("the sandbox was killed or reached its end of life: "+failure.Message)
	case is(bulkhead.ErrState):
		failure.Code, failure.Message = rpc.Unavailable, Gone(failure.Message)
	case is(context.Canceled):
		failure.Code, failure.Message = rpc.Unavailable, "the daemon is stopping, or the request was cancelled"
	case is(fs.ErrNotExist, bulkhead.ErrNotFound):
		failure.Code = rpc.NotFound
	case is(fs.ErrExist):
		failure.Code = rpc.AlreadyExists
	case is(fs.ErrPermission, syscall.EROFS):
		failure.Code = rpc.PermissionDenied
	case is(fs.ErrInvalid, bulkhead.ErrInvalid, syscall.EINVAL, syscall.EISDIR, syscall.ENOTDIR, syscall.ENAMETOOLONG, syscall.ELOOP, syscall.EXDEV):
		failure.Code = rpc.InvalidArgument
	case is(syscall.EPIPE, syscall.ENOTTY, bulkhead.ErrRootChanged):
		failure.Code = rpc.FailedPrecondition
	case is(syscall.ENOSPC, bulkhead.ErrLimit) || errors.As(err, new(*http.MaxBytesError)):
		failure.Code = rpc.ResourceExhausted
	}
	return failure
}
