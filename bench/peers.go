package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// peers is the other VMMs of a run.
type peers struct {
	vmms     []peer.VMM
	versions map[string]string
}

// findPeers fails for one that was asked for by name, and notes any other that is absent.
func (r *run) findPeers(ctx context.Context) (notes []string, _ error) {
	o := r.options
	// With it, an emulated host hangs its guests too often to measure them.
	noPVEOI := o.Clock != ""
	if o.Firecracker == "" {
		notes = append(notes, "Firecracker was not measured, since no program was named.")
	} else {
		program, err := findProgram(o.Firecracker)
		if err != nil {
			return nil, err
		}
		r.vmms = append(r.vmms, &peer.Firecracker{Program: program, NoPVEOI: noPVEOI})
		if o.FirecrackerJailer != "" {
			inJail := &peer.Firecracker{Program: program, NoPVEOI: noPVEOI, IDs: jailer.IDRange{First: o.Config.FirstID, Count: o.Config.IDs}}
			if inJail.Jailer, err = findProgram(o.FirecrackerJailer); err != nil {
				return nil, err
			}
			r.vmms = append(r.vmms, inJail)
		}
	}
	if qemu, err := peer.FindQEMU(); err != nil {
		notes = append(notes, "QEMU was not measured: "+err.Error())
	} else {
		qemu.NoPVEOI = noPVEOI
		r.vmms = append(r.vmms, qemu)
	}
	r.versions = map[string]string{}
	for _, vmm := range r.vmms {
		var err error
		if r.versions[vmm.Name()], err = vmm.Version(ctx); err != nil {
			return nil, err
		}
	}
	return notes, nil
}

func findProgram(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", fmt.Errorf("find a peer: %w", err)
	}
	return filepath.Abs(resolved)
}

func (s *session) stage(vmm peer.VMM, shape peer.Shape) (*peer.Guest, error) {
	shape.Assets, shape.Memory, shape.Disk = filepath.Join(s.options.Config.StateDir, "peers"), cmp.Or(shape.Memory, guestMiB*mib), diskSize
	if err := peer.CopyAssets(s.options.Config.AssetsDir, shape.Assets); err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	return peer.Stage(vmm, shape)
}

// startPeer returns a guest that has run a command, and lasts as long as the session.
func (s *session) startPeer(vmm peer.VMM, shape peer.Shape) (*peer.Guest, error) {
	g, err := s.stage(vmm, shape)
	if err != nil {
		return nil, err
	}
	s.cleanup.Close(g)
	defer s.alive()
	if err := g.Start(s.ctx); err != nil {
		return nil, err
	}
	_, err = greet(s.ctx, agent(g.Dial), echoIn(shape))
	return g, err
}

func echoIn(shape peer.Shape) []string {
	if shape.Root == "" {
		return echo
	}
	return []string{"echo", greeting}
}

// peerSnapshot saves a guest that has run two commands, as Bulkhead's boot cache has.
func (s *session) peerSnapshot(vmm peer.VMM, shape peer.Shape) (*peer.Guest, error) {
	shape.ToSave = true
	g, err := s.startPeer(vmm, shape)
	if err != nil {
		return nil, err
	}
	if _, err := greet(s.ctx, agent(g.Dial), echoIn(shape)); err != nil {
		return nil, err
	}
	return g, g.Save(s.ctx)
}

// contender is a guest and the name of its VMM.
type contender struct {
	name string
	guest
}

// contenders returns a running guest of each VMM.
func (s *session) contenders() ([]contender, error) {
	box, err := s.plainSandbox(guestMiB)
	all := []contender{{"bulkhead", box}}
	for _, vmm := range s.vmms {
		if err != nil {
			break
		}
		var g *peer.Guest
		g, err = s.startPeer(vmm, peer.Shape{})
		all = append(all, contender{vmm.Name(), agent(g.Dial)})
	}
	return all, err
}
