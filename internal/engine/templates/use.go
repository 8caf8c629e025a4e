package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// Found is a build that is ready, and its template's name.
type Found struct {
	Name Name
	*Build
}

// Find returns what NAME[:TAG] stands for among owner's templates, or [api.ErrNotFound].
func (c *Catalog) Find(owner, text string) (*Found, error) {
	name, tag, err := Parse(owner, text)
	if err != nil {
		return nil, fmt.Errorf("template %.140q %w", text, api.ErrNotFound)
	}
	r, err := c.readAsOf(name, true)
	if err != nil {
		return nil, err
	}
	b, err := r.Tagged(tag)
	if err != nil {
		return nil, err
	}
	return &Found{name, b}, nil
}

// Size gives spec the template's size, where it asks for none.
func (f *Found) Size(spec *api.Spec) {
	spec.CPUs, spec.Memory, spec.Disk = cmp.Or(spec.CPUs, f.CPUs), cmp.Or(spec.Memory, f.Memory), cmp.Or(spec.Disk, f.Disk)
	spec.CPUModel = cmp.Or(spec.CPUModel, f.CPUModel)
}

// fits reports whether a copy of the template's snapshot can be what spec asks for.
func (f *Found) fits(spec *api.Spec) bool {
	return f.HasCommands() && !spec.Cold && len(spec.Volumes) == 0 &&
		spec.CPUs == f.CPUs && spec.Memory == f.Memory && spec.Disk == f.Disk && spec.CPUModel == f.CPUModel
}

// root points spec at the template's snapshot, which it makes if need be, or else at its image.
func (c *Catalog) root(ctx context.Context, f *Found, spec *api.Spec) (err error) {
	f.Size(spec)
	spec.Snapshot = ""
	if !f.fits(spec) {
		spec.Image = ImageOf(f.Name, f.ID)
		return nil
	}
	// It would otherwise have the policy of the start command.
	spec.Policy = cmp.Or(spec.Policy, &api.Policy{})
	spec.Snapshot, err = c.snapshot(ctx, f)
	return err
}

// Start makes a sandbox of a template. One that cannot be a copy of the snapshot boots the image,
// and runs the template's commands itself.
func (c *Catalog) Start(ctx context.Context, f *Found, spec api.Spec, extras engine.Extras) (*engine.Sandbox, error) {
	extras.Service = f.service()
	for retried := false; ; retried = true {
		own := spec
		if err := c.root(ctx, f, &own); err != nil {
			return nil, err
		}
		box, err := c.Engine.Create(ctx, own, extras)
		if own.Snapshot != "" && !retried && isOfNoUse(err) {
			_ = c.Engine.RemoveSnapshot(own.Snapshot) // if it stays, the retry says what is wrong with it
			continue
		}
		if err != nil || own.Snapshot != "" {
			return box, err
		}
		if err := box.StartService(ctx, io.Discard); err != nil {
			return nil, errors.Join(err, box.Remove(context.WithoutCancel(ctx)))
		}
		return box, nil
	}
}

func isOfNoUse(err error) bool {
	return errors.Is(err, api.ErrCPU) || errors.Is(err, api.ErrCorrupt) || errors.Is(err, api.ErrNotFound)
}

// Warm does ahead of time what a Start of spec would otherwise wait for.
func (c *Catalog) Warm(ctx context.Context, f *Found, spec api.Spec) error {
	if err := c.root(ctx, f, &spec); err != nil {
		return err
	}
	return c.Engine.Warm(ctx, spec)
}

// Refresh makes a template's snapshot, unless this host has one that suits it.
func (c *Catalog) Refresh(ctx context.Context, f *Found) error {
	return c.root(ctx, f, &api.Spec{})
}

// snapshotStart has no dot, so no key has a snapshot of such a name.
const snapshotStart = "template-"

func snapshotPrefix(id string) string { return snapshotStart + id + "-" }

// IsSnapshot reports whether a snapshot is a template's.
func IsSnapshot(s api.Snapshot) bool {
	return strings.HasPrefix(s.Name, snapshotStart) && s.Labels[api.LabelTemplate] != ""
}

func (c *Catalog) snapshotName(b *Build) (string, error) {
	platform, err := c.Engine.Platform(b.CPUModel)
	return snapshotPrefix(b.ID) + platform, err
}

// snapshot returns the name of the template's snapshot for this host.
func (c *Catalog) snapshot(ctx context.Context, f *Found) (string, error) {
	name, err := c.snapshotName(f.Build)
	if err != nil {
		return "", err
	}
	if _, err := c.Engine.Snapshot(name); err == nil {
		return name, nil
	}
	if c.Lifetime == nil {
		return name, c.remake(ctx, f, name)
	}
	select {
	case made := <-c.making.DoChan(name, func() (any, error) { return nil, c.remake(c.Lifetime, f, name) }):
		return name, made.Err
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}

func (c *Catalog) remake(ctx context.Context, f *Found, name string) error {
	unlock, err := c.lockFolder(ctx, c.path(f.Name))
	if err != nil {
		return err
	}
	defer unlock()
	if _, err := c.Engine.Snapshot(name); err == nil {
		return nil // whoever had the lock has made it
	}
	// Those for another platform go first, since they count against their owner's quota.
	if err := c.removeOthers(f.ID); err != nil {
		return err
	}
	err = c.takeSnapshot(ctx, f.Name, f.Build, name, io.Discard)
	if r, failure := c.readRecord(f.Name); errors.Is(failure, api.ErrNotFound) || failure == nil && r.Build(f.ID) == nil {
		return errors.Join(notFound(f.Name), c.removeSnapshots(f.ID))
	}
	if err != nil && !errors.Is(err, api.ErrExists) { // as when another worker was first
		return fmt.Errorf("make the snapshot of template %q: %w", f.Name.Name, err)
	}
	return nil
}

// removeOthers leaves a fleet the recent ones, which its other workers may be using.
func (c *Catalog) removeOthers(id string) error {
	if c.Fleet == nil {
		return c.removeSnapshots(id)
	}
	all, _ := c.Engine.Snapshots() // what stays goes with its build
	for _, s := range all {
		if strings.HasPrefix(s.Name, snapshotPrefix(id)) && time.Since(s.Created) > othersSnapshot {
			_ = c.Engine.RemoveSnapshot(s.Name) // likewise
		}
	}
	return nil
}

func (c *Catalog) takeSnapshot(ctx context.Context, name Name, b *Build, snapshot string, log io.Writer) error {
	spec := api.Spec{Image: ImageOf(name, b.ID), CPUs: b.CPUs, CPUModel: b.CPUModel, Memory: b.Memory, Disk: b.Disk, Policy: new(b.Policy)}
	if c.Admit != nil {
		release, err := c.Admit(ctx, name.Owner, &spec)
		if err != nil {
			return err
		}
		defer release()
	}
	box, err := c.Engine.Create(ctx, spec, engine.Extras{Transient: true, Service: b.service()})
	if err != nil {
		return err
	}
	defer box.Close()
	if err := box.StartService(ctx, log); err != nil {
		return err
	}
	_, err = box.Snapshot(ctx, api.SnapshotOptions{Name: snapshot, Labels: map[string]string{api.LabelOwner: name.Owner, api.LabelTemplate: name.Name}})
	return err
}
