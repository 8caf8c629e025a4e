package remote

import (
	"context"
	"errors"
	"fmt"
	"path"
	"time"
)

// Prune removes versions that have been superseded, and names that have been removed for a week.
func (c *Catalog) Prune(ctx context.Context) error {
	for _, kind := range kinds {
		folders, err := c.folders(ctx, kind)
		if err != nil {
			return err
		}
		for folder, versions := range folders {
			if err := c.pruneFolder(ctx, kind, folder, versions); err != nil && !errors.Is(err, errAbsent) {
				return err
			}
		}
	}
	return nil
}

func (c *Catalog) pruneFolder(ctx context.Context, kind Kind, folder string, versions []listed) error {
	last := lastOf(versions)
	if time.Since(last.modified) < superseded {
		return nil
	}
	for _, o := range versions {
		if v := versionOf(o); v.number < last.number {
			if err := c.shelf.objects.remove(ctx, versionKey(folder, v.number)); err != nil {
				return err
			}
		}
	}
	if time.Since(last.modified) < abandoned {
		return nil
	}
	item, err := c.read(ctx, kind, folder, last, -1)
	if err != nil || item.Value != nil && kind != Losses {
		return err
	}
	return c.shelf.objects.remove(ctx, versionKey(folder, last.number))
}

// addCatalog adds the layers of snapshots and images to used.
func (s *Shelf) addCatalog(ctx context.Context, used map[string]bool) error {
	for _, kind := range []Kind{Snapshots, Images} {
		items, err := s.Catalog(0).List(ctx, kind)
		if err != nil {
			return fmt.Errorf("the catalog's %s: %w", kind, err)
		}
		for _, item := range items {
			for key, name := range item.Copies {
				used[path.Join(key, name)] = true
			}
		}
	}
	return nil
}
