package bulkhead

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

const (
	trialHost = "doctor.example.com"
	trialFile = "/mark"
)

// trial is a sandbox's life, for Diagnose. Its mark is written at the start, and must be
// found after each step.
type trial struct {
	ctx     context.Context
	config  Config
	mark    string
	port    uint16
	engine  *Engine
	box     *Sandbox
	cleanup undo.Stack
}

// tryLife stops at the first step that fails.
func tryLife(ctx context.Context, config Config) (checks []Check) {
	const remedy = "mend the cause above, or report it with the output of \"bulkhead doctor --json\""
	t := &trial{ctx: ctx, config: config, mark: rand.Text()}
	defer func() {
		if err := t.cleanup.Run(); err != nil {
			checks = append(checks, failed("a trial's clean-up", err.Error(), remedy))
		}
	}()
	folder, err := t.open()
	if err != nil {
		return []Check{failed("state folder", err.Error(), "mend the cause above, or name another folder")}
	}
	checks = append(checks, Check{Name: "state folder", Detail: folder})
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"a trial boot", t.boot}, {"a trial restore", t.restore}, {"a trial fork", t.fork}, {"a trial snapshot", t.snapshot},
		{"a trial suspension", t.suspend}, {"a trial request", t.request},
	} {
		began := time.Now()
		if err := step.run(); err != nil {
			return append(checks, Check{Name: step.name, Detail: t.describeGuest(), Problem: err.Error(), Remedy: remedy})
		}
		checks = append(checks, Check{Name: step.name, Detail: time.Since(began).Round(time.Millisecond).String()})
	}
	return checks
}

// open starts an engine that can reach only the mock, and describes the state folder.
func (t *trial) open() (string, error) {
	c := t.config
	if err := os.MkdirAll(c.StateDir, 0o700); err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(c.StateDir, "doctor-")
	if err != nil {
		return "", err
	}
	t.cleanup.Push(func() error { return os.RemoveAll(dir) })
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return "", &os.PathError{Op: "statfs", Path: dir, Err: err}
	}

	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	mock := &http.Server{ReadHeaderTimeout: c.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, t.mark) // the guest says if it is missing
	})}
	go func() { _ = mock.Serve(listener) }() // until it is closed
	t.cleanup.Close(mock)
	t.port = listener.Addr().(*net.TCPAddr).AddrPort().Port()

	c.StateDir, c.Spares, c.Upstream = dir, -1, Upstream{Resolver: loopbackResolver{}}
	c.Durable, c.Remote, c.Events, c.Notices = false, "", nil, nil
	if t.engine, err = Open(c); err != nil {
		return "", err
	}
	t.cleanup.Close(t.engine)
	return fmt.Sprintf("a file system of type %#x, with %d MiB free", disk.Type, disk.Bavail*uint64(disk.Bsize)>>20), nil
}

type loopbackResolver struct{}

func (loopbackResolver) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}, nil
}

func (t *trial) spec() Spec {
	ports := []PortRange{{First: t.port}}
	return Spec{Memory: 128 << 20, Policy: &Policy{Allow: []Rule{{Host: trialHost, Ports: ports}, {Host: "127.0.0.1", Ports: ports}}}}
}

// boot fills the boot cache, so it is the one step that needs no restore.
func (t *trial) boot() error { return t.engine.Warm(t.ctx, t.spec()) }

func (t *trial) restore() (err error) {
	if t.box, err = t.engine.Create(t.ctx, t.spec()); err != nil {
		return err
	}
	if err := t.box.FS().WriteFile(trialFile[1:], strings.NewReader(t.mark), 0o644); err != nil {
		return err
	}
	return t.expectMark("cat", trialFile)
}

func (t *trial) fork() error {
	forks, err := t.box.Fork(t.ctx, 1)
	if err != nil {
		return err
	}
	parent := t.box
	t.box = forks[0]
	return errors.Join(parent.Close(), t.expectMark("cat", trialFile))
}

func (t *trial) snapshot() error {
	saved, err := t.box.Snapshot(t.ctx, SnapshotOptions{})
	if err != nil {
		return err
	}
	if err := t.box.FS().WriteFile(trialFile[1:], strings.NewReader("later"), 0o644); err != nil {
		return err
	}
	if err := t.box.Rollback(t.ctx, saved.Name); err != nil {
		return err
	}
	return t.expectMark("cat", trialFile)
}

func (t *trial) suspend() error {
	if err := t.box.Suspend(t.ctx); err != nil {
		return err
	}
	if err := t.box.Resume(t.ctx); err != nil {
		return err
	}
	return t.expectMark("cat", trialFile)
}

func (t *trial) request() error {
	return t.expectMark("wget", "-O", "/dev/stdout", fmt.Sprintf("http://%s:%d/", trialHost, t.port))
}

func (t *trial) expectMark(program string, args ...string) error {
	ctx, cancel := context.WithTimeoutCause(t.ctx, t.config.Timeout, ErrUnresponsive)
	defer cancel()
	out, err := t.box.Command(ctx, program, args...).CombinedOutput()
	if err == nil && string(out) != t.mark {
		err = errors.New("the wrong output")
	}
	if err != nil {
		return fmt.Errorf("%s in the guest: %w: %.200q", program, err, out)
	}
	return nil
}

// describeGuest tells what a guest that is still there has to say. The error of one that
// has ended quotes its console.
func (t *trial) describeGuest() string {
	if t.box == nil {
		return ""
	}
	devices, err := t.box.Devices()
	if err != nil {
		return ""
	}
	console, _ := t.box.Console() // it may just have ended
	return fmt.Sprintf("devices: %+v; console: %q", devices, console)
}
