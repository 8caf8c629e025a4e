package daemon

import (
	"cmp"
	"crypto/rand"
	"errors"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
)

// maxVolumes is for each key, whose quota bounds their size.
const maxVolumes = 1000

// snapshot is the one way from a caller and a name to a snapshot.
func (s *Server) snapshot(who caller, name string) (bulkhead.Snapshot, error) {
	snapshot, err := s.engine.Snapshot(who.stored(name))
	if errors.Is(err, bulkhead.ErrNotFound) || errors.Is(err, bulkhead.ErrInvalid) || err == nil && !who.owns(snapshot.Labels[labelOwner]) {
		return bulkhead.Snapshot{}, missing("snapshot", name)
	}
	return snapshot, err
}

// snapshots returns the caller's, by the names that it knows. One that cannot be read
// is nobody's, so it goes to the log.
func (s *Server) snapshots(who caller) []bulkhead.Snapshot {
	all, err := s.engine.Snapshots()
	if err != nil {
		s.log.Error("some snapshots cannot be read", "error", err)
	}
	all = slices.DeleteFunc(all, func(snapshot bulkhead.Snapshot) bool { return !who.owns(snapshot.Labels[labelOwner]) })
	for i := range all {
		all[i].Name = who.shown(all[i].Name)
	}
	return all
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

type e2bSnapshotRequest struct {
	Name   string `json:"name,omitempty"`
	Memory *bool  `json:"memory,omitempty"`
}

type e2bSnapshot struct {
	ID    string   `json:"snapshotID"`
	Names []string `json:"names"`
}

func (s *Server) takeSnapshot(c *call, in *e2bSnapshotRequest) (out e2bSnapshot, err error) {
	if err := refuseOptions(option{`"memory": false`, isFalse(in.Memory)}); err != nil {
		return out, err
	}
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
	end, err := c.box.use(c.ctx, false)
	if err != nil {
		return out, err
	}
	defer end()
	name := cmp.Or(in.Name, strings.ToLower(rand.Text()[:20]))
	if _, err := c.box.Snapshot(c.ctx, bulkhead.SnapshotOptions{Name: c.stored(name), Labels: map[string]string{labelOwner: c.Name}}); err != nil {
		return out, err
	}
	c.box.announce("snapshotted", name)
	return e2bSnapshot{name, []string{name}}, nil
}

func (s *Server) listSnapshots(c *call, _ *none) ([]client.Snapshot, error) {
	return convert(s.snapshots(c.caller), func(s bulkhead.Snapshot) client.Snapshot {
		return client.Snapshot{Name: s.Name, Created: s.Created, Sandbox: s.Sandbox, Memory: s.Memory, Size: s.Size}
	}), nil
}

func (s *Server) e2bSnapshots(c *call, _ *none) ([]e2bSnapshot, error) {
	query := c.r.URL.Query()
	found, err := page(c, slices.DeleteFunc(s.snapshots(c.caller), func(s bulkhead.Snapshot) bool {
		return cmp.Or(query.Get("sandboxID"), s.Sandbox) != s.Sandbox || cmp.Or(query.Get("name"), s.Name) != s.Name
	}), func(s bulkhead.Snapshot) position { return position{s.Created.UnixNano(), s.Name} })
	return convert(found, func(s bulkhead.Snapshot) e2bSnapshot { return e2bSnapshot{s.Name, []string{s.Name}} }), err
}

func (s *Server) removeSnapshot(c *call, _ *none) (none, error) {
	name := c.r.PathValue("name")
	// The operator can remove even one that cannot be read.
	if _, err := s.snapshot(c.caller, name); err != nil && !c.operator {
		return none{}, err
	}
	defer s.countStored()
	return none{}, s.engine.RemoveSnapshot(c.stored(name))
}

func (s *Server) volumes(who caller) []bulkhead.Volume {
	all, err := s.engine.Volumes()
	if err != nil {
		s.log.Error("some volumes cannot be read", "error", err)
	}
	return slices.DeleteFunc(all, func(v bulkhead.Volume) bool { return !who.owns(v.Labels[labelOwner]) })
}

// volume is the one way from a caller and a name to a volume.
func (s *Server) volume(who caller, name string) (bulkhead.Volume, error) {
	for _, v := range s.volumes(who) {
		if v.Name == who.stored(name) {
			return v, nil
		}
	}
	return bulkhead.Volume{}, missing("volume", name)
}

func (s *Server) createVolume(c *call, in *client.Volume) (out client.Volume, err error) {
	out = client.Volume{Name: in.Name, Size: cmp.Or(in.Size, defaultDisk)}
	if in.Name == "" || out.Size < 0 || out.Size > maxSize {
		return out, invalid("a volume has a name, and a size of at most 1 TiB")
	}
	defer s.lockShelf(c.caller)()
	if count := int64(len(s.volumes(c.caller))); count >= maxVolumes && !c.operator {
		return out, overQuota("volumes", count+1, maxVolumes)
	}
	room := &claim{quota: load{disk: out.Size}}
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return out, err
	}
	defer s.release(room)
	_, err = s.engine.CreateVolume(bulkhead.Volume{Name: c.stored(in.Name), Size: out.Size, Labels: map[string]string{labelOwner: c.Name}})
	s.countStored()
	return out, err
}

func (s *Server) listVolumes(c *call, _ *none) ([]client.Volume, error) {
	return convert(s.volumes(c.caller), func(v bulkhead.Volume) client.Volume { return client.Volume{Name: c.shown(v.Name), Size: v.Size} }), nil
}

func (s *Server) removeVolume(c *call, _ *none) (none, error) {
	v, err := s.volume(c.caller, c.r.PathValue("name"))
	if err == nil {
		err = s.engine.RemoveVolume(v.Name)
		s.countStored()
	}
	return none{}, err
}

type e2bVolumeRequest struct {
	Name string `json:"name"`
}

// e2bVolume's token is always empty, since a volume's files are reached through a sandbox.
type e2bVolume struct {
	ID    string `json:"volumeID"`
	Name  string `json:"name"`
	Token string `json:"token"`
}

func (s *Server) e2bCreateVolume(c *call, in *e2bVolumeRequest) (e2bVolume, error) {
	_, err := s.createVolume(c, &client.Volume{Name: in.Name})
	return e2bVolume{ID: in.Name, Name: in.Name}, err
}

func (s *Server) e2bVolumes(c *call, _ *none) ([]e2bVolume, error) {
	return convert(s.volumes(c.caller), func(v bulkhead.Volume) e2bVolume { return e2bVolume{ID: c.shown(v.Name), Name: c.shown(v.Name)} }), nil
}

func (s *Server) e2bVolume(c *call, _ *none) (e2bVolume, error) {
	name := c.r.PathValue("name")
	_, err := s.volume(c.caller, name)
	return e2bVolume{ID: name, Name: name}, err
}
