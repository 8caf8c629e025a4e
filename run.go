package bulkhead

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// run is one life of a sandbox's process, with what it holds on the host. A
// sandbox gets a new one when it is resumed or rolled back.
type run struct {
	*machine.Machine
	network *gateway.Network // nil without a network device
	volumes []heldVolume
	// renew is set while a restored guest has yet to take on its identity.
	renew bool
	close func() error
}

type heldVolume struct {
	store.Mount
	disk *os.File
}

// start boots files if they are given, and otherwise restores from.
func (s *Sandbox) start(ctx context.Context, from *store.Snapshot, files *bootFiles, paused bool) (_ *run, err error) {
	host, err := s.engine.machines()
	if err != nil {
		return nil, err
	}
	var cleanup undo.Stack
	defer cleanup.OnError(&err)
	r := &run{renew: paused, close: sync.OnceValue(cleanup.Run)}

	own := *from
	own.Shape.Volumes = slices.Clone(from.Shape.Volumes)
	options := &machine.Options{From: &own, Hostname: s.id, Limits: s.current().Limits.internal(), Paused: paused, Prefault: hintsOf(from).Prefault}
	if files != nil {
		options.Kernel = files.kernel
		if options.Setup.RootType, err = files.rootType(); err != nil {
			return nil, err
		}
	}
	for i := range own.Shape.Volumes {
		mount := &own.Shape.Volumes[i]
		disk, size, err := s.engine.store.OpenVolume(mount, s.id)
		if err != nil {
			return nil, storeError("volume", err)
		}
		r.holdVolume(s.engine.store, heldVolume{*mount, disk}, &cleanup)
		options.Volumes = append(options.Volumes, machine.Volume{File: disk, Size: size})
		options.Setup.Volumes = append(options.Setup.Volumes, protocol.Volume{Path: mount.Path, ReadOnly: mount.ReadOnly})
	}
	if own.Shape.Network {
		if r.network, err = s.startNetwork(ctx, from.Network, options); err != nil {
			return nil, err
		}
		cleanup.Close(r.network)
	}
	if s.engine.liveDir != "" {
		options.Kept = s.engine.store.KeptDisk(store.NewID())
		cleanup.Push(func() error {
			if s.keepsDisk(options.Kept.Name) {
				return nil
			}
			return options.Kept.Remove()
		})
	}
	phase.End(ctx, "engine")
	if r.Machine, err = host.Start(ctx, options); err != nil {
		return nil, err
	}
	cleanup.Close(r.Machine)
	return r, nil
}

// rejoin adopts a detached machine.
func (s *Sandbox) rejoin(record *machine.Record) (_ *run, err error) {
	adopted, err := s.engine.host.Adopt(record, s.id, s.current().Limits.internal())
	if err != nil {
		return nil, err
	}
	var cleanup undo.Stack
	defer cleanup.OnError(&err)
	r := &run{Machine: adopted.Machine, close: sync.OnceValue(cleanup.Run)}
	for i, disk := range adopted.Volumes {
		r.holdVolume(s.engine.store, heldVolume{record.Shape.Volumes[i], disk}, &cleanup)
	}
	if adopted.Tap != nil {
		if r.network, err = s.adoptNetwork(adopted.Tap, nil); err == nil {
			cleanup.Close(r.network)
		} else if !errors.Is(err, netfilter.ErrForeign) {
			err = r.Postpone(err)
		}
	}
	cleanup.Close(r.Machine)
	return r, err
}

func (r *run) holdVolume(home *store.Store, v heldVolume, cleanup *undo.Stack) {
	r.volumes = append(r.volumes, v)
	cleanup.Push(func() error {
		if r.Machine != nil && r.Left() {
			return v.disk.Close() // the VMM's descriptor keeps the lock
		}
		return errors.Join(home.SyncVolume(v.Mount, v.disk), store.Unlock(v.disk))
	})
}

func (r *run) syncVolumes(home *store.Store) (err error) {
	for _, v := range r.volumes {
		err = errors.Join(err, home.SyncVolume(v.Mount, v.disk))
	}
	return err
}

// displaced reports whether any of its disks is no longer the state folder's.
func (r *run) displaced(home *store.Store) bool {
	return r.Displaced() || slices.ContainsFunc(r.volumes, func(v heldVolume) bool { return home.VolumeDisplaced(v.Name, v.disk) })
}

func (r *run) flows() ([]netfilter.Flow, error) {
	if r.network == nil {
		return nil, nil
	}
	return r.network.Flows()
}
