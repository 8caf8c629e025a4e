package engine

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const (
	settingsVersion = 2
	// daemonLabel is where version 1 had Life and Tenant, in one JSON object.
	daemonLabel = "bulkhead.daemon"
)

// settings is all that is stored of a sandbox beside its shape, wherever it is placed.
type settings struct {
	// Version is left out by version 1.
	Version    int             `json:"version,omitempty"`
	Image      string          `json:"image,omitempty"`
	Origin     string          `json:"origin,omitempty"` // the snapshot that it was created from
	Created    time.Time       `json:"created"`
	Env        []protocol.Text `json:"env,omitempty"`
	User       protocol.Text   `json:"user,omitempty"`
	Dir        protocol.Text   `json:"dir,omitempty"`
	Entrypoint []protocol.Text `json:"entrypoint,omitempty"`
	Cmd        []protocol.Text `json:"cmd,omitempty"`
	Service    *Service        `json:"service,omitempty"`
	Limits     api.Limits      `json:"limits,omitzero"`
	// Policy has no secrets. Secrets has what is stored of them, so that their loss can be told.
	Policy      *api.Policy       `json:"policy,omitempty"`
	Secrets     []secretName      `json:"secrets,omitempty"`
	Authority   string            `json:"authority,omitempty"` // the gateway's that it trusts
	Checkpoints api.Checkpoints   `json:"checkpoints,omitzero"`
	Labels      map[string]string `json:"labels,omitempty"`
	Life        Life              `json:"life,omitzero"`
	travels
	// Tenant is the daemon's own. No snapshot has it.
	Tenant json.RawMessage `json:"tenant,omitempty"`
}

// travels is what only a fleet's sandboxes have, and no copy of one.
type travels struct {
	// Recover and WentBack are as in [api.Info].
	Recover  time.Duration `json:"recover,omitempty"`
	WentBack time.Time     `json:"went_back,omitzero"`
	// Claimed is the generation that it was last resumed from, and Tenure the one that it will be next.
	Claimed string `json:"claimed,omitempty"`
	Tenure  string `json:"tenure,omitempty"`
}

type secretName struct {
	Name  string   `json:"name"`
	Hosts []string `json:"hosts"`
	secretPlaces
}

// upgrade brings settings that have just been read to this version. suspended is when the
// sandbox was, if it is.
func (s *settings) upgrade(suspended time.Time) error {
	if s.Version > settingsVersion {
		return fmt.Errorf("its settings have version %d: %w", s.Version, api.ErrVersion)
	}
	if s.Version == settingsVersion {
		return nil
	}
	s.Version = settingsVersion
	record, ok := s.Labels[daemonLabel]
	if !ok {
		s.Life.Parked = suspended // only a daemon suspended anything unasked
		return nil
	}
	if json.Unmarshal([]byte(record), &s.Life) != nil {
		return fmt.Errorf("its settings are %w", api.ErrCorrupt)
	}
	s.Tenant = json.RawMessage(record)
	delete(s.Labels, daemonLabel)
	return nil
}

func decodeSettings(m *store.Manifest) (s settings, err error) {
	err = json.Unmarshal(m.Settings, &s)
	if s.Version <= settingsVersion && (err != nil || checkLimits(s.Limits) != nil || checkShape(&m.Shape) != nil) {
		return s, fmt.Errorf("its settings are %w", api.ErrCorrupt)
	}
	err = s.upgrade(m.Created)
	return s, err
}

func (s settings) encode() []byte {
	text, _ := json.Marshal(s) // every field has been checked
	return text
}

// with lays what a Spec sets over s.
func (s settings) with(spec *api.Spec, extras Extras) settings {
	s.Version, s.Created, s.Origin = settingsVersion, time.Now().UTC(), spec.Snapshot
	s.Env = slices.Concat(s.Env, protocol.Convert[protocol.Text](spec.Env))
	s.User = cmp.Or(protocol.Text(spec.User), s.User)
	s.Dir = protocol.Text(s.resolve(spec.Dir))
	s.Limits = cmp.Or(spec.Limits, s.Limits)
	s.Checkpoints, s.Labels, s.Tenant = spec.Checkpoints, maps.Clone(spec.Labels), extras.Tenant
	s.Life = Life{Timeout: spec.Timeout, SuspendOnTimeout: spec.SuspendOnTimeout, AutoResume: spec.AutoResume, Retention: extras.Retention}
	s.Life.FilesOnTimeout = extras.FilesOnTimeout
	s.travels = travels{Recover: extras.Recover}
	return s
}

// resolve makes a guest's path absolute.
func (s settings) resolve(name string) string {
	if path.IsAbs(name) {
		return name
	}
	dir := path.Join("/", string(s.Dir))
	if name == "" {
		return dir
	}
	return strings.TrimSuffix(dir, "/") + "/" + name
}

func samePolicy(a, b settings) bool {
	return string(settings{Policy: a.Policy, Secrets: a.Secrets}.encode()) == string(settings{Policy: b.Policy, Secrets: b.Secrets}.encode())
}
