package envd

import (
	"context"
	"crypto/rand"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
)

const (
	maxWatchers = 64
	// maxUnpolled bounds the bytes of changes that wait for a poll.
	maxUnpolled = 4 << 20
	// changeSize is about what a change takes besides its names.
	changeSize = 256
)

var errNoWatcher = rpc.Errorf(rpc.NotFound, "there is no such watcher; one ends when its sandbox is suspended or the daemon restarts")

// openWatch returns a function that waits for each change, until ctx ends.
func (g *Guest) openWatch(ctx context.Context, r *http.Request, in *rpc.Watch) (next func() (*rpc.Change, error), err error) {
	f := g.files(ctx, r)
	dir, err := f.resolve(in.Path)
	if err != nil {
		return nil, err
	}
	watcher, err := f.Watch(dir, in.Recursive)
	if err != nil {
		return nil, err
	}
	return func() (*rpc.Change, error) {
		seen, err := watcher.Next()
		if err != nil {
			return nil, err
		}
		change := &rpc.Change{Name: seen.Name, Type: "EVENT_TYPE_" + strings.ToUpper(seen.Kind)}
		if in.IncludeEntry && seen.Kind != "remove" && seen.Kind != "rename" {
			if now, err := f.entry(path.Join(dir, seen.Name)); err == nil {
				change.Entry = &now.Entry
			}
		}
		return change, nil
	}, nil
}

func (g *Guest) watch(ctx context.Context, r *http.Request, in *rpc.Watch, send func(rpc.WatchEvent) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	next, err := g.openWatch(ctx, r, in)
	if err != nil {
		return err
	}
	changes := make(chan *rpc.Change)
	go func() {
		for ctx.Err() == nil {
			change, err := next()
			if err != nil {
				cancel(err)
				return
			}
			select {
			case changes <- change:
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
		case event.Change = <-changes:
		case <-quiet.C:
			event.KeepAlive = &rpc.Empty{}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// poller is a watch whose changes wait to be fetched. Its fields are under Guest.mu.
type poller struct {
	stop    context.CancelFunc
	changes []rpc.Change
	size    int
	err     error
}

func (g *Guest) createWatcher(request context.Context, r *http.Request, in *rpc.Watch) (out rpc.Watcher, err error) {
	ctx, stop := context.WithCancel(context.Background())
	defer context.AfterFunc(request, stop)()
	next, err := g.openWatch(ctx, r, in)
	g.mu.Lock()
	defer g.mu.Unlock()
	if err == nil && len(g.watchers) >= maxWatchers {
		err = rpc.Errorf(rpc.ResourceExhausted, "the sandbox has %d watchers; stop one first", maxWatchers)
	}
	if err != nil {
		stop()
		return out, err
	}
	p := &poller{stop: stop}
	out.ID = rand.Text()
	g.watchers[out.ID] = p
	go func() {
		defer stop()
		for g.keep(p, next) {
		}
	}()
	return out, nil
}

// keep waits for a change and keeps it. It fails the watch rather than drop one.
func (g *Guest) keep(p *poller, next func() (*rpc.Change, error)) (more bool) {
	change, err := next()
	g.mu.Lock()
	defer g.mu.Unlock()
	if err == nil && p.size > maxUnpolled {
		err = rpc.Errorf(rpc.FailedPrecondition, "the watch has ended, since too many changes went unread")
	}
	if p.err = err; err != nil {
		return false
	}
	p.changes = append(p.changes, *change)
	p.size += changeSize + len(change.Name)
	if change.Entry != nil {
		p.size += len(change.Entry.Path) + len(change.Entry.Target)
	}
	return true
}

func (g *Guest) pollWatcher(_ context.Context, _ *http.Request, in *rpc.Watcher) (out rpc.Changes, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.watchers[in.ID]
	if p == nil {
		return out, errNoWatcher
	}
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
