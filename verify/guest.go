package verify

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	// The probe is an asset twice over: as a program, and on a disk that serves as a
	// root or as the agent's.
	assetProbe     = "bulkhead-probe"
	assetProbeDisk = "probe.erofs"
	probeInGuest   = "/init"

	guestMemory = 64 * mib
	guestDisk   = 16 * mib
)

// outcome is what the probe says of an action.
type outcome struct {
	Output []byte
	Error  string
}

func words(args []any) (all []string) {
	for _, arg := range args {
		all = append(all, fmt.Sprint(arg))
	}
	return all
}

// spec fills in a small guest whose root holds the probe.
func (t *trial) spec(spec bulkhead.Spec) bulkhead.Spec {
	if spec.Snapshot == "" {
		spec.RootFS = cmp.Or(spec.RootFS, t.asset(assetProbeDisk))
		spec.Memory, spec.Disk = cmp.Or(spec.Memory, guestMemory), cmp.Or(spec.Disk, guestDisk)
	}
	return spec
}

// create makes a sandbox that lasts as long as t.
func (t *trial) create(spec bulkhead.Spec) *bulkhead.Sandbox {
	box := must(t.engine().Create(t.ctx, t.spec(spec)))
	t.close(box)
	return box
}

// guest is create, with the probe waiting to be asked.
func (t *trial) guest(spec bulkhead.Spec) *bulkhead.Sandbox { return t.probed(t.create(spec)) }

// sharedGuest is a plain guest that an area's checks share.
func (t *trial) sharedGuest(name string) *bulkhead.Sandbox {
	return shared(t, name, func(t *trial) *bulkhead.Sandbox { return t.guest(bulkhead.Spec{}) })
}

func (t *trial) probed(box *bulkhead.Sandbox) *bulkhead.Sandbox {
	t.begin(t.ctx, box, "serve").Detach()
	return box
}

// begin starts the probe, and waits until it says that it is ready.
func (t *trial) begin(ctx context.Context, box *bulkhead.Sandbox, args ...any) *bulkhead.Cmd {
	cmd := box.Command(ctx, probeInGuest, words(args)...)
	out := must(cmd.StdoutPipe())
	ensure(cmd.Start())
	if _, err := bufio.NewReader(out).ReadString('\n'); err != nil {
		ensure(fmt.Errorf("the probe did not start: %w", cmp.Or(cmd.Wait(), err)))
	}
	return cmd
}

func (t *trial) fork(box *bulkhead.Sandbox) *bulkhead.Sandbox {
	fork := must(box.Fork(t.ctx, 1))[0]
	t.close(fork)
	return fork
}

func (t *trial) snapshot(box *bulkhead.Sandbox) string {
	name, engine := must(box.Snapshot(t.ctx, bulkhead.SnapshotOptions{})).Name, t.engine()
	t.cleanup.Push(func() error { return ignoring(bulkhead.ErrNotFound, engine.RemoveSnapshot(name)) })
	return name
}

func (t *trial) volume() string {
	name, engine := newMark(), t.engine()
	must(engine.CreateVolume(bulkhead.Volume{Name: name, Size: guestDisk}))
	t.cleanup.Push(func() error { return engine.RemoveVolume(name) })
	return name
}

func ignoring(expected, err error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

func askProbe(ctx context.Context, box *bulkhead.Sandbox, args ...any) (o outcome, err error) {
	conn, err := box.DialContext(ctx, "tcp4", "127.0.0.1:1")
	if err != nil {
		return o, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err = json.NewEncoder(conn).Encode(words(args)); err == nil {
		err = json.NewDecoder(io.LimitReader(conn, 4*mib)).Decode(&o)
	}
	return o, cmp.Or(context.Cause(ctx), err)
}

func (t *trial) heard(action any, o outcome) string {
	t.note = fmt.Sprintf("%s gave %.200q, and the error %.200q", action, o.Output, o.Error)
	return string(o.Output)
}

// try has a guest's probe take an action, which may fail, and returns its output.
func (t *trial) try(box *bulkhead.Sandbox, args ...any) string {
	return t.heard(args[0], must(askProbe(t.ctx, box, args...)))
}

// do is try, for an action that must succeed.
func (t *trial) do(box *bulkhead.Sandbox, args ...any) string {
	o := must(askProbe(t.ctx, box, args...))
	if o.Error != "" {
		ensure(fmt.Errorf("the guest could not %s: %.200q", args[0], o.Error))
	}
	return t.heard(args[0], o)
}

// environment returns what a new command finds in its own.
func (t *trial) environment(box *bulkhead.Sandbox) string {
	var o outcome
	ensure(json.Unmarshal(must(box.Command(t.ctx, probeInGuest, "plain", "environment").Output()), &o))
	return t.heard("environment", o)
}
