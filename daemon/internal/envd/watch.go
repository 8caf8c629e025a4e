package envd

import (
	"context"
	"crypto/rand"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

const (
	maxWatchers = 64
	// maxUnpolled bounds the bytes of changes that wait for a poll.
	maxUnpolled = 4 << 20
	// changeSize is about what a change takes besides its names.
	changeSize = 256
)

var errNoWatcher = rpc.Errorf(rpc.NotFound, "there is no such watcher; one ends when its sandbox is suspended or the daemon restarts")

// changes is a watch that lasts until its context ends.
type changes struct {
	*bulkhead.Watcher
	files       *files
	dir         string
	withEntries bool
}

func (g *Guest) openWatch(ctx context.Context, r *http.Request, in *rpc.Watch) (*changes, error) {
	f := g.files(ctx, r)
	dir, err := f.resolve(in.Path)
	if err != nil {
		return nil, err
	}
	watcher, err := f.Watch(dir, in.Recursive)
	if err != nil {
		return nil, err
	}
	return &changes{watcher, f, dir, in.IncludeEntry}, nil
}

// next waits for a change, or for a mark.
func (c *changes) next() (change *rpc.Change, isMark bool, err error) {
	seen, err := c.Next()
	if err != nil || seen.Kind == protocol.EventMark {
		return nil, err == nil, err
	}
	change = &rpc.Change{Name: seen.Name, Type: "EVENT_TYPE_" + strings.ToUpper(seen.Kind)}
	if c.withEntries && seen.Kind != "remove" && seen.Kind != "rename" {
		if now, err := c.files.entry(path.Join(c.dir, seen.Name)); err == nil {
			change.Entry = &now.Entry
		}
	}
	return change, false, nil
}

func (g *Guest) watch(ctx context.Context, r *http.Request, in *rpc.Watch, send func(rpc.WatchEvent) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	source, err := g.openWatch(ctx, r, in)
	if err != nil {
		return err
	}
	found := make(chan *rpc.Change)
	go func() {
		for ctx.Err() == nil {
			change, isMark, err := source.next()
			if isMark {
				err = engine.ErrMalformed // none was asked for
			}
			if err != nil {
				cancel(err)
				return
			}
			select {
			case found <- change:
			case <-ctx.Done():
			}
		}
	}()
	quiet := time.NewTicker(process.KeepAlive)
	defer quiet.Stop()
	event := rpc.WatchEvent{Start: &rpc.Empty{}}
	for {
		if err := send(event); err != nil {
			return err
		}
		event = rpc.WatchEvent{}
		select {
		case event.Change = <-found:
		case <-quiet.C:
			event.KeepAlive = &rpc.Empty{}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// poller is a watch whose changes wait to be fetched. Its fields are under Guest.mu.
type poller struct {
	source *changes
	stop   context.CancelFunc
	// waiting has a channel for each poll whose mark is on its way, oldest first.
	waiting []chan struct{}
	changes []rpc.Change
	size    int
	err     error
}

func (g *Guest) createWatcher(request context.Context, r *http.Request, in *rpc.Watch) (out rpc.Watcher, err error) {
	ctx, stop := context.WithCancel(context.Background())
	defer context.AfterFunc(request, stop)()
	source, err := g.openWatch(ctx, r, in)
	g.mu.Lock()
	defer g.mu.Unlock()
	if err == nil && len(g.watchers) >= maxWatchers {
		err = rpc.Errorf(rpc.ResourceExhausted, "the sandbox has %d watchers; stop one first", maxWatchers)
	}
	if err != nil {
		stop()
		return out, err
	}
	p := &poller{source: source, stop: stop}
	out.ID = rand.Text()
	g.watchers[out.ID] = p
	go func() {
		defer stop()
		for g.keep(p) {
		}
	}()
	return out, nil
}

// keep waits for a change and keeps it. It fails the watch rather than drop one.
func (g *Guest) keep(p *poller) (more bool) {
	change, isMark, err := p.source.next()
	g.mu.Lock()
	defer g.mu.Unlock()
	if isMark {
		p.releaseLocked(1)
		return true
	}
	if err == nil && p.size > maxUnpolled {
		err = rpc.Errorf(rpc.FailedPrecondition, "the watch has ended, since too many changes went unread")
	}
	if p.err = err; err != nil {
		p.releaseLocked(len(p.waiting))
		return false
	}
	p.changes = append(p.changes, *change)
	p.size += changeSize + len(change.Name)
	if change.Entry != nil {
		p.size += sizeOf(change.Entry)
	}
	return true
}

func (p *poller) releaseLocked(polls int) {
	polls = min(polls, len(p.waiting))
	for _, marked := range p.waiting[:polls] {
		close(marked)
	}
	p.waiting = p.waiting[polls:]
}

// catchUp returns a watcher once it has every change that came before the call.
func (g *Guest) catchUp(ctx context.Context, id string) (*poller, error) {
	marked := make(chan struct{})
	g.mu.Lock()
	p := g.watchers[id]
	live := p != nil && p.err == nil && (*engine.Sandbox)(g.box).TakesOptions()
	if live {
		p.waiting = append(p.waiting, marked)
	}
	g.mu.Unlock()
	if p == nil {
		return nil, errNoWatcher
	}
	// A watch that cannot be marked has ended, or is about to.
	if !live || p.source.Mark() != nil {
		return p, nil // its own error follows its changes
	}
	select {
	case <-marked:
		return p, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (g *Guest) pollWatcher(ctx context.Context, _ *http.Request, in *rpc.Watcher) (out rpc.Changes, err error) {
	p, err := g.catchUp(ctx, in.ID)
	if err != nil {
		return out, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	out.Changes, p.changes, p.size = p.changes, nil, 0
	if len(out.Changes) == 0 {
		return out, p.err
	}
	return out, nil
}

func (g *Guest) removeWatcher(_ context.Context, _ *http.Request, in *rpc.Watcher) (out rpc.Empty, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.watchers[in.ID]
	if p == nil {
		return out, errNoWatcher
	}
	p.stop()
	delete(g.watchers, in.ID)
	return out, nil
}
