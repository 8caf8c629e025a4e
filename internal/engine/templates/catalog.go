// Package templates keeps the names that creates start from. A template has builds, and tags that
// point at them. A build has an image of its own, and a snapshot taken once its commands were ready.
// The snapshot is only a cache, which is made again for another CPU, kernel or agent.
//
// It trusts the state folder, which several processes may share, and no guest. The order of the
// locks, each an flock, is a build's log, a template's folder, and the catalog's folder.
package templates

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/turns"
)

const (
	catalogDir = "catalog"
	recordFile = "record.json"
	// MaxTemplates is for each owner.
	MaxTemplates = 10_000
	// maxTries is how often a change is made again, after another worker's came first.
	maxTries = 32
)

// Catalog is the templates of an engine's state folder. It is safe for concurrent use.
type Catalog struct {
	Engine *engine.Engine
	// Admit, if set, is asked before a snapshot is made for an owner. It may narrow the policy.
	Admit func(ctx context.Context, owner string, spec *api.Spec) (release func(), err error)
	// Lifetime, if set, bounds the making of a snapshot in place of the create that needed it.
	Lifetime context.Context
	// Fleet is set if the engine is a worker.
	Fleet *Fleet

	making   singleflight.Group
	changing turns.Turns
}

func (c *Catalog) store() *store.Store { return c.Engine.Store() }

func (c *Catalog) path(name Name, file ...string) string {
	return c.store().Path(append([]string{catalogDir, name.String()}, file...)...)
}

func (c *Catalog) readRecord(name Name) (*Record, error) { return c.readAsOf(name, false) }

// readAsOf returns a record even with an error, for a caller that will replace it. recent is as for readShared.
func (c *Catalog) readAsOf(name Name, recent bool) (_ *Record, err error) {
	r := &Record{Name: name}
	var data []byte
	if c.Fleet == nil {
		defer c.store().User().Act()()
		data, err = os.ReadFile(c.path(name, recordFile))
	} else if r.shared, err = c.readShared(name, recent); err == nil {
		data = r.shared.Value
	}
	if errors.Is(err, fs.ErrNotExist) || err == nil && data == nil {
		return r, notFound(name)
	} else if err != nil {
		return r, err
	}
	err = json.Unmarshal(data, r)
	if r.Version > recordVersion {
		return r, fmt.Errorf("template %q has version %d: %w", name, r.Version, api.ErrVersion)
	}
	if err != nil || r.Version < 1 || r.Tags == nil || slices.ContainsFunc(r.Builds, isDamaged) || slices.ContainsFunc(r.Dropped, isBadID) {
		return r, fmt.Errorf("template %q is %w; remove it and make it again", name, api.ErrCorrupt)
	}
	return r, nil
}

func isDamaged(b *Build) bool { return b == nil || isBadID(b.ID) }
func isBadID(id string) bool  { return !isWord(id, nameCharacters) }

func notFound(name Name) error { return fmt.Errorf("template %q %w", name.Name, api.ErrNotFound) }

// Read returns a template as it is now. A build whose process has died shows as failed.
func (c *Catalog) Read(name Name) (*Record, error) {
	r, err := c.readRecord(name)
	if err != nil {
		return nil, err
	}
	if len(r.Dropped) > 0 || len(r.Builds) == 0 || slices.ContainsFunc(r.Builds, func(b *Build) bool { return c.isAbandoned(name, b) }) {
		r, err = c.update(name, false, func(*Record) error { return nil })
	}
	if err == nil && len(r.Builds) == 0 {
		return nil, notFound(name)
	}
	return r, err
}

func (c *Catalog) isAbandoned(name Name, b *Build) bool {
	if worker := c.Elsewhere(b); worker != "" {
		return !c.Fleet.Exists(worker)
	}
	return b.Status == Waiting && time.Since(b.Created) > longestWait || b.Status == Building && !c.isLocked(c.logPath(name, b.ID))
}

