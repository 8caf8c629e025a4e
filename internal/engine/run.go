package engine

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/egress/link"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// run is one life of a sandbox's process, with what it holds on the host. A
// sandbox gets a new one when it is resumed, rolled back or restarted.
type run struct {
	*machine.Machine
	network *egress.Network // nil without a network device
	volumes []heldVolume
	model   string
	close   func() error
}

type heldVolume struct {
	store.Mount
	disk *os.File
}

// start gives next a new run, and makes it running. It boots files if they are given, and
// otherwise restores from. A paused guest has yet to take on its identity.
func (s *Sandbox) start(ctx context.Context, next *status, from *store.Snapshot, files *bootFiles, paused bool) (err error) {
	e := s.engine
	host, err := e.machines()
	if err != nil {
		return err
	}
	var cleanup undo.Stack
	defer cleanup.OnError(&err)
	r := &run{model: modelOf(&from.Shape), close: sync.OnceValue(cleanup.Run)}

	own := *from
	own.Shape.Volumes = slices.Clone(from.Shape.Volumes)
	options := &machine.Options{From: &own, Hostname: s.id, Limits: next.settings.Limits, Paused: paused, Prefault: prefaultOf(host, from)}
	if options.Until, err = e.beginTenure(&next.settings); err != nil {
		return err
	}
	if files != nil {
		options.Kernel = files.kernel
		if options.Setup.RootType, err = files.rootType(); err != nil {
			return err
		}
	}
	if files != nil && files.blanks != nil {
		err = e.addBlanks(options, files.blanks, &cleanup)
	} else {
		err = s.addVolumes(r, options, &cleanup)
	}
	if err != nil {
		return err
	}
	if own.Shape.Network {
		network := egress.Options{Saved: from.Network}
		if r.network, err = s.startNetwork(ctx, next, &network); err != nil {
			return err
		}
		cleanup.Close(r.network)
		options.Tap, options.MAC, options.CA = r.network.Tap(), egress.GuestMAC(), string(network.Authority.PEM())
		options.Setup.Network = egress.GuestNetwork()
	}
	if e.liveDir != "" && !s.isTransient() {
		options.Kept = e.store.KeptDisk(store.NewID())
		cleanup.Push(func() error {
			if s.ledger.keptDisk() == options.Kept.Name {
				return nil
			}
			return options.Kept.Remove()
		})
	}
	phase.End(ctx, "engine")
	if r.Machine, err = host.Start(ctx, options); err != nil {
		return err
	}
	cleanup.Close(r.Machine)
	e.extend(r, next.settings.Tenure)
	next.state, next.run, next.cause, next.ended, next.generation = api.Running, r, nil, time.Time{}, ""
	return nil
}

func (s *Sandbox) addVolumes(r *run, options *machine.Options, cleanup *undo.Stack) error {
	home, from := s.engine.store, options.From
	// Any other guest that is restored has mounted them already.
	mounts := from.State == nil || from.Sandbox == ""
	for i := range from.Shape.Volumes {
		mount := &from.Shape.Volumes[i]
		disk, size, err := home.OpenVolume(mount, s.id)
		if err != nil {
			return storeError("volume", err)
		}
		r.holdVolume(home, heldVolume{*mount, disk}, cleanup)
		options.Volumes = append(options.Volumes, machine.Volume{File: disk, Size: size})
		if mounts {
			options.Setup.Volumes = append(options.Setup.Volumes, protocol.Volume{Path: mount.Path, ReadOnly: mount.ReadOnly})
		}
	}
	return nil
}

// rejoin gives next the run of a detached machine.
func (s *Sandbox) rejoin(next *status, record *machine.Record) (err error) {
	e := s.engine
	adopted, err := e.host.Adopt(record, s.id, next.settings.Limits)
	if err != nil {
		return err
	}
	var cleanup undo.Stack
	defer cleanup.OnError(&err)
	r := &run{Machine: adopted.Machine, model: modelOf(&record.Shape), close: sync.OnceValue(cleanup.Run)}
	for i, disk := range adopted.Volumes {
		r.holdVolume(e.store, heldVolume{record.Shape.Volumes[i], disk}, &cleanup)
	}
	if adopted.Tap != nil {
		defer adopted.Tap.Close()
		r.network, err = s.startNetwork(e.closing, next, &egress.Options{Adopt: adopted.Tap})
		if err == nil {
			cleanup.Close(r.network)
		} else if !errors.Is(err, link.ErrForeign) {
			err = r.Postpone(err)
		}
	}
	cleanup.Close(r.Machine)
	if err == nil {
		e.extend(r, next.settings.Tenure)
		next.run = r
	}
	return err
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
