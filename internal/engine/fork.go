package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Fork makes n running copies of a running or paused sandbox, or none.
func (s *Sandbox) Fork(ctx context.Context, n int, options api.ForkOptions, extras Extras) ([]*Sandbox, error) {
	if n < 1 || n > api.MaxForks {
		return nil, fmt.Errorf("%w number of forks %d: use 1 to %d", api.ErrInvalid, n, api.MaxForks)
	}
	if err := errors.Join(checkLabels(options.Labels), CheckTimeout(options.Timeout)); err != nil {
		return nil, err
	}
	if hasWriter(&s.shape) {
		return nil, api.ErrWritableVolume
	}
	e := s.engine
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	unused, err := s.use(ctx, false)
	if err != nil {
		return nil, err
	}
	defer unused()
	if err := e.checkDisk(); err != nil {
		return nil, err
	}
	admitted, err := e.admit(n, s.shape.Memory)
	if err != nil {
		return nil, err
	}
	defer admitted.release()

	var from *store.Snapshot
	var first status
	err = s.transition(ctx, fork, func(ctx context.Context, now status) (err error) {
		first = status{settings: now.settings.forked(options, extras), policy: now.policy}
		from, err = s.capture(ctx, now.run, false)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("fork: %w", err)
	}
	defer from.Release()
	return s.launchForks(ctx, admitted, first, from)
}

func (s settings) forked(options api.ForkOptions, extras Extras) settings {
	s.Checkpoints, s.travels = api.Checkpoints{}, travels{}
	s.Life.Timeout = cmp.Or(options.Timeout, s.Life.Timeout)
	if options.Labels != nil {
		s.Labels = maps.Clone(options.Labels)
	}
	if extras.Tenant != nil {
		s.Tenant = extras.Tenant
	}
	return s
}

func (s *Sandbox) launchForks(ctx context.Context, admitted *arrival, first status, from *store.Snapshot) ([]*Sandbox, error) {
	forks := make([]*Sandbox, admitted.sandboxes)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelism())
	for i := range forks {
		own := first
		own.settings.Created = time.Now().UTC()
		group.Go(func() error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			box := s.engine.newSandbox(s.engine.newID(), from.Shape, own.settings.Created)
			box.events = s.events
			admitted.cover(box)
			if err := box.launch(ctx, own, from, nil, "a fork of "+s.id); err != nil {
				return err
			}
			forks[i] = box
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		for _, box := range forks {
			if box != nil {
				box.discard("the fork failed")
			}
		}
		return nil, fmt.Errorf("fork: %w", err)
	}
	return forks, nil
}

// discard removes a fork that nobody has been given. The first failure is the one to report.
func (s *Sandbox) discard(why string) {
	_ = s.remove(s.engine.closing, why, "")
}