// Names lists the templates of every owner, in order.
func (c *Catalog) Names() ([]Name, error) {
	if c.Fleet != nil {
		names, _, err := c.sharedNames()
		slices.SortFunc(names, func(a, b Name) int { return strings.Compare(a.String(), b.String()) })
		return names, err
	}
	defer c.store().User().Act()()
	entries, err := os.ReadDir(c.store().Path(catalogDir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	names := make([]Name, len(entries))
	for i, entry := range entries {
		names[i] = splitName(entry.Name())
	}
	return names, err
}

// Bytes returns what each owner's records and logs take. What cannot be read counts for nothing.
func (c *Catalog) Bytes() map[string]int64 {
	if c.Fleet != nil {
		_, totals, _ := c.sharedNames()
		return totals
	}
	names, _ := c.Names()
	defer c.store().User().Act()()
	totals := map[string]int64{}
	for _, name := range names {
		entries, _ := os.ReadDir(c.path(name))
		for _, entry := range entries {
			if info, err := entry.Info(); err == nil {
				totals[name.Owner] += info.Size()
			}
		}
	}
	return totals
}

// List returns the templates whose names keep accepts. If some cannot be read, it returns the
// others along with the error.
func (c *Catalog) List(keep func(Name) bool) (all []*Record, err error) {
	names, err := c.Names()
	for _, name := range names {
		if !keep(name) {
			continue
		}
		if r, failure := c.Read(name); failure == nil {
			all = append(all, r)
		} else if !errors.Is(failure, api.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return all, err
}

// update changes a record in one commit, and then frees what it no longer needs.
func (c *Catalog) update(name Name, create bool, change func(*Record) error) (r *Record, err error) {
	var retagged bool
	for range maxTries {
		if r, retagged, err = c.tryUpdate(name, create, change); r != nil || !errors.Is(err, remote.ErrChanged) {
			break
		}
	}
	if retagged && c.Fleet != nil {
		c.Engine.Catalog().Settle(c.Engine.Lifetime())
	}
	return r, err
}

// tryUpdate returns the record once that is stored.
func (c *Catalog) tryUpdate(name Name, create bool, change func(*Record) error) (_ *Record, retagged bool, err error) {
	unlock, err := c.lockRecords(name)
	if err != nil {
		return nil, false, err
	}
	defer unlock()
	r, err := c.readRecord(name)
	if create && errors.Is(err, api.ErrNotFound) {
		err = c.begin(r)
	}
	if err != nil {
		return nil, false, err
	}
	tags, wasTagged := maps.Clone(r.Tags), r.tagged()
	c.failAbandoned(r)
	if err := change(r); err != nil {
		return nil, false, err
	}
	r.trim()
	if err := c.write(r); err != nil {
		return nil, false, err
	}

	tagged := r.tagged()
	for id := range wasTagged {
		if !tagged[id] {
			_ = c.removeSnapshots(id) // what stays goes with its build
		}
	}
	if err = c.sweep(r); errors.Is(err, remote.ErrChanged) {
		err = nil // whoever has changed it sweeps too
	}
	return r, !maps.Equal(tags, r.Tags), err
}

// lockRecords takes only one name's turn in a fleet, where a change waits for the remote store.
func (c *Catalog) lockRecords(name Name) (unlock func(), err error) {
	if c.Fleet != nil {
		return c.changing.Take(name.String()), nil
	}
	return c.lockFolder(context.Background(), c.store().Path(catalogDir))
}

// begin fills in the record of a new template.
func (c *Catalog) begin(r *Record) error {
	names, err := c.Names()
	if len(slices.DeleteFunc(names, func(other Name) bool { return other.Owner != r.Name.Owner })) >= MaxTemplates {
		return fmt.Errorf("another template would be %w of %d; remove some", api.ErrLimit, MaxTemplates)
	}
	r.Version, r.Created, r.Tags = recordVersion, time.Now().UTC(), map[string]Tag{}
	return err
}

func (c *Catalog) failAbandoned(r *Record) {
	for _, b := range r.Builds {
		if c.isAbandoned(r.Name, b) {
			_ = c.free(r.Name, b.ID) // what stays goes with its build
			b.fail("", "the build was cut short; start it again")
		}
	}
}

func (c *Catalog) write(r *Record) error {
	if c.Fleet != nil {
		return c.writeShared(r, false)
	}
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return c.store().WriteFile(c.path(r.Name, recordFile), data)
}

// sweep removes what dropped builds have left, and with the last build the template.
func (c *Catalog) sweep(r *Record) error {
	for _, id := range r.Dropped {
		if err := errors.Join(c.free(r.Name, id), c.removeLog(r.Name, id)); err != nil {
			return err
		}
	}
	if len(r.Builds) == 0 {
		return c.removeRecord(r)
	}
	if len(r.Dropped) == 0 {
		return nil
	}
	r.Dropped = nil
	return c.write(r)
}

func (c *Catalog) removeRecord(r *Record) (err error) {
	if c.Fleet != nil {
		err = c.writeShared(r, true)
	} else {
		err = c.store().RemoveFile(c.path(r.Name, recordFile))
	}
	if err != nil {
		return err
	}
	defer c.store().User().Act()()
	return os.RemoveAll(c.path(r.Name))
}

// free removes a build's snapshots and its image.
func (c *Catalog) free(name Name, id string) error {
	err := c.Engine.ImageStore().Forget(ImageOf(name, id))
	if errors.Is(err, api.ErrImageNotFound) {
		err = nil
	}
	return errors.Join(err, c.removeSnapshots(id))
}

// removeSnapshots removes those of a build.
func (c *Catalog) removeSnapshots(id string) error {
	names, err := c.Engine.SnapshotNames()
	for _, name := range names {
		if !strings.HasPrefix(name, snapshotPrefix(id)) {
			continue
		}
		if failure := c.Engine.RemoveSnapshot(name); !errors.Is(failure, api.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// Remove removes a template with all its builds. Sandboxes that were made from it go on.
func (c *Catalog) Remove(name Name) error {
	_, err := c.update(name, false, func(r *Record) error {
		for _, b := range r.Builds {
			if b.Status == Building {
				return fmt.Errorf("template %q is %w: wait for its build to end", name.Name, api.ErrInUse)
			}
			r.Dropped = append(r.Dropped, b.ID)
		}
		r.Builds, r.Tags = nil, map[string]Tag{}
		return nil
	})
	if errors.Is(err, api.ErrCorrupt) {
		return c.removeDamaged(name)
	}
	return err
}

// RemoveUntagged removes one of [Record.Untagged], or returns [api.ErrInUse].
func (c *Catalog) RemoveUntagged(name Name, id string) error {
	_, err := c.update(name, false, func(r *Record) error {
		b := r.Build(id)
		if !slices.Contains(r.Untagged(), b) {
			return fmt.Errorf("build %s is %w", id, api.ErrInUse)
		}
		r.Builds, r.Dropped = slices.DeleteFunc(r.Builds, func(other *Build) bool { return other == b }), append(r.Dropped, id)
		return nil
	})
	return err
}

// removeDamaged finds the builds by their images.
func (c *Catalog) removeDamaged(name Name) error {
	images, err := c.Engine.ImageStore().ListPrefix(ImageOf(name, ""))
	for _, image := range images {
		err = errors.Join(err, c.free(name, strings.TrimPrefix(image.Name, ImageOf(name, ""))))
	}
	if err != nil {
		return err
	}
	r, _ := c.readRecord(name)
	return c.removeRecord(r)
}

// Assign points tags at the build that another tag names.
func (c *Catalog) Assign(name Name, from string, tags []string) (target *Build, err error) {
	_, err = c.update(name, false, func(r *Record) error {
		if target, err = r.Tagged(from); err != nil {
			return err
		}
		return r.assign(target, tags)
	})
	return target, err
}

// Untag removes tags. One that is not there is an error, and then none is removed.
func (c *Catalog) Untag(name Name, tags []string) error {
	_, err := c.update(name, false, func(r *Record) error {
		for _, tag := range tags {
			if _, found := r.Tags[tag]; !found {
				return fmt.Errorf("tag %q of template %q %w", tag, name.Name, api.ErrNotFound)
			}
			delete(r.Tags, tag)
		}
		return nil
	})
	return err
}

// RemoveNamed removes one of owner's templates, or for NAME:TAG that tag.
func (c *Catalog) RemoveNamed(owner, text string) error {
	name, tag, err := Parse(owner, text)
	switch {
	case err != nil:
		return fmt.Errorf("template %.140q %w", text, api.ErrNotFound)
	case tag != "":
		return c.Untag(name, []string{tag})
	}
	return c.Remove(name)
}
