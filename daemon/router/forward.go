package router

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	// smallBody is the most that is read ahead, so that a request can be sent again. Of a larger
	// body nothing is read until a worker has asked for it.
	smallBody = 64 << 10
	bodyTime  = time.Minute

	// maxRefusals is how many workers may refuse a request before its client hears of that.
	maxRefusals = 3
	// quickTries are made with no wait between them.
	quickTries  = 4
	longestWait = time.Second
)

// plan says where a request goes.
type plan struct {
	role string
	// first is tried before any that choose gives. It may be nil.
	first *fleet.Peer
	// choose returns nil if no worker will do for now.
	choose func(refused []*fleet.Peer) *fleet.Peer
	// sending, if set, is told of each try, and then of its end.
	sending func(*fleet.Peer) (done func())
	// served, if set, is told who answered.
	served func(*fleet.Peer, *http.Response)
}

// buffer reads the body if its length is known and within limit.
func (c *call) buffer(limit int64) error {
	if c.buffered || c.r.ContentLength < 0 || c.r.ContentLength > limit {
		return nil
	}
	c.buffered = true
	if c.r.ContentLength == 0 {
		return nil
	}
	control := http.NewResponseController(c.w)
	_ = control.SetReadDeadline(time.Now().Add(bodyTime)) // if the connection has gone, the read says so
	c.body = make([]byte, c.r.ContentLength)
	if _, err := io.ReadFull(c.r.Body, c.body); err != nil {
		return refuse(http.StatusBadRequest, api.ErrInvalid, "read the request: %v", err)
	}
	_, _ = io.Copy(io.Discard, c.r.Body) // so that the server sees its end
	_ = control.SetReadDeadline(time.Time{})
	return nil
}

// address completes a request that is for a worker.
func (c *call) address(out *http.Request, role string) {
	out.Header.Set(fleet.HeaderClient, c.r.RemoteAddr)
	if c.r.TLS != nil {
		out.Header.Set(fleet.HeaderSecure, "1")
	}
	if role != "" {
		out.Header.Set(fleet.HeaderRole, role)
	}
	out.Header.Del("Expect")
}

type buffers struct{ sync.Pool }

func (b *buffers) Get() []byte {
	if spare, ok := b.Pool.Get().(*[]byte); ok {
		return *spare
	}
	return make([]byte, 32<<10)
}

func (b *buffers) Put(spare []byte) { b.Pool.Put(&spare) }

var (
	copyBuffers buffers
	// quiet keeps a guest from filling the log.
	quiet = log.New(io.Discard, "", 0)
)

// forward passes a request, a stream or an upgraded connection on.
func (rt *Router) forward(c *call, p plan) (err error) {
	if err := c.buffer(smallBody); err != nil {
		return err
	}
	if !c.buffered {
		_ = http.NewResponseController(c.w).EnableFullDuplex() // HTTP/2 needs no telling
		if c.r.ProtoMajor == 1 {
			c.w.Header().Set("Connection", "close") // since some of it may be left unread
		}
	}
	proxy := httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			if proto := r.In.Header["X-Forwarded-Proto"]; proto != nil {
				r.Out.Header["X-Forwarded-Proto"] = proto
			}
			c.address(r.Out, p.role)
		},
		Transport: &exchange{rt: rt, c: c, plan: p},
		ModifyResponse: func(response *http.Response) error {
			c.status = response.StatusCode
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) { err = failure },
		BufferPool:   &copyBuffers, ErrorLog: quiet,
	}
	if c.kind == "ingress" {
		proxy.FlushInterval = -1 // a guest's answer may come in pieces, though its length is known
	}
	proxy.ServeHTTP(c.w, c.r)
	return err
}

// exchange tries workers until one answers. It tries again after a refusal, and after a silence only
// if the request changes nothing.
type exchange struct {
	rt *Router
	c  *call
	plan
	// touched is set once any of a body that is not buffered has been read.
	touched atomic.Bool
	refused []*fleet.Peer
	refusal *http.Response // the latest
}

type watchedBody struct {
	io.Reader
	touched *atomic.Bool
}

func (b watchedBody) Read(p []byte) (int, error) {
	b.touched.Store(true)
	return b.Reader.Read(p)
}

func (watchedBody) Close() error { return nil }

var errMoved = refuse(http.StatusServiceUnavailable, api.ErrDraining, "the sandbox moved to another worker as the request began; send it again")

