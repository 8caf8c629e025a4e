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
// host sees one order. No place is ever freed, or a stale copy could win it.

const maxChanges = 1000

// logRecord has one field set.
type logRecord struct {
	Settings json.RawMessage `json:"settings,omitempty"`
	Owner    string          `json:"owner,omitempty"`
}

func (e *Entry) logKey(n int) string {
	return path.Join(logsDir, e.id, e.Generation+"."+strconv.Itoa(n))
}

// follow applies e's log to it, and returns the token that has claimed it, if any.
func (s *Shelf) follow(ctx context.Context, e *Entry) (owner string, err error) {
	// Send adds records too.
	for ; e.changes <= 2*maxChanges; e.changes++ {
		var r logRecord
		if err := s.read(ctx, e.logKey(e.changes), &r); errors.Is(err, errAbsent) {
			return "", s.check(&e.Manifest)
		} else if err != nil || r.Owner != "" {
			return r.Owner, err
		}
		e.Settings = r.Settings
	}
	return "", fmt.Errorf("the log of %s is %w: it is too long", e.key(), store.ErrCorrupt)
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
func (s *Shelf) withdraw(ctx context.Context, e *Entry, owner string) error {
	// From the end, so that after a failure the log still leads to what is left.
	for n := e.changes - 1; n >= 0; n-- {
		if err := s.write(ctx, e.logKey(n), logRecord{Owner: owner}, false); err != nil {
			return err
		}
	}
	return s.objects.remove(ctx, e.key())
}
