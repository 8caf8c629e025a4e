package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
)

// loss is stored in the catalog, under a worker's name.
type loss struct {
	Time time.Time `json:"time"`
}

// removed is for a sandbox that the remote store knows the end of.
type removed struct{ *engine.Ending }

func (removed) Error() string { return "the sandbox has been removed" }

// search is [Server.search] for a worker. Its error may say where to ask.
func (w *worker) search(ctx context.Context, id string) (*sandbox, error) {
	s := w.server
	if b := s.lookup(id); b != nil && !b.IsRemote() {
		if b.IsFenced() {
			return nil, errAskAnother
		}
		return b, nil
	}
	if s.engine.Draining() {
		return nil, errAskAnother
	}
	// A sandbox can move between any two of these reads. It is gone only if they say so twice.
	var verdict error
	for range 2 {
		box, err := s.engine.Sandbox(ctx, id)
		if err == nil {
			return s.wrap(box), nil
		}
		if errors.Is(err, api.ErrInvalid) {
			return nil, nil
		}
		if !errors.Is(err, api.ErrNotFound) {
			return nil, err
		}
		if verdict = w.locate(ctx, id); errors.As(verdict, new(misdirected)) {
			break
		}
	}
	return nil, verdict
}

// locate says what has become of a sandbox that is neither here nor suspended, or returns nil if nothing is known.
func (w *worker) locate(ctx context.Context, id string) error {
	shelf := w.server.engine.Shelf()
	checkpoints, err := shelf.Checkpoints(ctx, id)
	if err != nil {
		return err
	}
	claim, err := shelf.LastClaim(ctx, id)
	if err != nil {
		return err
	}
	owner := fleet.Birthplace(id)
	if claim != nil {
		if ending := (&engine.Ending{}); json.Unmarshal(claim.Ending, ending) == nil {
			return removed{ending}
		}
		owner = claim.Worker
	}
	peer := w.peers.Get(owner)
	switch {
	case owner == "":
		return nil
	case owner != w.Name && peer.State().Ready:
		return misdirected{owner}
	case len(checkpoints) > 0:
		return misdirected{owner} // until it is recovered
	case owner == w.Name:
		return nil
	}

	item, err := w.server.engine.Catalog().Latest(ctx, remote.Losses, owner)
	if lost := (loss{}); err == nil && json.Unmarshal(item.Value, &lost) == nil {
		return causedBy(errors.Join(api.ErrLost, api.ErrNotFound), http.StatusNotFound, fmt.Sprintf(
			"sandbox %s was lost with its worker, %s, which stopped renewing its lease and was given up at %s; "+
				"only a sandbox that asks for recovery outlives its worker", id, owner, lost.Time.Format(time.RFC3339)))
	}
	if err == nil && w.exists(owner) {
		return misdirected{owner}
	}
	return err
}

// share returns this worker's part of a listing.
func (w *worker) share(ctx context.Context) []*sandbox {
	s := w.server
	if how := routingOf(ctx); how.role != fleet.RolePart {
		return s.list(ctx)
	}
	// Those that it has lately suspended are in it too, in case that was after the remote store was listed.
	var refreshing errgroup.Group
	refreshing.SetLimit(moveWidth)
	for _, b := range s.all() {
		if b.IsRemote() {
			refreshing.Go(func() error {
				_, _ = s.engine.Sandbox(ctx, b.ID()) // one that has gone is closed
				return nil
			})
		}
	}
	_ = refreshing.Wait() // none fails
	return s.all()
}
