package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Close ends the sandbox and frees all that it holds. What is stored stays.
func (s *Sandbox) Close() error {
	s.seizeTurn()
	defer s.yield()
	return s.close()
}

// seizeTurn cuts short whatever has the turn, for a caller that will close the sandbox.
func (s *Sandbox) seizeTurn() {
	s.cancel()
	if r, _ := s.running("", alive...); r != nil && !hasWriter(&s.shape) {
		r.Kill(api.ErrClosed)
	}
	s.takeTurn()
}

// close needs the turn.
func (s *Sandbox) close() (err error) {
	now := s.settleEnd()
	if now.state == api.Closed {
		return nil // the ID may have another handle by now, or another engine
	}
	if now.run == nil {
		return s.drop()
	}
	if now.state != api.Ended && hasWriter(&s.shape) {
		// No command may start once the volumes are clean.
		s.set(status{state: api.Closed, settings: now.settings})
		err = finishVolumes(now)
	}
	return errors.Join(err, s.drop(), now.run.close())
}

// drop closes the handle, and has the engine forget it. The caller has the turn.
func (s *Sandbox) drop() error {
	now := s.current()
	s.cancel()
	s.leftStored = now.state == api.Suspended
	next := status{state: api.Closed, settings: now.settings, policy: now.policy}
	err := s.ledger.write(next)
	s.engine.unregister(s)
	s.enter(closeBox, next, "")
	return err
}

func finishVolumes(now status) (err error) {
	ctx := context.Background()
	if now.state == api.Paused {
		err = now.run.Resume(ctx, false)
	}
	if err == nil {
		_, err = now.run.Ask(ctx, &protocol.Request{Op: protocol.OpFinish})
	}
	if err != nil {
		return fmt.Errorf("the last writes to its volumes may be lost: %w", err)
	}
	return nil
}

// leave closes the handle, and leaves the sandbox to the next durable engine.
func (s *Sandbox) leave() error {
	s.cancel()
	s.takeTurn()
	defer s.yield()
	r := s.current().run
	if r != nil {
		r.Leave()
		<-r.Done()
	}
	now := s.settleEnd()
	if now.state == api.Closed {
		return nil
	}
	s.enter(closeBox, status{settings: now.settings, policy: now.policy}, "")
	if r == nil {
		return nil
	}
	return r.close()
}

// Remove closes the sandbox, and removes its suspended state and its checkpoints.
func (s *Sandbox) Remove(ctx context.Context) error { return s.RemoveFor(ctx, "") }

// RemoveFor is Remove, with word of who asked.
func (s *Sandbox) RemoveFor(ctx context.Context, who string) error {
	ctx, done, err := s.engine.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	return s.remove(ctx, causeAsked, who)
}

// RemoveIfEnded is RemoveFor, and returns [api.ErrInUse] for a sandbox in any other state.
func (s *Sandbox) RemoveIfEnded(ctx context.Context, who string) error {
	return s.transition(ctx, amend, func(ctx context.Context, now status) error {
		if now.state != api.Ended {
			return fmt.Errorf("sandbox %s is %w", s.id, api.ErrInUse)
		}
		return s.removeInTurn(ctx, s.newEnding(causeAsked, who))
	})
}

func (s *Sandbox) remove(ctx context.Context, why, who string) error {
	ending := s.newEnding(why, who)
	if s.current().settings.Recover != 0 {
		// It must stay whole if the remote store cannot be told.
		s.takeTurn()
		defer s.yield()
		return s.removeInTurn(ctx, ending)
	}
	s.seizeTurn()
	defer s.yield()
	// A stored copy goes first. Once this handle has closed, a lookup could give it another.
	kept := s.bury(ctx, ending)
	if s.leftStored || s.current().state == api.Suspended {
		kept = storeError("sandbox", s.removeStored(ctx, ending))
	}
	err := s.close()
	s.leftStored = kept != nil
	if kept != nil {
		return errors.Join(err, kept)
	}
	return errors.Join(err, s.finishRemoval(ending))
}

// removeInTurn keeps the handle after a failure, to try again.
func (s *Sandbox) removeInTurn(ctx context.Context, ending *Ending) error {
	switch s.current().state {
	case api.Closed:
		return api.ErrClosed
	case api.Suspended:
		if err := s.removeStored(ctx, ending); err != nil {
			return s.storedError(err)
		}
	}
	if err := s.bury(ctx, ending); err != nil {
		return err
	}
	err := s.close()
	s.leftStored = false
	return errors.Join(err, s.finishRemoval(ending))
}

// removeStored needs the turn.
func (s *Sandbox) removeStored(ctx context.Context, ending *Ending) error {
	if err := s.engine.checkSettled(s.id); err != nil {
		return err
	}
	if s.engine.fleet == nil {
		return s.engine.shelf.Remove(ctx, s.id, nil) // since its tombstone stays for good
	}
	return s.engine.shelf.Remove(ctx, s.id, ending.encode())
}

// finishRemoval follows close. The caller has the turn.
func (s *Sandbox) finishRemoval(ending *Ending) error {
	if s.ending.CompareAndSwap(nil, ending) {
		s.notify(api.NoticeRemoved, ending.Cause)
	}
	if s.current().settings.Checkpoints.Every == 0 {
		return nil
	}
	return s.engine.pruneCheckpoints(s.id, 0)
}
