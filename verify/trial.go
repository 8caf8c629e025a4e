package verify

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

const (
	mib        = 1 << 20
	markPrefix = "canary-"
)

// trial is one attempt at a check.
type trial struct {
	*bench
	ctx context.Context
	// control is set when the attempt is meant to get through.
	control bool
	// mark is text that nothing has seen before.
	mark string
	// note is the last thing seen, for the report of a check that did not hold.
	note    string
	cleanup *undo.Stack
}

func newMark() string { return markPrefix + strings.ToLower(rand.Text()[:16]) }

// pick returns what the attempt uses against the guard, or else as the control.
func pick[T any](t *trial, guarded, control T) T {
	if t.control {
		return control
	}
	return guarded
}

// saw reports whether text holds the mark.
func (t *trial) saw(text string) bool { return strings.Contains(text, t.mark) }

// worked reports whether a call succeeded.
func (t *trial) worked(err error) bool {
	t.note = fmt.Sprint("the call returned: ", err)
	ensure(context.Cause(t.ctx))
	return err == nil
}

func (t *trial) close(c io.Closer) { t.cleanup.Close(c) }

// patience is how long anything that ought to happen may take.
func (b *bench) patience() time.Duration { return cmp.Or(b.config.Timeout, time.Minute) }

func (b *bench) asset(name string) string { return filepath.Join(b.config.AssetsDir, name) }

// await polls for something that the host has no event for.
func (t *trial) await(done func() bool) {
	for !done() {
		select {
		case <-time.After(20 * time.Millisecond):
		case <-t.ctx.Done():
			ensure(context.Cause(t.ctx))
		}
	}
}

// folder returns a new one on the state's file system.
func (t *trial) folder() string {
	dir := must(os.MkdirTemp(filepath.Dir(t.state()), "canaries"))
	t.cleanup.Push(func() error { return os.RemoveAll(dir) })
	return dir
}

// canary returns a new file that holds the mark.
func (t *trial) canary() string {
	path := filepath.Join(t.folder(), "canary")
	ensure(os.WriteFile(path, []byte(t.mark), 0o644))
	return path
}

// state is the engines' folder.
func (b *bench) state() string { return engineState(b.config.StateDir) }

func engineState(dir string) string { return filepath.Join(dir, "state") }

type fixture struct {
	value any
	err   error
}

// shared returns what build made for the area's first check that asked for it.
func shared[T any](t *trial, name string, build func(*trial) T) T {
	f := t.fixtures[name]
	if f == nil {
		f = &fixture{}
		lasting := &trial{bench: t.bench, ctx: t.bench.ctx, mark: newMark(), cleanup: &t.bench.cleanup}
		f.err = catch(func() { f.value = build(lasting) })
		t.fixtures[name] = f
	}
	ensure(f.err)
	return f.value.(T)
}

// engineConfig is the operator's, with the mocks in place of the network.
func (t *trial) engineConfig() bulkhead.Config {
	config, lab := t.config, t.lab()
	config.StateDir, config.Spares = t.state(), -1
	config.Upstream = bulkhead.Upstream{Resolver: lab, RootCAs: lab.certificate}
	return config
}

func (t *trial) open(config bulkhead.Config) *bulkhead.Engine {
	engine := must(bulkhead.Open(config))
	t.close(engine)
	return engine
}

func (t *trial) engine() *bulkhead.Engine {
	return shared(t, "engine", func(t *trial) *bulkhead.Engine { return t.open(t.engineConfig()) })
}
