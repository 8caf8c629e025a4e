package bulkhead

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

const (
	defaultMemory = 512 << 20
	minMemory     = 64 << 20
	defaultDisk   = 4 << 30
	maxVolumes    = 8
	maxPath       = 4095
	// maxArgument is Linux's MAX_ARG_STRLEN, less the NUL.
	maxArgument  = 128<<10 - 1
	maxArguments = 2 << 20
	maxLabels    = 64 << 10
)

// Spec describes a sandbox. The zero value is a small shell environment with no
// network.
type Spec struct {
	// Image names an OCI image, which is pulled if the store lacks it.
	Image string
	// RootFS is the path of an EROFS, ext4 or SquashFS disk to use as the root.
	// It is never written to. If something else writes to it, the sandbox gets [ErrRootChanged].
	RootFS string
	// Snapshot names a snapshot or a template to start a copy of. Its processes
	// carry on. Its size, CPU model and volumes cannot be changed. Its Env, User, Dir, Limits
	// and Policy hold unless they are set here; secrets are never in a snapshot.
	// Set at most one of Image, RootFS and Snapshot.
	Snapshot string
	// Cold boots a kernel, where the default is to restore a template that was
	// made on first use. A sandbox with volumes always boots.
	Cold bool

	// CPUs is the number of vCPUs, from 1, the default, to 32.
	CPUs int
	// CPUModel says which CPU features the guest is offered, and so where its snapshots
	// can resume. "x86-64-v2", "x86-64-v3" and "x86-64-v4" resume on any host of the same
	// vendor that has that level. "host" is all of this host's features, less those that
	// updates and later CPUs are known to take away. The default is [Config.CPUModel],
	// or else "host".
	CPUModel string
	// Memory is a whole number of MiB from 64 MiB to 512 GiB, in bytes. The
	// default is 512 MiB. The host gives only what the guest uses.
	Memory int64
	// Disk is the size of the writable disk over the root, a whole number of MiB
	// from 16 MiB to 1 TiB, in bytes. The default is 4 GiB.
	Disk   int64
	Limits Limits
	// Volumes lists up to eight volumes to mount.
	Volumes []Mount

	// Env holds NAME=VALUE pairs for every command, over the image's.
	Env []string
	// User is USER or USER:GROUP, by name or number. The default is the image's, or root.
	User string
	// Dir is the working folder, which is made if need be. The default is the image's, or /.
	Dir string

	// Policy says what the sandbox may reach. Nil gives it no network device at
	// all, for good. An empty policy can be widened later.
	Policy *Policy
	// Events gets the network's audit events, one at a time, from forks too.
	// Traffic waits for it, and it must not call the sandbox.
	Events func(Event)
	// Checkpoints has snapshots taken on an interval.
	Checkpoints Checkpoints
	// Labels is the caller's own, up to 64 KiB. The guest never sees it.
	Labels map[string]string
	// Progress hears how far the pull of an image has come.
	Progress func(ImageProgress)
}

// Limits bounds what a sandbox takes from its neighbours. A zero rate is no limit.
type Limits struct {
	// CPU is processor time in CPUs, from 0.01. It counts the work of the
	// sandbox's devices too. The default is one more than its vCPUs.
	CPU float64 `json:"cpu,omitempty"`
	// DiskBytes and DiskOps are rates per second, for each of the guest's disks.
	DiskBytes int64 `json:"disk_bytes,omitempty"`
	DiskOps   int64 `json:"disk_ops,omitempty"`
	// NetworkBytes and NetworkPackets are rates per second, for each direction.
	NetworkBytes   int64 `json:"network_bytes,omitempty"`
	NetworkPackets int64 `json:"network_packets,omitempty"`
	// HostDiskBytes and HostDiskOps are rates per second, for each direction, of
	// what gets past the page cache to the disk under the state folder.
	HostDiskBytes int64 `json:"host_disk_bytes,omitempty"`
	HostDiskOps   int64 `json:"host_disk_ops,omitempty"`
}

// Mount puts a volume in a sandbox. A volume has one writer or many readers.
type Mount struct {
	Volume string
	// Path is an absolute path in the guest.
	Path     string
	ReadOnly bool
}

// Checkpoints is a rule for rolling snapshots. They outlast the sandbox, unless
// it is removed with [Sandbox.Remove]. Forks do not inherit the rule.
type Checkpoints struct {
	// Every is the time from one to the next, at least 100 ms. Zero means none.
	Every time.Duration `json:"every,omitempty"`
	// Keep is how many of the newest are kept, up to 1,000. The default is 3.
	Keep int `json:"keep,omitempty"`
}

