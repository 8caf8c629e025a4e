package daemon

import (
	"cmp"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// maxVolumes is for each key, whose quota bounds their size.
const maxVolumes = 1000

// snapshot is the one way from a caller and a name to a snapshot.
func (s *Server) snapshot(who caller, name string) (api.Snapshot, error) {
	snapshot, err := s.engine.Snapshot(who.stored(name))
	if errors.Is(err, api.ErrNotFound) || errors.Is(err, api.ErrInvalid) || err == nil && !who.owns(snapshot.Labels[labelOwner]) {
		return api.Snapshot{}, missing("snapshot", name)
	}
	return snapshot, err
}

// storedSnapshots has the templates' too. One that cannot be read is nobody's, so it goes to the log.
func (s *Server) storedSnapshots() []api.Snapshot {
	all, err := s.engine.Snapshots()
	if err != nil {
		s.log.Error("some snapshots cannot be read", "error", err)
	}
	return all
}

// snapshots returns the caller's, by the names that it knows.
func (s *Server) snapshots(who caller) []api.Snapshot {
	all := slices.DeleteFunc(s.storedSnapshots(), func(snapshot api.Snapshot) bool {
		return !who.owns(snapshot.Labels[labelOwner]) || templates.IsSnapshot(snapshot)
	})
	return convert(all, who.showSnapshot)
}

// lockShelf keeps a key's other calls from adding a snapshot or a volume, until unlock.
func (s *Server) lockShelf(who caller) (unlock func()) {
	s.mu.Lock()
	t := s.tenant(who.Name)
	s.mu.Unlock()
	t.shelf.Lock()
	return t.shelf.Unlock
}

// reserveSnapshot counts a snapshot that is about to be taken, until release.
func (s *Server) reserveSnapshot(who caller) (release func(), err error) {
	if who.operator {
		return func() {}, nil
	}
	s.mu.Lock()
	t := s.tenant(who.Name)
	s.mu.Unlock()
	t.shelf.Lock()
	defer t.shelf.Unlock()
	if total := int64(len(s.snapshots(who))) + t.pending + 1; total > who.Quota.Snapshots {
		return nil, overQuota("snapshots", total, who.Quota.Snapshots)
	}
	t.pending++
	return func() {
		defer s.lockShelf(who)()
		t.pending--
	}, nil
}

func (s *Server) takeSnapshot(c *call, in *wire.Name) (out api.Snapshot, err error) {
	release, err := s.reserveSnapshot(c.caller)
	if err != nil {
		return out, err
	}
	defer release()
	// This is the most that it adds, apart from the files that the guest has written.
	room := &claim{quota: load{disk: c.box.load.memory}}
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return out, err
	}
	defer s.release(room)
	defer s.countStored()
	name := cmp.Or(in.Name, strings.ToLower(rand.Text()[:20]))
	out, err = c.box.Snapshot(c.ctx, api.SnapshotOptions{Name: c.stored(name), Labels: map[string]string{labelOwner: c.Name}})
	return c.showSnapshot(out), err
}

// showSnapshot keeps from a key what is the operator's.
func (c caller) showSnapshot(s api.Snapshot) api.Snapshot {
	if !c.operator {
		s.Name, s.Image, s.Labels = c.shown(s.Name), "", nil
	}
	return s
}

func (s *Server) listSnapshots(c *call, _ *none) ([]api.Snapshot, error) {
	return s.snapshots(c.caller), nil
}

func (s *Server) removeSnapshot(c *call, _ *none) (none, error) {
	name := c.r.PathValue("name")
	s.syncCatalog(c.ctx)
	// The operator can remove even one that cannot be read.
	if _, err := s.snapshot(c.caller, name); err != nil && !c.operator {
		return none{}, err
	}
	defer s.countStored()
	return none{}, s.engine.RemoveSnapshot(c.stored(name))
}

func (s *Server) volumes(who caller) []api.Volume {
	all, err := s.engine.Volumes()
	if err != nil {
		s.log.Error("some volumes cannot be read", "error", err)
	}
	return slices.DeleteFunc(all, func(v api.Volume) bool { return !who.owns(v.Labels[labelOwner]) })
}

// volume is the one way from a caller and a name to a volume.
func (s *Server) volume(who caller, name string) (api.Volume, error) {
	for _, v := range s.volumes(who) {
		if v.Name == who.stored(name) {
			return v, nil
		}
	}
	return api.Volume{}, missing("volume", name)
}

func (s *Server) createVolume(c *call, in *client.Volume) (out api.Volume, err error) {
	size := cmp.Or(in.Size, api.DefaultDisk)
	if in.Name == "" || size < 0 || size > maxSize || !in.Created.IsZero() {
		return out, invalid("a volume has a name, a size of at most 1 TiB, and no time of its own")
	}
	if err := checkMetadata(in.Labels); err != nil {
		return out, err
	}
	labels := map[string]string{labelOwner: c.Name}
	maps.Copy(labels, in.Labels)
	defer s.lockShelf(c.caller)()
	if count := int64(len(s.volumes(c.caller))); count >= maxVolumes && !c.operator {
		return out, overQuota("volumes", count+1, maxVolumes)
	}
	room := &claim{quota: load{disk: size}}
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return out, err
	}
	defer s.release(room)
	out, err = s.engine.CreateVolume(api.Volume{Name: c.stored(in.Name), Size: size, Labels: labels})
	s.countStored()
	return c.showVolume(out), err
}

func (c caller) showVolume(v api.Volume) api.Volume {
	v.Name, v.Labels = c.shown(v.Name), maps.Clone(v.Labels)
	delete(v.Labels, labelOwner)
	return v
}

func (s *Server) listVolumes(c *call, _ *none) ([]client.Volume, error) {
	return convert(s.volumes(c.caller), c.showVolume), nil
}

func (s *Server) removeVolume(c *call, _ *none) (none, error) {
	v, err := s.volume(c.caller, c.r.PathValue("name"))
	if err == nil {
		err = s.engine.RemoveVolume(v.Name)
		s.countStored()
	}
	return none{}, err
}
