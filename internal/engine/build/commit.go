package build

import (
	"context"
	"fmt"
	"io"

	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// Commit returns the files of a sandbox as they are now, less its volumes, with its variables, user
// and folder. The sandbox goes on. If the store still has its image, they are one layer over that.
func (b *Builder) Commit(ctx context.Context, box *engine.Sandbox) (State, error) {
	if err := b.admit(ctx); err != nil {
		return State{}, err
	}
	twin, err := box.BootCopy(ctx)
	if err != nil {
		return State{}, err
	}
	var s State
	if twin.Image != nil {
		s = b.stateOf(twin.Image)
	}
	s.Config = twin.Config
	changes := job.Job{Changes: &job.Changes{Whole: twin.Image == nil, Volumes: twin.Volumes}}
	files, _, err := b.extend(ctx, s, func(ctx context.Context, layer io.Writer) error { return do(ctx, twin.Sandbox, changes, nil, layer) })
	if err := closeAfter(twin.Sandbox, err); err != nil {
		return State{}, fmt.Errorf("commit sandbox %s: %w", box.ID(), err)
	}
	return s.with(files, "bulkhead commit"), nil
}
