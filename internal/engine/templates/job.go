package templates

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// ImagePrefix starts the names of the images that an owner's templates have.
func ImagePrefix(owner string) string {
	return "bulkhead.invalid/templates/" + shortHash(owner) + "/"
}

// ImageOf returns the name of a build's own image. Names are hashed, since images' have another grammar.
func ImageOf(name Name, id string) string {
	return ImagePrefix(name.Owner) + shortHash(name.Name) + ":" + id
}

func shortHash(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text)))[:32] }

// Check fills in a recipe's defaults, and refuses one that no sandbox could have.
func (r *Recipe) Check() error {
	r.CPUs, r.Memory, r.Disk = cmp.Or(r.CPUs, api.DefaultCPUs), cmp.Or(r.Memory, api.DefaultMemory), cmp.Or(r.Disk, api.DefaultDisk)
	if len(r.Policy.Secrets) > 0 {
		return fmt.Errorf("%w policy: a template stores no secret; give it to each create", api.ErrInvalid)
	}
	if err := engine.CheckArguments(slices.Concat(r.Start, r.Ready)); err != nil {
		return err
	}
	return engine.CheckSpec(api.Spec{CPUs: r.CPUs, CPUModel: r.CPUModel, Memory: r.Memory, Disk: r.Disk, Policy: &r.Policy})
}

// Request adds a build that waits, and the template if it is new. With no tags it gets the default one.
func (c *Catalog) Request(name Name, tags []string, recipe Recipe) (*Build, error) {
	if err := recipe.Check(); err != nil {
		return nil, err
	}
	if len(tags) == 0 {
		tags = []string{DefaultTag}
	}
	b := &Build{ID: newBuildID(), Status: Waiting, Created: time.Now().UTC(), Wants: slices.Compact(slices.Sorted(slices.Values(tags))), Recipe: recipe}
	_, err := c.update(name, true, func(r *Record) error {
		if len(r.Builds) >= maxBuilds || len(b.Wants) > MaxTags {
			return fmt.Errorf("template %q would be %w of %d builds or %d tags", name.Name, api.ErrLimit, maxBuilds, MaxTags)
		}
		r.Builds = append(r.Builds, b)
		return nil
	})
	return b, err
}

// Job is a build under way. End it with Finish or Fail.
type Job struct {
	buildLog
	// Build's recipe may be changed until then.
	Build   Build
	name    Name
	catalog *Catalog
}

// Begin starts a build that is waiting.
func (c *Catalog) Begin(name Name, id string) (*Job, error) {
	j := &Job{name: name, catalog: c}
	_, err := c.update(name, false, func(r *Record) error {
		b := r.Build(id)
		if b == nil {
			return fmt.Errorf("build %.40q %w", id, api.ErrNotFound)
		}
		if b.Status != Waiting {
			return fmt.Errorf("build %s has been started already: %w", id, api.ErrState)
		}
		b.Status = Building
		if c.Fleet != nil {
			b.Worker = c.Fleet.Worker
		}
		j.Build = *b
		if j.file != nil {
			return nil // an earlier try has opened it
		}
		return j.openLog()
	})
	if err != nil && j.file != nil {
		_ = store.Unlock(j.file)
	}
	return j, err
}

// openLog takes the lock that tells a build under way from one whose process has died.
func (j *Job) openLog() (err error) {
	defer j.catalog.store().User().Act()()
	if err := os.MkdirAll(j.catalog.path(j.name), 0o700); err != nil {
		return err
	}
	if j.file, err = os.OpenFile(j.catalog.logPath(j.name, j.Build.ID), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return err
	}
	return waitForLock(context.Background(), j.file)
}

// Image is the name under which the job's image must be stored before Finish.
func (j *Job) Image() string { return ImageOf(j.name, j.Build.ID) }

// Prepare takes the build's snapshot, if it has commands.
func (j *Job) Prepare(ctx context.Context) error {
	if err := j.Build.Check(); err != nil || !j.Build.HasCommands() {
		return err
	}
	snapshot, err := j.catalog.snapshotName(&j.Build)
	if err != nil {
		return err
	}
	return j.catalog.takeSnapshot(ctx, j.name, &j.Build, snapshot, j)
}

// Finish gives the build its tags, but for those that a later build has taken.
func (j *Job) Finish() (*Record, error) {
	j.shareLog()
	r, err := j.catalog.update(j.name, false, func(r *Record) error {
		b := r.Build(j.Build.ID)
		if b == nil {
			return notFound(j.name)
		}
		b.Recipe, b.Status, b.Finished = j.Build.Recipe, Ready, time.Now().UTC()
		return r.assign(b, slices.DeleteFunc(slices.Clone(b.Wants), func(tag string) bool {
			rival := r.Build(r.Tags[tag].Build)
			return rival != nil && rival.Created.After(b.Created)
		}))
	})
	if r == nil {
		return nil, errors.Join(err, j.Fail("", err.Error()))
	}
	return r, errors.Join(err, store.Unlock(j.file))
}

// Fail records why, and leaves the template's tags as they were.
func (j *Job) Fail(step, why string) error {
	j.Say(Error, step, "Build failed: "+why)
	defer func() { _ = store.Unlock(j.file) }()
	j.shareLog()
	unfreed := j.catalog.free(j.name, j.Build.ID)
	_, err := j.catalog.update(j.name, false, func(r *Record) error {
		if b := r.Build(j.Build.ID); b != nil {
			b.fail(step, why[:min(len(why), maxLine)])
		}
		return nil
	})
	return errors.Join(unfreed, err)
}

// abandon leaves no trace of a job whose caller is there to hear of its failure.
func (j *Job) abandon() error {
	defer func() { _ = store.Unlock(j.file) }()
	_, err := j.catalog.update(j.name, false, func(r *Record) error {
		r.Builds = slices.DeleteFunc(r.Builds, func(b *Build) bool { return b.ID == j.Build.ID })
		r.Dropped = append(r.Dropped, j.Build.ID)
		return nil
	})
	return err
}
