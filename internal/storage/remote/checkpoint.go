package remote

import (
	"context"
	"encoding/json"
	"errors"
	"path"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// A running sandbox has at most one checkpoint in the store, which its worker replaces. Nobody can
// resume that. Once the worker is known to have stopped the sandbox, another promotes it to a
// suspended sandbox, which is claimed as any is.

func checkpointKey(id, tenure string) string { return path.Join(checkpointsDir, id, tenure) }

// Checkpoint names one.
type Checkpoint struct{ Sandbox, Tenure string }

// UploadCheckpoint uploads a cached snapshot's files, and then calls finish, which may call write
// with the sandbox's latest settings.
func (s *Shelf) UploadCheckpoint(ctx context.Context, name string, finish func(write func(settings, secrets json.RawMessage) error) error) error {
	m, err := s.local.Stat(store.Cached, name)
	if err != nil {
		return err
	}
	parts, err := m.Parts()
	if err != nil {
		return err
	}
	return s.uploadThen(ctx, s.filesOf(store.Cached, name, parts), func(copies map[string]string) error {
		return finish(func(settings, secrets json.RawMessage) error {
			m.Settings = settings
			return s.write(ctx, checkpointKey(m.Sandbox, m.Tenure), published{*m, copies, secrets}, false)
		})
	})
}

// AmendCheckpoint has change make new settings of a checkpoint's, if there is one.
func (s *Shelf) AmendCheckpoint(ctx context.Context, c Checkpoint, secrets json.RawMessage, change func(*store.Manifest) []byte) error {
	if _, err := s.identify(ctx, true); err != nil {
		return err
	}
	var p published
	key := checkpointKey(c.Sandbox, c.Tenure)
	if err := s.read(ctx, key, &p); errors.Is(err, errAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	p.Manifest.Settings, p.Secrets = change(&p.Manifest), secrets
	return s.write(ctx, key, p, false)
}

// Checkpoints lists those of one sandbox, or with no ID of all.
func (s *Shelf) Checkpoints(ctx context.Context, id string) (all []Checkpoint, err error) {
	depth := 2
	if id != "" {
		depth = 1
	}
	found, err := s.listSandboxes(ctx, path.Join(checkpointsDir, id), depth)
	for _, o := range found {
		c := Checkpoint{id, o.names[depth-1]}
		if id == "" {
			c.Sandbox = o.names[0]
		}
		all = append(all, c)
	}
	return all, err
}

// Promote makes a checkpoint a suspended sandbox, unless its worker has suspended or removed that.
func (s *Shelf) Promote(ctx context.Context, c Checkpoint) error {
	e, claim, err := s.readPublished(ctx, checkpointsDir, c.Sandbox, c.Tenure)
	switch {
	case errors.Is(err, errAbsent):
		return nil
	case err != nil:
		return err
	case claim.Owner != "":
		return s.withdraw(ctx, e, claim)
	}
	if err := s.write(ctx, e.key(), published{e.Manifest, e.copies, e.Secrets}, true); !errors.Is(err, errPresent) {
		return err
	}
	return nil
}
