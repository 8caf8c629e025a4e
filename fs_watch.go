package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// Change is something that happened to a watched file.
type Change struct {
	// Name is relative to the watched folder.
	Name string
	// Kind is "create", "write", "remove", "chmod", or "rename" for the old name
	// of a file that moved. Its new name gets a "create". See also [Watcher.Mark].
	Kind string
}

// Watcher reports the changes in a folder.
type Watcher struct {
	call *machine.Call
	ctx  context.Context
	stop func() bool
	// marks is set if the guest's agent can make them.
	marks bool
}

// Watch reports every later change in a folder, and if recursive in all below it.
func (f *FS) Watch(name string, recursive bool) (w *Watcher, err error) {
	err = f.do(protocol.OpWatch, name, func(r *protocol.Request) error {
		r.All = recursive
		call, _, err := f.box.stream(f.ctx, r)
		if err != nil {
			return err
		}
		if err := call.Release(); err != nil {
			return err
		}
		w = &Watcher{call, f.ctx, context.AfterFunc(f.ctx, func() { _ = call.Close() }), f.box.inner().TakesOptions()}
		return nil
	})
	return w, err
}

// Next waits for a change. It fails rather than miss one.
func (w *Watcher) Next() (Change, error) {
	reply, err := w.call.Reply()
	switch {
	case err != nil && w.ctx.Err() != nil:
		return Change{}, context.Cause(w.ctx)
	case err != nil:
		return Change{}, err
	case reply.Event == nil || !validName(string(reply.Event.Name)) ||
		!slices.Contains([]string{"create", "write", "remove", "rename", "chmod", protocol.EventMark}, reply.Event.Kind):
		return Change{}, engine.ErrMalformed
	}
	return Change{string(reply.Event.Name), reply.Event.Kind}, nil
}

// Mark has Next return a Change of the kind "mark", after every change that has happened by
// now. A guest from before this call existed gives [errors.ErrUnsupported].
func (w *Watcher) Mark() error {
	if !w.marks {
		return fmt.Errorf("mark a watch in a guest of an earlier release: %w", errors.ErrUnsupported)
	}
	return w.call.Explain(w.call.SendData(protocol.End, nil))
}

// Close ends the watch, and any Next.
func (w *Watcher) Close() error {
	w.stop()
	return w.call.Close()
}
