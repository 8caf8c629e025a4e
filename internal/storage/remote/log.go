package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strconv"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Each generation has a log: any changes of its settings, and then one claim. A
// record is written only by a conditional put to the first free place, so every
// host sees one order. No place is freed while a stale copy could win it.

const maxChanges = 1000

// logRecord is a change, or with an Owner a claim.
type logRecord struct {
	Settings json.RawMessage `json:"settings,omitempty"`
	// Secrets replaces the earlier ones, if it is there.
	Secrets json.RawMessage `json:"secrets,omitempty"`

	Owner string `json:"owner,omitempty"`
	Claim
}

// Claim says what became of a generation.
type Claim struct {
	// Worker has resumed it. With none, it was removed or has left the fleet.
	Worker string `json:"worker,omitempty"`
	// Ending is the engine's account of a removal.
	Ending json.RawMessage `json:"ending,omitempty"`
}

func (e *Entry) logKey(n int) string {
	return path.Join(logsDir, e.id, e.Generation+"."+strconv.Itoa(n))
}

// follow applies e's log to it, and returns its claim, which has no Owner if there is none.
func (s *Shelf) follow(ctx context.Context, e *Entry) (claim logRecord, err error) {
	if claim, err = s.readLog(ctx, e); err != nil || claim.Owner != "" {
		return claim, err
	}
	return claim, s.check(&e.Manifest)
}

// readLog is follow, for an entry that may have no manifest.
func (s *Shelf) readLog(ctx context.Context, e *Entry) (claim logRecord, err error) {
	// Send adds records too.
	for ; e.changes <= 2*maxChanges; e.changes++ {
		var r logRecord
		if err := s.read(ctx, e.logKey(e.changes), &r); errors.Is(err, errAbsent) {
			return claim, nil
		} else if err != nil || r.Owner != "" {
			return r, err
		}
		e.Settings = r.Settings
		if r.Secrets != nil {
			e.Secrets = r.Secrets
		}
	}
	return claim, fmt.Errorf("the log of %s is %w: it is too long", e.key(), store.ErrCorrupt)
}

// append adds to e's log, or returns ErrChanged if that has grown since it was read.
func (s *Shelf) append(ctx context.Context, e *Entry, r logRecord) error {
	if err := s.probe(ctx); err != nil {
		return fmt.Errorf("the remote store: %w", err)
	}
	err := s.write(ctx, e.logKey(e.changes), r, true)
	if !errors.Is(err, errPresent) {
		return err
	}
	// A put that was sent twice meets itself.
	var there logRecord
	if r.Owner != "" && s.read(ctx, e.logKey(e.changes), &there) == nil && there.Owner == r.Owner {
		return nil
	}
	return ErrChanged
}

// withdraw removes all of a claimed generation but its tombstones.
func (s *Shelf) withdraw(ctx context.Context, e *Entry, claim logRecord) error {
	// From the end, so that after a failure the log still leads to what is left.
	for n := e.changes - 1; n >= 0; n-- {
		if err := s.write(ctx, e.logKey(n), claim, false); err != nil {
			return err
		}
	}
	if TermOf(e.Generation) != "" {
		if err := s.objects.remove(ctx, checkpointKey(e.id, e.Generation)); err != nil {
			return err
		}
	}
	return s.objects.remove(ctx, e.key())
}