// settings is what a snapshot keeps of a Spec, beyond its shape. It is stored.
type settings struct {
	Image       string            `json:"image,omitempty"`
	Origin      string            `json:"origin,omitempty"` // the snapshot that it was created from
	Created     time.Time         `json:"created"`
	Env         []protocol.Text   `json:"env,omitempty"`
	User        protocol.Text     `json:"user,omitempty"`
	Dir         protocol.Text     `json:"dir,omitempty"`
	Entrypoint  []protocol.Text   `json:"entrypoint,omitempty"`
	Cmd         []protocol.Text   `json:"cmd,omitempty"`
	Limits      Limits            `json:"limits,omitzero"`
	Policy      *storedPolicy     `json:"policy,omitempty"`
	Secrets     []secretName      `json:"secrets,omitempty"`
	Authority   string            `json:"authority,omitempty"` // the gateway's that it trusts
	Checkpoints Checkpoints       `json:"checkpoints,omitzero"`
	Labels      map[string]string `json:"labels,omitempty"`
}

func decodeSettings(m *store.Manifest) (s settings, err error) {
	if json.Unmarshal(m.Settings, &s) != nil || s.Limits.check() != nil || checkShape(&m.Shape) != nil {
		return s, fmt.Errorf("its settings are %w", ErrCorrupt)
	}
	return s, nil
}

func (s settings) encode() []byte {
	text, _ := json.Marshal(s) // every field has been checked
	return text
}

