package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// A worker names a generation TIME-RANDOM, so that a sandbox's sort by age and the last claim says
// where it is. A tenure is a generation that is named while the sandbox still runs, as
// TIME-RANDOM-TERM. Its checkpoints and its suspension share that one log, and so have one successor.

const (
	timeDigits = 13
	// trusted is how long an offer lasts with nothing in the store to show for it. A fleet's
	// tombstones last a day more.
	trusted = abandoned - 24*time.Hour
)

// NextGeneration sorts after the one before, whatever the clock says. With a term it is a tenure.
func NextGeneration(after, term string) string {
	at := max(time.Now().UnixMilli(), timeOf(after)+1)
	return strings.TrimSuffix(fmt.Sprintf("%0*d-%s-%s", timeDigits, at, store.NewID()[:8], term), "-")
}

// timeOf is 0 for a generation that no worker named.
func timeOf(generation string) int64 {
	digits, _, named := strings.Cut(generation, "-")
	at, err := strconv.ParseInt(digits, 10, 64)
	if !named || err != nil || len(digits) != timeDigits {
		return 0
	}
	return at
}

// TermOf returns the term of a tenure, or nothing for any other generation.
func TermOf(generation string) string {
	if parts := strings.SplitN(generation, "-", 3); len(parts) == 3 {
		return parts[2]
	}
	return ""
}

// checkRemembered refuses an unclaimed local copy whose claim the store may have had, and forgotten.
func (s *Shelf) checkRemembered(ctx context.Context, e *Entry) error {
	if timeOf(e.Generation) == 0 || time.Since(e.offer.Made) < trusted {
		return nil
	}
	if there, err := s.objects.has(ctx, e.key()); there || err != nil {
		return err
	}
	return fmt.Errorf("%q: %w: it was offered to its fleet too long ago to tell whether another host took it; if none did, delete its offer.json",
		e.id, store.ErrBusy)
}

// LastClaim returns what last became of a sandbox in the store, or nil if nothing has.
func (s *Shelf) LastClaim(ctx context.Context, id string) (*Claim, error) {
	if store.CheckName(id) != nil {
		return nil, nil
	}
	records, err := s.listSandboxes(ctx, path.Join(logsDir, id), 1)
	if err != nil {
		return nil, err
	}
	var generations []string
	for _, o := range records {
		if generation, first := strings.CutSuffix(o.names[0], ".0"); first {
			generations = append(generations, generation)
		}
	}
	slices.SortFunc(generations, newestFirst)
	for _, generation := range generations {
		if claim, err := s.readLog(ctx, &Entry{id: id, Generation: generation}); err != nil || claim.Owner != "" {
			return &claim.Claim, err
		}
	}
	return nil, nil
}

func newestFirst(a, b string) int { return int(timeOf(b) - timeOf(a)) }

// Bury records that a sandbox which was running has been removed, under its tenure or a new
// generation. It returns [ErrChanged] if another host has claimed that.
func (s *Shelf) Bury(ctx context.Context, id, generation string, ending json.RawMessage) error {
	if _, err := s.identify(ctx, true); err != nil {
		return err
	}
	e, tombstone := &Entry{id: id, Generation: generation}, logRecord{Owner: store.NewID(), Claim: Claim{Ending: ending}}
	claim, err := s.readLog(ctx, e)
	switch {
	case err != nil:
		return err
	case claim.Worker != "":
		return ErrChanged
	case claim.Owner != "":
		return nil
	}
	if err := s.append(ctx, e, tombstone); err != nil {
		return err
	}
	_ = s.withdraw(ctx, e, tombstone) // or else Prune does
	return nil
}

// ExpireLogs removes those of a fleet's generations that have been over for a week. It keeps a
// sandbox's last claim while exists says that its worker does.
func (s *Shelf) ExpireLogs(ctx context.Context, exists func(worker string) bool) error {
	if _, err := s.identify(ctx, false); err != nil {
		return err
	}
	// There may be more than memory should hold, but a sandbox's come together.
	var id string
	logs := map[string]*oldLog{}
	err := s.objects.list(ctx, logsDir, func(key string, modified time.Time) (err error) {
		next, name, _ := strings.Cut(key, "/")
		if next != id {
			err = s.expireLogsOf(ctx, id, logs, exists)
			id, logs = next, map[string]*oldLog{}
		}
		generation, _, _ := strings.Cut(name, ".")
		if timeOf(generation) == 0 || store.CheckName(id) != nil || store.CheckName(name) != nil {
			return err
		}
		if logs[generation] == nil {
			logs[generation] = &oldLog{}
		}
		log := logs[generation]
		log.keys, log.recent = append(log.keys, path.Join(logsDir, key)), log.recent || time.Since(modified) < abandoned
		return err
	})
	return errors.Join(err, s.expireLogsOf(ctx, id, logs, exists))
}

type oldLog struct {
	keys   []string
	recent bool
}

func (s *Shelf) expireLogsOf(ctx context.Context, id string, logs map[string]*oldLog, exists func(string) bool) error {
	var claim *Claim
	for generation, log := range logs {
		if log.recent {
			continue
		}
		var err error
		if claim == nil {
			if claim, err = s.LastClaim(ctx, id); err != nil {
				return err
			}
		}
		e := &Entry{id: id, Generation: generation}
		own, err := s.readLog(ctx, e)
		if err != nil {
			return err
		}
		if claim != nil && own.Worker == claim.Worker && claim.Worker != "" && exists(claim.Worker) {
			continue
		}
		if err := s.removeLog(ctx, e, log.keys); err != nil {
			return err
		}
	}
	return nil
}

// removeLog leaves one that a manifest still needs.
func (s *Shelf) removeLog(ctx context.Context, e *Entry, keys []string) error {
	for _, manifest := range []string{checkpointKey(e.id, e.Generation), e.key()} {
		if there, err := s.objects.has(ctx, manifest); there || err != nil {
			return err
		}
	}
	for _, key := range keys {
		if err := s.objects.remove(ctx, key); err != nil {
			return err
		}
	}
	return nil
}
