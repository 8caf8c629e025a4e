package engine

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// takeCheckpoints returns when the run ends, or at once if there is no rule.
func (s *Sandbox) takeCheckpoints(r *run, every time.Duration) {
	for every != 0 {
		select {
		case <-r.Done():
			return
		case <-time.After(every):
		}
		if s.State() != api.Running {
			continue
		}
		// Names sort by age, and say whose they are.
		name := fmt.Sprintf("%s.%s", s.id, time.Now().UTC().Format("20060102T150405.000"))
		_, err := s.snapshot(s.open, api.SnapshotOptions{Name: name}, true)
		if err != nil && r.Err() == nil && s.open.Err() == nil && !errors.Is(err, api.ErrState) && !errors.Is(err, api.ErrClosed) {
			s.engine.log.Error("a checkpoint failed", "sandbox", s.id, "error", err)
		}
	}
}

func (e *Engine) pruneCheckpoints(id string, keep int) error {
	names, err := e.store.List(store.Snapshots)
	var own []api.Snapshot
	for _, name := range names {
		if strings.HasPrefix(name, id) {
			if info, _ := e.Snapshot(name); info.Checkpoint && info.Sandbox == id {
				own = append(own, info)
			}
		}
	}
	for _, info := range own[:max(len(own)-keep, 0)] {
		if failure := e.RemoveSnapshot(info.Name); !errors.Is(failure, api.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
