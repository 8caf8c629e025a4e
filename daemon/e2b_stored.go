package daemon

import (
	"cmp"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

type e2bSnapshotRequest struct {
	Name   string `json:"name,omitempty"`
	Memory *bool  `json:"memory,omitempty"`
}

type e2bSnapshot struct {
	ID    string   `json:"snapshotID"`
	Names []string `json:"names"`
}

func (s *Server) e2bTakeSnapshot(c *call, in *e2bSnapshotRequest) (e2bSnapshot, error) {
	if err := refuseOptions(option{`"memory": false`, isFalse(in.Memory)}); err != nil {
		return e2bSnapshot{}, err
	}
	taken, err := s.takeSnapshot(c, &wire.Name{Name: in.Name})
	return e2bSnapshot{taken.Name, []string{taken.Name}}, err
}

func (s *Server) e2bSnapshots(c *call, _ *none) ([]e2bSnapshot, error) {
	query := c.r.URL.Query()
	found, err := page(c, slices.DeleteFunc(s.snapshots(c.caller), func(s api.Snapshot) bool {
		return cmp.Or(query.Get("sandboxID"), s.Sandbox) != s.Sandbox || cmp.Or(query.Get("name"), s.Name) != s.Name
	}), func(s api.Snapshot) position { return position{s.Created.UnixNano(), s.Name} })
	return convert(found, func(s api.Snapshot) e2bSnapshot { return e2bSnapshot{s.Name, []string{s.Name}} }), err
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
	return convert(s.volumes(c.caller), func(v api.Volume) e2bVolume { return e2bVolume{ID: c.shown(v.Name), Name: c.shown(v.Name)} }), nil
}

func (s *Server) e2bVolume(c *call, _ *none) (e2bVolume, error) {
	name := c.r.PathValue("name")
	_, err := s.volume(c.caller, name)
	return e2bVolume{ID: name, Name: name}, err
}
