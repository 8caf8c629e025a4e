package bulkhead

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// rehearsalProgram lies in the agent's own folder, outside the user's root.
const rehearsalProgram = "/dev/.bulkhead/rehearsal"

// templateHints is what a template's manifest has in place of settings. It is stored.
type templateHints struct {
	// Prefault is as in control.Machine.
	Prefault []byte `json:"prefault,omitempty"`
}

func (e *Engine) bootTemplate(ctx context.Context, shape store.Shape, files *bootFiles) (_ *store.Snapshot, err error) {
	r, err := e.newSandbox(store.NewID(), shape, settings{}).start(ctx, files.unbooted(shape), files, false)
	if err != nil {
		return nil, err
	}
	defer func() { _ = r.close() }() // the snapshot is whole by then
	// Commands run now spare every copy the work that only a first one does.
	if err := cmp.Or(installRehearsal(ctx, r), rehearse(ctx, r), rehearse(ctx, r)); err != nil {
		return nil, fmt.Errorf("warm the template: %w", err)
	}
	template, _, err := r.Snapshot(ctx, true)
	if err != nil {
		return nil, err
	}
	hints, err := findHints(ctx, r)
	if err == nil {
		template.Settings, err = json.Marshal(hints)
	}
	if err != nil {
		template.Release()
		return nil, fmt.Errorf("try the template: %w", err)
	}
	return template, nil
}

func installRehearsal(ctx context.Context, r *run) error {
	call, err := r.Open(ctx, &protocol.Request{Op: protocol.OpWrite, Path: rehearsalProgram, Mode: 0o700}, nil)
	if err != nil {
		return err
	}
	defer call.Close()
	_, _ = call.SendAll(bytes.NewReader(trivialProgram())) // the reply says if it failed
	_, err = call.Reply()
	return err
}

func rehearse(ctx context.Context, r *run) error {
	call, err := r.Open(ctx, &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{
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
func findHints(ctx context.Context, r *run) (hints templateHints, err error) {
	if err := cmp.Or(r.Resume(ctx, true), rehearse(ctx, r)); err != nil {
		return hints, err
	}
	after, _, err := r.Snapshot(ctx, true)
	if err != nil {
		return hints, err
	}
	defer after.Release()
	written, err := layer.ReadTable(after.Memory[len(after.Memory)-1].FD(), after.Shape.Memory)
	// More than this is not a command's doing, and would cost every copy memory.
	if err != nil || len(written) > layer.MaxMappings || layer.Total(written) > 3<<20 {
		return hints, err
	}
	for _, e := range written {
		hints.Prefault = binary.LittleEndian.AppendUint32(hints.Prefault, uint32(e.Start/layer.BlockSize))
		hints.Prefault = binary.LittleEndian.AppendUint32(hints.Prefault, uint32(e.End/layer.BlockSize))
	}
	return hints, nil
}

// hintsOf returns none for a snapshot that is not a template.
func hintsOf(from *store.Snapshot) (hints templateHints) {
	if from.Sandbox == "" && from.State != nil {
		_ = json.Unmarshal(from.Settings, &hints) // they only save time
	}
	return hints
}
