package bulkhead

import (
	"context"

	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

// Engine makes and owns sandboxes. It is safe for concurrent use. If its process
// dies, its running sandboxes die too, and the next [Open] cleans up after them,
// unless its Config is Durable.
type Engine engine.Engine

func (e *Engine) inner() *engine.Engine { return (*engine.Engine)(e) }

// DefaultAssetsDir returns the first of these that holds the VMM, or else the
// first: ../lib/bulkhead from this program, the same from the bulkhead command
// in PATH, /usr/local/lib/bulkhead and /usr/lib/bulkhead.
func DefaultAssetsDir() string { return assets.DefaultDir() }

// Open opens the state folder, and reclaims whatever dead processes left there.
// Whether the host can run sandboxes is checked when the first is made.
func Open(config Config) (*Engine, error) {
	opened, err := engine.Open(engine.Options{Config: config})
	return (*Engine)(opened), err
}

// Close closes every sandbox, as [Sandbox.Close] does, and then the engine. A
// durable engine leaves its sandboxes running.
func (e *Engine) Close() error { return e.inner().Close() }

// Create makes a sandbox, and returns once it takes commands. ctx bounds only
// this call. The caller must close the sandbox, or the engine.
func (e *Engine) Create(ctx context.Context, spec Spec) (*Sandbox, error) {
	if err := image.CheckVisible(spec.Image); err != nil {
		return nil, err
	}
	box, err := e.create(ctx, spec)
	return (*Sandbox)(box), err
}

// Warm does ahead of time what a Create of spec would otherwise wait for: it
// pulls the image, fills the boot cache or makes a template's snapshot, and readies the spare jails.
func (e *Engine) Warm(ctx context.Context, spec Spec) error {
	if err := image.CheckVisible(spec.Image); err != nil {
		return err
	}
	return e.warm(ctx, spec)
}

// Sandbox returns one of this engine's sandboxes, or a suspended one from the
// state folder or the remote store. If another engine has resumed or removed a
// suspended one, its handle here is closed and the error is [ErrNotFound].
func (e *Engine) Sandbox(id string) (*Sandbox, error) {
	return e.SandboxContext(context.Background(), id)
}

// SandboxContext is Sandbox, with ctx to bound the look at the remote store.
func (e *Engine) SandboxContext(ctx context.Context, id string) (*Sandbox, error) {
	box, err := e.inner().Sandbox(ctx, id)
	return (*Sandbox)(box), err
}

// Sandboxes returns this engine's sandboxes and the suspended ones, oldest first.
// If some cannot be read, it returns the others along with the error. It lists the
// remote store once and reads only what is new there, so labels that another host
// has changed show after [Engine.Sandbox].
func (e *Engine) Sandboxes() ([]*Sandbox, error) { return e.SandboxesContext(context.Background()) }

// SandboxesContext is Sandboxes, with ctx to bound the look at the remote store.
func (e *Engine) SandboxesContext(ctx context.Context) ([]*Sandbox, error) {
	boxes, err := e.inner().Sandboxes(ctx)
	return facades(boxes), err
}

func facades(boxes []*engine.Sandbox) (all []*Sandbox) {
	for _, box := range boxes {
		all = append(all, (*Sandbox)(box))
	}
	return all
}

// Drain suspends every sandbox, and refuses to start more with [ErrDraining]. Those that
// were running keep the time that they had left.
func (e *Engine) Drain(ctx context.Context) error { return e.inner().Drain(ctx) }

// CancelDrain starts sandboxes again, and resumes those that an engine of this state
// folder has drained.
func (e *Engine) CancelDrain(ctx context.Context) error { return e.inner().CancelDrain(ctx) }

// CheckRemote returns why Config.Remote cannot be used now, or nil. [Open] does
// not reach for it, so that sandboxes are adopted even while it is down.
func (e *Engine) CheckRemote(ctx context.Context) error { return e.inner().CheckRemote(ctx) }

// PruneRemote removes the layers in Config.Remote that no suspended sandbox
// uses, and says how many. It is safe while any host suspends, resumes or prunes.
func (e *Engine) PruneRemote(ctx context.Context) (layers int, err error) {
	return e.inner().PruneRemote(ctx)
}
