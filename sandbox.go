package bulkhead

import (
	"context"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// Sandbox is one microVM. It is safe for concurrent use.
type Sandbox engine.Sandbox

func (s *Sandbox) inner() *engine.Sandbox { return (*engine.Sandbox)(s) }

// ID returns the sandbox's ID, which is its host name too.
func (s *Sandbox) ID() string { return s.inner().ID() }

// Info describes the sandbox as it is now.
func (s *Sandbox) Info() Info { return s.inner().Info() }

// State returns the sandbox's state.
func (s *Sandbox) State() State { return s.inner().State() }

// Err returns why the sandbox has ended, or [ErrClosed], or otherwise nil.
func (s *Sandbox) Err() error { return s.inner().Err() }

// Wait waits until the sandbox has ended or is closed, and returns Err. If ctx
// ends first, it returns that one's cause.
func (s *Sandbox) Wait(ctx context.Context) error {
	if err := s.inner().Await(ctx, func(state State) bool { return state == Ended || state == Closed }); err != nil {
		return err
	}
	return s.Err()
}

// SetLabels replaces the sandbox's labels.
func (s *Sandbox) SetLabels(ctx context.Context, labels map[string]string) error {
	return s.inner().SetLabels(ctx, labels)
}

// Usage reads the counters of a running or paused sandbox.
func (s *Sandbox) Usage() (Usage, error) { return s.inner().Usage() }

// GuestUsage asks a running guest. It does not count as use.
func (s *Sandbox) GuestUsage(ctx context.Context) (GuestUsage, error) {
	reply, err := s.ask(engine.Quietly(ctx), &protocol.Request{Op: protocol.OpUsage})
	if err != nil {
		return GuestUsage{}, err
	}
	if reply.Usage == nil {
		return GuestUsage{}, engine.ErrMalformed
	}
	return GuestUsage(*reply.Usage), nil
}

// Console returns the last 16 KiB that the kernel of a running or paused sandbox has
// written to its console, with control characters escaped. It needs nothing of the
// guest, so it works on one that has hung. It starts empty in each copy, and after a
// suspension.
func (s *Sandbox) Console() (string, error) { return s.inner().Console() }

// Devices reads the counters of a running or paused sandbox's devices. Like
// [Sandbox.Console], it needs nothing of the guest.
func (s *Sandbox) Devices() ([]Device, error) { return s.inner().Devices() }
