package daemon

import (
	"context"
	"net/http"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

const progressEvery = 100 * time.Millisecond

type pullFunc func(ctx context.Context, progress progressFunc) (api.ImageInfo, error)

// sharePull starts run, unless the caller has that pull under way, and waits for it while ctx
// lasts. progress may be nil.
func (s *Server) sharePull(ctx context.Context, who caller, key pullKey, progress progressFunc, run pullFunc) (api.ImageInfo, error) {
	key.caller, key.callerID = who.Name, who.ID
	p, err := s.joinPull(who, key, run)
	if err != nil {
		return api.ImageInfo{}, err
	}
	var ticks <-chan time.Time
	if progress != nil {
		ticker := time.NewTicker(progressEvery)
		defer ticker.Stop()
		ticks = ticker.C
	}
	var shown api.ImageProgress
	show := func() {
		if now := p.latest(); progress != nil && now != shown {
			shown = now
			progress(now)
		}
	}
	for {
		select {
		case <-ticks:
			show()
		case <-p.done:
			show()
			return p.info, p.err
		case <-ctx.Done():
			return api.ImageInfo{}, context.Cause(ctx)
		}
	}
}

func (s *Server) joinPull(who caller, key pullKey, run pullFunc) (*pull, error) {
	t := &s.transfers
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.stopping.Err() != nil {
		return nil, errStopping
	}
	callers := t.ofLocked(who.Name)
	if p := t.pulls[key]; p != nil {
		return p, nil
	}
	if callers.pulls == maxPendingPulls {
		return nil, refuse(http.StatusTooManyRequests, "there are %d pulls under way or waiting already", maxPendingPulls)
	}
	p := &pull{done: make(chan struct{})}
	t.pulls[key] = p
	callers.pulls++
	t.running.Go(func() {
		p.info, p.err = s.runPull(who, p, run, callers.turns, t.turns)
		if p.err != nil {
			// Nobody may be left to tell.
			s.log.Info("a pull failed", "image", key.image, "key", who.Name, "error", p.err)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.pulls, key)
		callers.pulls--
		close(p.done)
	})
	return p, nil
}

// runPull ends only with the daemon, or with the caller's key.
func (s *Server) runPull(who caller, p *pull, run pullFunc, turns ...chan struct{}) (info api.ImageInfo, err error) {
	ctx, cancel := context.WithCancel(s.stopping)
	defer cancel()
	if !who.operator {
		revoked, release := s.lease(who.Key)
		defer release()
		defer context.AfterFunc(revoked, cancel)()
	}
	defer func() {
		if err != nil && s.stopping.Err() != nil {
			err = errStopping
		}
	}()
	for _, turn := range turns {
		select {
		case turn <- struct{}{}:
			defer func() { <-turn }()
		case <-ctx.Done():
			return info, ctx.Err()
		}
	}
	return run(ctx, p.report)
}
