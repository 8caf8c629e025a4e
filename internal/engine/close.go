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
func (s *Sandbox) Remove(ctx context.Context) error {
	ctx, done, err := s.engine.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	return s.remove(ctx, causeAsked)
}

func (s *Sandbox) remove(ctx context.Context, why string) error {
	s.seizeTurn()
	defer s.yield()
	// A stored copy goes first. Once this handle has closed, a lookup could give it another.
	var kept error
	if s.leftStored || s.current().state == api.Suspended {
		kept = storeError("sandbox", s.removeStored(ctx))
	}
	err := s.close()
	s.leftStored = kept != nil
	if kept != nil {
		return errors.Join(err, kept)
	}
	return errors.Join(err, s.finishRemoval(why))
}

// removeStored needs the turn.
func (s *Sandbox) removeStored(ctx context.Context) error {
	if err := s.engine.checkSettled(s.id); err != nil {
		return err
	}
	return s.engine.shelf.Remove(ctx, s.id)
}

// finishRemoval follows close. The caller has the turn.
func (s *Sandbox) finishRemoval(why string) error {
	if !s.removed {
		s.removed = true
		s.notify(api.NoticeRemoved, why)
	}
	if s.current().settings.Checkpoints.Every == 0 {
		return nil
	}
	return s.engine.pruneCheckpoints(s.id, 0)
}
