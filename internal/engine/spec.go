package engine

import (
	"cmp"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

const (
	minMemory = 64 << 20
	// MaxPath bounds a path in a guest.
	MaxPath = 4095
	// maxArgument is Linux's MAX_ARG_STRLEN, less the NUL.
	maxArgument  = 128<<10 - 1
	maxArguments = 2 << 20
	maxLabels    = 64 << 10
)

func checkSpec(spec *api.Spec) error {
	if sources := slices.DeleteFunc([]string{spec.Image, spec.RootFS, spec.Snapshot}, func(s string) bool { return s == "" }); len(sources) > 1 {
		return fmt.Errorf("%w spec: give only one of an image, a root disk and a snapshot", api.ErrInvalid)
	}
	if spec.Snapshot != "" && (spec.Cold || len(spec.Volumes) > 0) {
		return fmt.Errorf("%w spec: a snapshot cannot be booted cold or given volumes", api.ErrInvalid)
	}
	if c := spec.Checkpoints; c != (api.Checkpoints{}) && (c.Every < 100*time.Millisecond || c.Keep < 0 || c.Keep > 1000) {
		return fmt.Errorf("%w checkpoints: take one at most every 100ms, and keep up to 1000", api.ErrInvalid)
	}
	if spec.PublicPorts || spec.IdempotencyKey != "" || spec.Name != "" || spec.Recover != 0 {
		return fmt.Errorf("%w spec: only a daemon has public ports, idempotency keys, names and recovery", api.ErrInvalid)
	}
	if _, err := parseModel(spec.CPUModel); err != nil {
		return err
	}
	shape := shapeOf(spec, "")
	if spec.Checkpoints.Every != 0 && hasWriter(&shape) {
		return api.ErrWritableVolume
	}
	return cmp.Or(checkShape(&shape), checkLimits(spec.Limits), CheckTimeout(spec.Timeout), checkLabels(spec.Labels), checkEnv(spec.Env),
		CheckText("user", spec.User, MaxPath), CheckText("working folder", spec.Dir, MaxPath))
}

// parseModel returns a CPU model's usual name, or nothing for nothing.
func parseModel(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	model, err := vmm.ParseModel(text)
	if err != nil {
		return "", fmt.Errorf("%w %w", api.ErrInvalid, err)
	}
	return string(model), nil
}

func modelOf(s *store.Shape) string { return cmp.Or(s.CPUModel, string(vmm.ModelHost)) }

// shapeOf takes the engine's CPU model.
func shapeOf(spec *api.Spec, defaultModel string) store.Shape {
	model, _ := parseModel(spec.CPUModel) // check reports a bad one
	shape := store.Shape{
		Platform: store.HostPlatform, CPUModel: cmp.Or(model, defaultModel),
		CPUs: cmp.Or(spec.CPUs, api.DefaultCPUs), Memory: cmp.Or(spec.Memory, api.DefaultMemory), Disk: cmp.Or(spec.Disk, api.DefaultDisk),
		Network: spec.Policy != nil,
	}
	for _, m := range spec.Volumes {
		shape.Volumes = append(shape.Volumes, store.Mount{Name: m.Volume, Path: protocol.Text(m.Path), ReadOnly: m.ReadOnly})
	}
	return shape
}

func checkShape(s *store.Shape) error {
	if s.CPUs < 1 || s.CPUs > api.MaxCPUs {
		return fmt.Errorf("%w number of vCPUs %d: use 1 to %d", api.ErrInvalid, s.CPUs, api.MaxCPUs)
	}
	if len(s.Volumes) > api.MaxVolumes {
		return fmt.Errorf("%w number of volumes %d: the limit is %d", api.ErrInvalid, len(s.Volumes), api.MaxVolumes)
	}
	for i, v := range s.Volumes {
		place := path.Clean(string(v.Path))
		top, _, _ := strings.Cut(place[1:], "/")
		if CheckText("", place, MaxPath) != nil || !path.IsAbs(place) || slices.Contains([]string{"", "proc", "sys", "dev"}, top) {
			return fmt.Errorf("%w path %.200q for volume %q: use an absolute one, outside /proc, /sys and /dev", api.ErrInvalid, v.Path, v.Name)
		}
		for _, earlier := range s.Volumes[:i] {
			if earlier.Name == v.Name || strings.HasPrefix(path.Clean(string(earlier.Path))+"/", place+"/") {
				return fmt.Errorf("%w volumes: %q at %q repeats or hides %q at %q", api.ErrInvalid, v.Name, v.Path, earlier.Name, earlier.Path)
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
		return fmt.Errorf("%w %s size of %d bytes: use a whole number of MiB from %d MiB to %d GiB", api.ErrInvalid, what, size, least>>20, most>>30)
	}
	return nil
}

func checkLimits(l api.Limits) error {
	if math.IsNaN(l.CPU) || l.CPU != 0 && (l.CPU < 0.01 || l.CPU > 1024) {
		return fmt.Errorf("%w CPU limit %v: use 0.01 to 1024", api.ErrInvalid, l.CPU)
	}
	rates := []int64{l.DiskBytes, l.DiskOps, l.NetworkBytes, l.NetworkPackets, l.HostDiskBytes, l.HostDiskOps}
	if slices.Min(rates) < 0 || slices.Max(rates) > 1<<40 {
		return fmt.Errorf("%w rate limit: use 0 for none, or up to 2^40 a second", api.ErrInvalid)
	}
	return nil
}

// CheckText refuses what is too long, or has a NUL byte.
func CheckText(what, text string, limit int) error {
	if len(text) > limit {
		return fmt.Errorf("%w %s %.40q...: it has %d bytes, and the limit is %d", api.ErrInvalid, what, text, len(text), limit)
	}
	if strings.ContainsRune(text, 0) {
		return fmt.Errorf("%w %s %.200q: it has a NUL byte", api.ErrInvalid, what, text)
	}
	return nil
}

func checkList(what string, list []string) error {
	total := 0
	for _, text := range list {
		if err := CheckText(what, text, maxArgument); err != nil {
			return err
		}
		total += len(text) + 9
		if total > maxArguments { // as exec counts: a NUL and a pointer
			return fmt.Errorf("%w %ss: together they pass %d bytes", api.ErrInvalid, what, maxArguments)
		}
	}
	return nil
}

func checkEnv(env []string) error {
	for _, entry := range env {
		if strings.Index(entry, "=") < 1 {
			return fmt.Errorf("%w environment variable %.40q: use NAME=VALUE", api.ErrInvalid, entry)
		}
	}
	return checkList("environment variable", env)
}

func checkLabels(labels map[string]string) error {
	total := 0
	for name, value := range labels {
		total += len(name) + len(value) + 1
		if total > maxLabels || strings.ToValidUTF8(name+"="+value, "") != name+"="+value {
			return fmt.Errorf("%w labels: use UTF-8, and at most %d bytes in all", api.ErrInvalid, maxLabels)
		}
	}
	return nil
}

// CheckTimeout refuses a sandbox's timeout that is out of range.
func CheckTimeout(timeout time.Duration) error {
	if timeout < 0 || timeout > api.MaxTimeout {
		return fmt.Errorf("%w timeout: use 0 to 100 years", api.ErrInvalid)
	}
	return nil
}
