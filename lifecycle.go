package bulkhead

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// Pause stops the sandbox where it is. Its clock is right when it resumes.
// Pausing a paused sandbox does nothing.
func (s *Sandbox) Pause(ctx context.Context) error { return s.inner().Pause(ctx) }

// Suspend stores the sandbox durably, and frees its process and memory. Its
// streams and connections are cut, but its processes carry on when it resumes,
// under any engine on this state folder. It keeps its volumes to itself. Its
// deadline stops. After an error it is as it was.
// Suspending a suspended sandbox does nothing.
//
// With Config.Remote, one that has no volumes is then moved there, for any host
// to resume. If only that fails it is suspended on this host, and Suspend retries.
func (s *Sandbox) Suspend(ctx context.Context) error {
	_, err := s.inner().Suspend(ctx)
	return err
}

// Resume sets a paused or suspended sandbox running. If a suspended one cannot be
// restored, it stays suspended. Of the engines that try at once, one succeeds, and
// the others get [ErrInUse] or [ErrNotFound]. Resuming a running sandbox does nothing.
func (s *Sandbox) Resume(ctx context.Context) error { return s.inner().Resume(ctx) }

// Rollback returns the sandbox to a snapshot that was taken of it, or that it was
// created from, and sets it running. It keeps its ID, settings and policy. Its
// streams and connections are cut. If the snapshot cannot be restored, the
// sandbox is as it was.
func (s *Sandbox) Rollback(ctx context.Context, snapshot string) error {
	return s.inner().Rollback(ctx, snapshot)
}

// Restart boots the sandbox afresh on its own disk, with the engine's kernel and agent. It
// keeps its ID, files, volumes, settings and policy, and loses its memory and processes.
//
// One that has ended has what its guest had synced, whether it crashed or the host lost
// power. That, and restarting one that is running or paused, needs Config.Durable. A
// suspended one can be restarted on any engine, which is the way out of [ErrCPU]: if this
// host lacks its CPU model, it gets the engine's. After an error, Restart can be tried again.
func (s *Sandbox) Restart(ctx context.Context) error { return s.inner().Restart(ctx) }

// Snapshot stores a running or paused sandbox durably, and lets it go on. It
// writes only what has changed since the last snapshot or fork. After an error,
// a full disk included, the sandbox and its earlier snapshots are unharmed.
func (s *Sandbox) Snapshot(ctx context.Context, options SnapshotOptions) (Snapshot, error) {
	return s.inner().Snapshot(ctx, options)
}

// Fork makes n running copies of a running or paused sandbox, up to 1,024, or
// none. Their processes carry on from where they were, and can be attached to.
// Each has its own ID, clock and kernel randomness, and starts with the parent's
// settings, labels, policy and secrets. Its events go where the parent's do.
// Nothing is stored. Of several options, the last to set a field counts.
func (s *Sandbox) Fork(ctx context.Context, n int, options ...ForkOptions) ([]*Sandbox, error) {
	var chosen ForkOptions
	for _, o := range options {
		if o.Labels != nil {
			chosen.Labels = o.Labels
		}
		chosen.Timeout = cmp.Or(o.Timeout, chosen.Timeout)
	}
	forks, err := s.inner().Fork(ctx, n, chosen, engine.Extras{})
	return facades(forks), err
}

// SetTimeout gives the sandbox that long from now, in place of its Spec's Timeout. Zero is no
// limit. For one that was suspended on purpose, the time counts from its resume.
func (s *Sandbox) SetTimeout(ctx context.Context, timeout time.Duration) error {
	if err := engine.CheckTimeout(timeout); err != nil {
		return err
	}
	return s.inner().Amend(ctx, func(life *engine.Life, _ *json.RawMessage) { life.Grant(timeout) })
}

// Close ends the sandbox and frees all that it holds, once its volumes are written
// out. What is stored stays: its snapshots, and itself if it is suspended. Closing
// twice does nothing.
func (s *Sandbox) Close() error { return s.inner().Close() }

// Remove closes the sandbox, and removes its suspended state and its checkpoints.
// Snapshots that were asked for stay. If another engine has resumed it, that one
// keeps it, and the error is [ErrNotFound].
func (s *Sandbox) Remove() error { return s.RemoveContext(context.Background()) }

// RemoveContext is Remove, with ctx to bound the call to the remote store.
func (s *Sandbox) RemoveContext(ctx context.Context) error { return s.inner().Remove(ctx) }