func (x *exchange) RoundTrip(out *http.Request) (*http.Response, error) {
	ctx, began := out.Context(), time.Now()
	// The proxy would pass a worker's "100 Continue" to a client that never asked for one, which Node refuses.
	httptrace.ContextClientTrace(ctx).Got1xxResponse = nil
	target, wait := x.first, 10*time.Millisecond
	for try := 1; ; try++ {
		if !target.Serves() {
			target = x.choose(x.refused)
		}
		if target == nil && x.refusal != nil {
			return x.refusal, nil
		}
		if target != nil {
			response, next, err := x.try(out, target)
			if response != nil || err != nil {
				return response, err
			}
			target = next
		}
		if x.touched.Load() {
			return nil, errMoved
		}
		if try < quickTries {
			continue
		}
		if time.Since(began) > x.rt.config.Hold {
			x.rt.meters.retries.WithLabelValues("gave_up").Inc()
			return nil, refuse(http.StatusServiceUnavailable, api.ErrHost, "no worker could serve the request in %v; nothing was done, so try again", x.rt.config.Hold)
		}
		if try == quickTries {
			x.rt.meters.held.Inc()
			defer x.rt.meters.held.Dec()
		}
		if !fleet.Sleep(ctx, wait) {
			return nil, context.Cause(ctx)
		}
		wait = min(2*wait, longestWait)
	}
}

// try returns neither a response nor an error if another worker is to be asked, which is next or any.
func (x *exchange) try(out *http.Request, target *fleet.Peer) (_ *http.Response, next *fleet.Peer, err error) {
	c, again := x.c, x.rt.meters.retries
	out = out.WithContext(out.Context())
	out.Header = out.Header.Clone()
	if len(c.body) > 0 {
		out.Body = io.NopCloser(bytes.NewReader(c.body))
	} else if !c.buffered {
		out.Body = watchedBody{c.r.Body, &x.touched}
		out.Header.Set("Expect", "100-continue")
	}
	if c.key != "" && out.Method != http.MethodGet && c.kind != "ingress" {
		out.Header.Set(fleet.HeaderElsewhere, x.rt.elsewhere(c.key, target).String())
	}
	if x.sending != nil {
		defer x.sending(target)()
	}

	response, err := target.Do(out)
	changesNothing := out.Method == http.MethodGet && c.kind != "ingress"
	if errors.Is(err, fleet.ErrUnsent) || err != nil && changesNothing && out.Context().Err() == nil {
		again.WithLabelValues("unreachable").Inc()
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	said := fleet.Strip(response.Header)
	target.Hear(c.key, said.Get(fleet.HeaderReport))
	switch {
	case said.Get(fleet.HeaderTry) != "":
		again.WithLabelValues("misdirected").Inc()
		discard(response)
		return nil, x.rt.peers.Get(said.Get(fleet.HeaderTry)), nil
	case said.Get(fleet.HeaderRefused) != "" && c.buffered && len(x.refused) < maxRefusals-1:
		again.WithLabelValues("refused").Inc()
		text, _ := io.ReadAll(io.LimitReader(response.Body, smallBody)) // at worst its words are cut
		discard(response)
		response.Body = io.NopCloser(bytes.NewReader(text))
		x.refused, x.refusal = append(x.refused, target), response
		return nil, nil, nil
	}
	if x.served != nil {
		x.served(target, response)
	}
	return response, nil, nil
}

// discard reads enough for the connection to be used again.
func discard(response *http.Response) {
	_, _ = io.CopyN(io.Discard, response.Body, smallBody)
	_ = response.Body.Close()
}

func (rt *Router) anyWorker(refused []*fleet.Peer) *fleet.Peer { return rt.peers.Choose("", refused) }

func (rt *Router) byHash(key string) func([]*fleet.Peer) *fleet.Peer {
	return func(refused []*fleet.Peer) *fleet.Peer { return rt.peers.ByHash(key, refused) }
}

// toAny takes the routes of envd too, whose sandbox is in a header.
func (rt *Router) toAny(c *call) error {
	if id, _ := fleet.Addressee(c.r, rt.config.Domain); id != "" {
		return rt.forwardTo(c, id)
	}
	if c.r.URL.Path == "/files" && c.r.URL.Query().Has("signature") {
		return rt.toSigned(c)
	}
	return rt.forward(c, plan{role: fleet.RoleAny, choose: rt.anyWorker})
}

// toBuilder keeps a template's uploads and its build on one worker, and a key's builds near their cache.
func (rt *Router) toBuilder(c *call) error {
	return rt.forward(c, plan{choose: rt.byHash(c.key + " " + c.r.PathValue("name"))})
}

func (rt *Router) toUpload(c *call) error {
	return rt.forward(c, plan{first: rt.peers.Get(c.r.URL.Query().Get("worker")), choose: rt.anyWorker})
}

// toSession leaves any worker to say that a session is gone, if its own has.
func (rt *Router) toSession(c *call) error {
	worker := fleet.Birthplace(c.r.Header.Get(wire.HeaderSession))
	p := plan{first: rt.peers.Get(worker), choose: rt.anyWorker}
	if worker == "" {
		p.role = fleet.RoleAny
	}
	return rt.forward(c, p)
}
