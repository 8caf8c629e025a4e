package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
)

const (
	// maxRoots are told to routers, of those that were used within rootLife.
	maxRoots = 256
	rootLife = time.Hour
)

// routing is what a router has said of a request. The zero value is for one that came straight to the daemon.
type routing struct {
	routed    bool
	role      string
	elsewhere fleet.Usage
}

type routingKey struct{}

func routingOf(ctx context.Context) routing {
	r, _ := ctx.Value(routingKey{}).(routing)
	return r
}

// withQuotaOf has a request that the daemon makes of itself count what a router said in another.
func withQuotaOf(ctx, routed context.Context) context.Context {
	return context.WithValue(ctx, routingKey{}, routing{elsewhere: routingOf(routed).elsewhere})
}

// misdirected says that nothing was done, and which worker to ask.
type misdirected struct{ worker string }

func (m misdirected) Error() string {
	if m.worker == fleet.Anyone {
		return "another worker of the fleet must serve this; ask a router"
	}
	return fmt.Sprintf("worker %s must serve this; ask a router", m.worker)
}

var errAskAnother = misdirected{fleet.Anyone}

// serveRouted returns the request as its client sent it, or nil if it has been answered.
func (w *worker) serveRouted(out http.ResponseWriter, r *http.Request) *http.Request {
	s, said := w.server, fleet.Strip(r.Header)
	how := routing{true, said.Get(fleet.HeaderRole), fleet.ParseUsage(said.Get(fleet.HeaderElsewhere))}
	id, resuming := strings.CutPrefix(r.URL.Path, fleet.ResumePath)
	own := said.Get(fleet.HeaderClient) == "" // the peer's, and no client's
	switch {
	case said.Get(fleet.HeaderFor) != w.Name, how.role == fleet.RoleAny && (s.engine.Draining() || !w.joined.Load()):
		s.respond(out, r, "peer", func(*call) error { return errAskAnother })
	case own && r.URL.Path == fleet.StatusPath:
		envd.WriteJSON(out, http.StatusOK, w.status())
	case own && resuming:
		s.respond(out, r, "peer", func(c *call) error {
			if err := w.resumeHere(c.seenThrough(), id); err != nil {
				return err
			}
			c.w.WriteHeader(http.StatusNoContent)
			return nil
		})
	default:
		r = r.WithContext(context.WithValue(r.Context(), routingKey{}, how))
		r.RemoteAddr = said.Get(fleet.HeaderClient)
		if said.Get(fleet.HeaderSecure) == "" {
			r.TLS = nil
		}
		return r
	}
	return nil
}

// proceed has a router send a body that it has held back. After it the request is this worker's to answer.
func (c *call) proceed() {
	if routingOf(c.ctx).routed && c.r.Header.Get("Expect") != "" {
		c.r.Header.Del("Expect")
		c.w.WriteHeader(http.StatusContinue)
	}
}

// found answers a request of [fleet.RoleFind].
func (c *call) found(id string) error {
	c.w.Header().Set(fleet.HeaderFound, id)
	c.w.WriteHeader(http.StatusNoContent)
	return errAnswered
}

// errAnswered stops a route that has written its response early.
var errAnswered = errors.New("answered")

// redirect marks a failure after which a router may ask another worker.
func (w *worker) redirect(c *call, err error) error {
	status := w.server.describeError(err).Status
	if c.box != nil && c.box.State() == api.Closed && c.box.Ending() == nil && status != http.StatusInternalServerError {
		err = errAskAnother // it has been resumed or recovered elsewhere
	}
	if to, ok := errors.AsType[misdirected](err); ok {
		c.w.Header().Set(fleet.HeaderTry, to.worker)
		return err
	}
	lacksRoom := status == http.StatusServiceUnavailable || errors.Is(err, api.ErrCPU)
	if lacksRoom && (c.creates || c.box != nil && c.box.Info().Remote) {
		c.w.Header().Set(fleet.HeaderRefused, "1")
	}
	return err
}

// counts reports whether a sandbox takes from its key's quota on this worker. Those in the remote
// store do on one.
func (w *worker) counts(b *sandbox) bool { return w == nil || !b.IsRemote() || w.isKeeper.Load() }

func (w *worker) load() (load, step float64) {
	config := &w.server.config.Engine
	var alive, memory int64
	for _, b := range w.server.all() {
		if state := b.State(); state == api.Running || state == api.Paused {
			alive, memory = alive+1, memory+b.load.memory
		}
	}
	// With no limit, the count at least tells workers apart.
	most := float64(cmp.Or(config.MaxSandboxes, 1<<20))
	load, step = max(float64(alive)/most, w.server.engine.MemoryPressure()), 1/most
	if config.MaxMemory != 0 {
		load = max(load, float64(memory)/float64(config.MaxMemory))
	}
	if alive > 0 {
		step = max(step, load/float64(alive))
	}
	return load, step
}

func (w *worker) usage(keep func(owner string) bool) map[string]fleet.Usage {
	all := map[string]fleet.Usage{}
	for _, b := range w.server.all() {
		if keep(b.owner) && w.counts(b) {
			total := all[b.owner]
			total.Add(fleet.Usage{Sandboxes: 1, CPUs: b.load.cpus, Memory: b.load.memory, Disk: b.load.disk})
			all[b.owner] = total
		}
	}
	return all
}

func (w *worker) status() fleet.Status {
	status := fleet.Status{Draining: w.server.engine.Draining() || !w.joined.Load(), Gone: w.gone.Load(), Usage: w.usage(func(string) bool { return true })}
	status.Load, status.Step = w.load()
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.roots, func(_ string, used time.Time) bool { return time.Since(used) > rootLife })
	status.Roots = slices.Collect(maps.Keys(w.roots))
	return status
}

// report is for [fleet.HeaderReport].
func (w *worker) report(key string) string {
	load, _ := w.load()
	return fmt.Sprint(load, " ", w.usage(func(owner string) bool { return owner == key })[key])
}

// noteRoot takes nil.
func (w *worker) noteRoot(key, name string) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.roots[fleet.RootTag(key, name)] = time.Now()
	if len(w.roots) > maxRoots {
		delete(w.roots, slices.MinFunc(slices.Collect(maps.Keys(w.roots)), func(a, b string) int { return w.roots[a].Compare(w.roots[b]) }))
	}
}
