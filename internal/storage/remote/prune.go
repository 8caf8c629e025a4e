package remote

import (
	"context"
	"errors"
	"fmt"
	"path"
	"time"
)

// abandoned is the age at which what an upload has left is taken for a crash's.
const abandoned = 7 * 24 * time.Hour

// maxFiles is over what the deepest sandbox on the deepest image has.
const maxFiles = 1024

// Prune removes the remote layers that nothing uses, and says how many. Any
// number of hosts may prune, suspend and resume at once, and none waits.
//
// An upload gives notice of its layers, and then reuses only copies that are not
// condemned. Prune condemns a copy, and then removes it only if no notice or
// manifest has it. Each writes before it reads, so at least one sees the other.
func (s *Shelf) Prune(ctx context.Context) (removed int, err error) {
	if _, err := s.identify(ctx, false); errors.Is(err, errUnmade) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	layers, err := s.list(ctx, layersDir, 2)
	if err != nil {
		return 0, err
	}
	// Only so that what is in use is not condemned, which would stop its reuse.
	used, err := s.inUse(ctx)
	if err != nil {
		return 0, err
	}
	var condemned []string
	for _, o := range layers {
		if name := path.Join(o.names...); !used[o.names[0]] && !used[name] {
			if err := s.write(ctx, path.Join(condemnedDir, name), true, false); err != nil {
				return 0, err
			}
			condemned = append(condemned, name)
		}
	}
	if len(condemned) > 0 {
		if used, err = s.inUse(ctx); err != nil {
			return 0, err
		}
	}
	for _, name := range condemned {
		if !used[path.Dir(name)] && !used[name] {
			if err := s.objects.remove(ctx, path.Join(layersDir, name)); err != nil {
				return removed, err
			}
			removed++
		}
	}
	return removed, errors.Join(s.removeSpentMarks(ctx), s.removeAbandoned(ctx))
}

// inUse returns each KEY that an upload names, and each KEY/COPY that a sandbox
// does. It fails if any cannot be read.
func (s *Shelf) inUse(ctx context.Context) (map[string]bool, error) {
	used := map[string]bool{}
	// Notices go first, since one is removed after its manifest has landed.
	notices, err := s.list(ctx, uploadsDir, 1)
	if err != nil {
		return nil, err
	}
	for _, o := range notices {
		var keys []string
		if time.Since(o.modified) < abandoned {
			if err := s.read(ctx, path.Join(uploadsDir, o.names[0]), &keys); err != nil && !errors.Is(err, errAbsent) {
				return nil, err
			}
		}
		if len(keys) > maxFiles {
			return nil, fmt.Errorf("the upload %s names too many layers", o.names[0])
		}
		for _, key := range keys {
			used[fmt.Sprintf("%.128s", key)] = true
		}
	}
	// A checkpoint becomes a suspended sandbox, and never the other way.
	for _, dir := range []string{checkpointsDir, sandboxesDir} {
		if err := s.addManifests(ctx, dir, used); err != nil {
			return nil, err
		}
	}
	return used, s.addCatalog(ctx, used)
}

// addManifests withdraws those that have been claimed.
func (s *Shelf) addManifests(ctx context.Context, dir string, used map[string]bool) error {
	manifests, err := s.list(ctx, dir, 2)
	for _, o := range manifests {
		e, claim, err := s.readPublished(ctx, dir, o.names[0], o.names[1])
		if err == nil && claim.Owner != "" {
			err = s.withdraw(ctx, e, claim)
		} else if err == nil {
			parts, _ := e.Parts() // they have been checked
			for _, p := range parts {
				used[path.Join(p.Key, e.copies[p.Key])] = true
			}
		}
		if err != nil && !errors.Is(err, errAbsent) {
			return fmt.Errorf("sandbox %q: %w", o.names[0], err)
		}
	}
	return err
}

// removeSpentMarks leaves the mark of a copy that exists, since another host may
// be about to act on it.
func (s *Shelf) removeSpentMarks(ctx context.Context) error {
	marks, err := s.list(ctx, condemnedDir, 2)
	for _, o := range marks {
		there, err := s.objects.has(ctx, path.Join(layersDir, o.names[0], o.names[1]))
		if err == nil && !there {
			err = s.objects.remove(ctx, path.Join(condemnedDir, o.names[0], o.names[1]))
		}
		if err != nil {
			return err
		}
	}
	return err
}

func (s *Shelf) removeAbandoned(ctx context.Context) (err error) {
	for _, dir := range []string{uploadsDir, partialDir} {
		found, failure := s.list(ctx, dir, 1)
		for _, o := range found {
			if failure == nil && time.Since(o.modified) >= abandoned {
				failure = s.objects.remove(ctx, path.Join(dir, o.names[0]))
			}
		}
		err = errors.Join(err, failure)
	}
	return err
}
