package bootcache

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// rehearsalProgram lies in the agent's own folder, outside the user's root.
const rehearsalProgram = "/dev/.bulkhead/rehearsal"

// storedHints is what a boot cache's manifest has in place of settings. It is stored.
type storedHints struct {
	// Prefault is as in control.Machine.
	Prefault []byte `json:"prefault,omitempty"`
}

// Capture readies a guest that has just booted for being copied, and takes its snapshot.
func Capture(ctx context.Context, m *machine.Machine) (*store.Snapshot, error) {
	// Commands run now spare every copy the work that only a first one does.
	for _, step := range []func(context.Context, *machine.Machine) error{installRehearsal, rehearse, rehearse} {
		if err := step(ctx, m); err != nil {
			return nil, fmt.Errorf("warm the boot cache: %w", err)
		}
	}
	// Otherwise each copy would write out what the boot has changed.
	m.Sync(ctx)
	booted, _, err := m.Snapshot(ctx, true)
	if err != nil {
		return nil, err
	}
	hints, err := findHints(ctx, m)
	if err == nil {
		booted.Settings, err = json.Marshal(hints)
	}
	if err != nil {
		booted.Release()
		return nil, fmt.Errorf("try the boot cache: %w", err)
	}
	return booted, nil
}

func installRehearsal(ctx context.Context, m *machine.Machine) error {
	call, err := m.Open(ctx, &protocol.Request{Op: protocol.OpWrite, Path: rehearsalProgram, Mode: 0o700}, nil)
	if err != nil {
		return err
	}
	defer call.Close()
	_, _ = call.SendAll(bytes.NewReader(trivialProgram())) // the reply says if it failed
	_, err = call.Reply()
	return err
}

func rehearse(ctx context.Context, m *machine.Machine) error {
	call, err := m.Open(ctx, &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{
		Args: []protocol.Text{rehearsalProgram}, Env: []protocol.Text{"A=1"}, Dir: "/",
	}}, nil)
	if err != nil {
		return err
	}
	defer call.Close()
	if _, err = call.Reply(); err == nil {
		_, err = call.ReceiveOutput(func(protocol.Kind, []byte) error { return nil })
		err = call.Explain(err)
	}
	return err
}

// findHints lets the guest do what each copy will do first, and sees which pages
// that writes. Copying those at once costs less than two faults for each.
func findHints(ctx context.Context, m *machine.Machine) (hints storedHints, err error) {
	if err := m.Resume(ctx, true); err != nil {
		return hints, err
	}
	// More than this is not a command's doing, and would cost every copy memory.
	hints.Prefault, err = pagesOfACommand(ctx, m, 3<<20)
	return hints, err
}

// TryFirstUse runs a command in a guest that has just been restored from any snapshot. It returns
// the pages that have been written since, also by the hooks of a copy, as in control.Machine.
func TryFirstUse(ctx context.Context, m *machine.Machine) (prefault []byte, err error) {
	if err := installRehearsal(ctx, m); err != nil {
		return nil, err
	}
	return pagesOfACommand(ctx, m, 16<<20)
}

// pagesOfACommand returns none if they pass limit. It leaves the guest paused.
func pagesOfACommand(ctx context.Context, m *machine.Machine, limit int64) (prefault []byte, err error) {
	if err := rehearse(ctx, m); err != nil {
		return nil, err
	}
	after, _, err := m.Snapshot(ctx, true)
	if err != nil {
		return nil, err
	}
	defer after.Release()
	written, err := layer.ReadTable(after.Memory[len(after.Memory)-1].FD(), after.Shape.Memory)
	if err != nil || len(written) > layer.MaxMappings || layer.Total(written) > limit {
		return nil, err
	}
	for _, e := range written {
		prefault = binary.LittleEndian.AppendUint32(prefault, uint32(e.Start/layer.BlockSize))
		prefault = binary.LittleEndian.AppendUint32(prefault, uint32(e.End/layer.BlockSize))
	}
	return prefault, nil
}

// Prefault returns the pages that a copy is about to write, or none for any other snapshot.
func Prefault(from *store.Snapshot) []byte {
	var hints storedHints
	if from.Sandbox == "" && from.State != nil {
		_ = json.Unmarshal(from.Settings, &hints) // they only save time
	}
	return hints.Prefault
}