// with lays what a Spec sets over s.
func (s settings) with(spec *Spec) settings {
	s.Env = slices.Concat(s.Env, protocol.Convert[protocol.Text](spec.Env))
	s.User = cmp.Or(protocol.Text(spec.User), s.User)
	s.Dir = protocol.Text(s.resolve(spec.Dir))
	s.Limits = cmp.Or(spec.Limits, s.Limits)
	s.Origin, s.Created, s.Checkpoints, s.Labels = spec.Snapshot, time.Now().UTC(), spec.Checkpoints, maps.Clone(spec.Labels)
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

func (spec *Spec) check() error {
	if sources := slices.DeleteFunc([]string{spec.Image, spec.RootFS, spec.Snapshot}, func(s string) bool { return s == "" }); len(sources) > 1 {
		return fmt.Errorf("%w spec: give only one of an image, a root disk and a snapshot", ErrInvalid)
	}
	if spec.Snapshot != "" && (spec.Cold || len(spec.Volumes) > 0) {
		return fmt.Errorf("%w spec: a snapshot cannot be booted cold or given volumes", ErrInvalid)
	}
	if c := spec.Checkpoints; c != (Checkpoints{}) && (c.Every < 100*time.Millisecond || c.Keep < 0 || c.Keep > 1000) {
		return fmt.Errorf("%w checkpoints: take one at most every 100ms, and keep up to 1000", ErrInvalid)
	}
	if _, err := parseModel(spec.CPUModel); err != nil {
		return err
	}
	shape := spec.shape("")
	if spec.Checkpoints.Every != 0 && hasWriter(&shape) {
		return ErrWritableVolume
	}
	return cmp.Or(checkShape(&shape), spec.Limits.check(), checkLabels(spec.Labels), checkEnv(spec.Env),
		checkText("user", spec.User, maxPath), checkText("working folder", spec.Dir, maxPath))
}

// parseModel returns a CPU model's usual name, or nothing for nothing.
func parseModel(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	model, err := vmm.ParseModel(text)
	if err != nil {
		return "", fmt.Errorf("%w %w", ErrInvalid, err)
	}
	return string(model), nil
}

func modelOf(s *store.Shape) string { return cmp.Or(s.CPUModel, string(vmm.ModelHost)) }

// shape takes the engine's CPU model.
func (spec *Spec) shape(defaultModel string) store.Shape {
	model, _ := parseModel(spec.CPUModel) // check reports a bad one
	shape := store.Shape{
		Platform: store.HostPlatform, CPUModel: cmp.Or(model, defaultModel),
		CPUs: cmp.Or(spec.CPUs, 1), Memory: cmp.Or(spec.Memory, defaultMemory), Disk: cmp.Or(spec.Disk, defaultDisk),
		Network: spec.Policy != nil,
	}
	for _, m := range spec.Volumes {
		shape.Volumes = append(shape.Volumes, store.Mount{Name: m.Volume, Path: protocol.Text(m.Path), ReadOnly: m.ReadOnly})
	}
	return shape
}

func checkShape(s *store.Shape) error {
	if s.CPUs < 1 || s.CPUs > vmm.MaxCPUs {
		return fmt.Errorf("%w number of vCPUs %d: use 1 to %d", ErrInvalid, s.CPUs, vmm.MaxCPUs)
	}
	if len(s.Volumes) > maxVolumes {
		return fmt.Errorf("%w number of volumes %d: the limit is %d", ErrInvalid, len(s.Volumes), maxVolumes)
	}
	for i, v := range s.Volumes {
		place := path.Clean(string(v.Path))
		top, _, _ := strings.Cut(place[1:], "/")
		if checkText("", place, maxPath) != nil || !path.IsAbs(place) || slices.Contains([]string{"", "proc", "sys", "dev"}, top) {
			return fmt.Errorf("%w path %.200q for volume %q: use an absolute one, outside /proc, /sys and /dev", ErrInvalid, v.Path, v.Name)
		}
		for _, earlier := range s.Volumes[:i] {
			if earlier.Name == v.Name || strings.HasPrefix(path.Clean(string(earlier.Path))+"/", place+"/") {
				return fmt.Errorf("%w volumes: %q at %q repeats or hides %q at %q", ErrInvalid, v.Name, v.Path, earlier.Name, earlier.Path)
			}
		}
	}
	return cmp.Or(checkSize("memory", s.Memory, minMemory, vmm.MaxMemory), checkSize("disk", s.Disk, ext4.MinSize, ext4.MaxSize))
}

func hasWriter(s *store.Shape) bool {
	return slices.ContainsFunc(s.Volumes, func(m store.Mount) bool { return !m.ReadOnly })
}

func checkSize(what string, size, least, most int64) error {
	if size < least || size > most || size%(1<<20) != 0 {
		return fmt.Errorf("%w %s size of %d bytes: use a whole number of MiB from %d MiB to %d GiB", ErrInvalid, what, size, least>>20, most>>30)
	}
	return nil
}

func (l Limits) check() error {
	if math.IsNaN(l.CPU) || l.CPU != 0 && (l.CPU < 0.01 || l.CPU > 1024) {
		return fmt.Errorf("%w CPU limit %v: use 0.01 to 1024", ErrInvalid, l.CPU)
	}
	rates := []int64{l.DiskBytes, l.DiskOps, l.NetworkBytes, l.NetworkPackets, l.HostDiskBytes, l.HostDiskOps}
	if slices.Min(rates) < 0 || slices.Max(rates) > 1<<40 {
		return fmt.Errorf("%w rate limit: use 0 for none, or up to 2^40 a second", ErrInvalid)
	}
	return nil
}

func (l Limits) internal() machine.Limits { return machine.Limits(l) }

func checkText(what, text string, limit int) error {
	if len(text) > limit {
		return fmt.Errorf("%w %s %.40q...: it has %d bytes, and the limit is %d", ErrInvalid, what, text, len(text), limit)
	}
	if strings.ContainsRune(text, 0) {
		return fmt.Errorf("%w %s %.200q: it has a NUL byte", ErrInvalid, what, text)
	}
	return nil
}

func checkList(what string, list []string) error {
	total := 0
	for _, text := range list {
		if err := checkText(what, text, maxArgument); err != nil {
			return err
		}
		if total += len(text) + 9; total > maxArguments { // as exec counts: a NUL and a pointer
			return fmt.Errorf("%w %ss: together they pass %d bytes", ErrInvalid, what, maxArguments)
		}
	}
	return nil
}

func checkEnv(env []string) error {
	for _, entry := range env {
		if strings.Index(entry, "=") < 1 {
			return fmt.Errorf("%w environment variable %.40q: use NAME=VALUE", ErrInvalid, entry)
		}
	}
	return checkList("environment variable", env)
}

func checkLabels(labels map[string]string) error {
	total := 0
	for name, value := range labels {
		if total += len(name) + len(value) + 1; total > maxLabels || strings.ToValidUTF8(name+"="+value, "") != name+"="+value {
			return fmt.Errorf("%w labels: use UTF-8, and at most %d bytes in all", ErrInvalid, maxLabels)
		}
	}
	return nil
}
