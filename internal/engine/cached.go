package engine

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/bootcache"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// mustBoot reports whether the boot cache cannot serve spec. A boot writes to /etc once the
// volumes are mounted, and a build's cache may be mounted anywhere.
func mustBoot(spec *api.Spec) bool {
	return spec.Cold || slices.ContainsFunc(spec.Volumes, func(m api.Mount) bool {
		return strings.HasPrefix(path.Clean(m.Path)+"/", "/etc/") || strings.HasPrefix(m.Volume, CachePrefix)
	})
}

// launchCached boots afresh, once, if what was cached is of no use here.
func (s *Sandbox) launchCached(ctx context.Context, first status, files *bootFiles) error {
	for retried := false; ; retried = true {
		booted, key, err := s.engine.booted(ctx, s.shape, files)
		if err != nil {
			return err
		}
		err = s.launch(ctx, first, booted, nil, "")
		booted.Release()
		if retried || !errors.Is(err, api.ErrCPU) && !errors.Is(err, api.ErrCorrupt) {
			return err
		}
		s.engine.bootCache.Discard(key)
	}
}

// booted returns the boot cache's guest for these files, which the caller must release. Its
// key covers all that went into it, so a change of any makes another.
func (e *Engine) booted(ctx context.Context, shape store.Shape, files *bootFiles) (_ *store.Snapshot, key string, err error) {
	cpu, err := e.host.CPU(&shape)
	if err != nil {
		return nil, "", err
	}
	blanked := *files
	if blanked.blanks, err = e.blanksFor(shape.Volumes); err != nil {
		return nil, "", err
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %d %t %s %s %s %s %s %s %v", shape.CPUs, shape.Memory, shape.Disk, shape.Network,
		files.kernel.Foreign, files.agent.Foreign, files.rootVersion, modelOf(&shape), cpu, machine.KernelArguments, blanked.blanks))
	key = hex.EncodeToString(sum[:16])
	booted, err := e.bootCache.Get(ctx, key, func() (*store.Snapshot, error) {
		var fresh status
		if err := e.newSandbox(store.NewID(), shape, time.Time{}).start(ctx, &fresh, files.unbooted(shape), &blanked, false); err != nil {
			return nil, err
		}
		defer func() { _ = fresh.run.close() }() // the snapshot is whole by then
		captured, err := bootcache.Capture(ctx, fresh.run.Machine)
		if err == nil {
			captured.Shape.Volumes = nil // it serves any of those sizes
		}
		return captured, err
	})
	if err != nil {
		return nil, "", err
	}
	booted.AgentDisk, booted.RootDisk = files.agent.Retain(), files.root.Retain()
	booted.Shape.Volumes = shape.Volumes
	return booted, key, nil
}

// blank is all that a guest's kernel learns of a volume before it mounts it.
type blank struct {
	size     int64
	readOnly bool
}

func (e *Engine) blanksFor(volumes []store.Mount) (blanks []blank, _ error) {
	for _, m := range volumes {
		size, err := e.store.VolumeSize(m.Name)
		if err != nil {
			return nil, storeError("volume", err)
		}
		blanks = append(blanks, blank{size, m.ReadOnly})
	}
	return blanks, nil
}

// addBlanks gives a guest disks of zeros, so that its boot cache holds nothing of any volume.
func (e *Engine) addBlanks(options *machine.Options, blanks []blank, cleanup *undo.Stack) error {
	for _, b := range blanks {
		disk, err := e.store.NewScratch()
		if err != nil {
			return err
		}
		cleanup.Close(disk)
		if err := disk.Truncate(b.size); err != nil {
			return err
		}
		options.Volumes = append(options.Volumes, machine.Volume{File: disk, Size: b.size})
	}
	return nil
}
