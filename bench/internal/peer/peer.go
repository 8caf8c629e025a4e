// Package peer runs Bulkhead's guest on other VMMs, for the benchmarks to compare
// with: the same kernel, agent, root, devices and sizes. It trusts those VMMs and
// the guest, which runs nothing but the benchmarks' own programs.
package peer

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// The files in a guest's folder. Every VMM is given these names alone, so no path
// of the user's has to be quoted for it.
const (
	kernelFile = "vmlinux"
	agentFile  = "agent.erofs"
	rootFile   = "bench.erofs"
	diskFile   = "disk"
	memoryFile = "memory"
	stateFile  = "state"
)

// kernelArguments are those of Bulkhead's that suit any VMM, and no serial port.
const kernelArguments = "8250.nr_uarts=0 panic=-1 no_timer_check tsc=reliable swiotlb=noforce noreplace-smp " + machine.KernelArguments

// VMM is another project's.
type VMM interface {
	// Name is a word for it, and Version what it says of itself.
	Name() string
	Version(ctx context.Context) (string, error)

	// folder says where, below base, a guest's files go.
	folder(base string) string
	// stage does what needs no process. It returns where the agent will call, if it boots.
	stage(g *Guest) (setup acceptor, err error)
	start(ctx context.Context, g *Guest) error
	dial(ctx context.Context, g *Guest) (io.ReadWriteCloser, error)
	// save writes memoryFile and stateFile.
	save(ctx context.Context, g *Guest) error
}

// acceptor waits for the agent's call.
type acceptor func(context.Context) (io.ReadWriteCloser, error)

// Shape describes a guest, which has one vCPU.
type Shape struct {
	// Assets is a folder from CopyAssets. The guest's own folder goes in it.
	Assets       string
	Memory, Disk int64
	// Link, if set, is its network.
	Link *Link
	// ToSave marks one that will be saved.
	ToSave bool
	// ToCheckpoint marks one that will be saved more than once, and go on.
	ToCheckpoint bool
	// Root, if set, is the path of an EROFS disk to run on. A jailed VMM cannot reach it.
	Root string
	// From, if set, is a saved guest to restore.
	From *Guest
}

// CopyAssets copies the guest's files to a new folder, from which any user can read them.
func CopyAssets(from, to string) error {
	if err := os.Mkdir(to, 0o755); err != nil {
		return err
	}
	for _, name := range []string{kernelFile, agentFile, rootFile} {
		if err := copyFile(filepath.Join(from, name), filepath.Join(to, name)); err != nil {
			return err
		}
	}
	return nil
}

// Guest is one machine of a VMM's.
type Guest struct {
	Shape
	vmm       VMM
	base, dir string
	folder    *os.File
	setup     acceptor
	cid       uint32
	user      int // zero unless it is jailed
	cleanup   undo.Stack

	process *exec.Cmd
	monitor *monitor
	log     bytes.Buffer
	ended   context.Context
}

// Stage lays a guest's files out, which no benchmark charges to its VMM.
func Stage(vmm VMM, shape Shape) (_ *Guest, err error) {
	g := &Guest{Shape: shape, vmm: vmm}
	defer g.cleanup.OnError(&err)
	if g.base, err = os.MkdirTemp(shape.Assets, "guest"); err != nil {
		return nil, err
	}
	g.cleanup.Push(func() error { return os.RemoveAll(g.base) })
	g.dir = vmm.folder(g.base)
	if err := os.MkdirAll(g.dir, 0o755); err != nil {
		return nil, err
	}
	if g.folder, err = os.Open(g.dir); err != nil {
		return nil, err
	}
	g.cleanup.Close(g.folder)
	for _, name := range []string{kernelFile, agentFile} {
		err = errors.Join(err, os.Link(filepath.Join(shape.Assets, name), g.path(name)))
	}
	if shape.Root == "" {
		err = errors.Join(err, os.Link(filepath.Join(shape.Assets, rootFile), g.path(rootFile)))
	} else {
		err = errors.Join(err, os.Symlink(shape.Root, g.path(rootFile)))
	}
	if from := shape.From; from != nil {
		err = errors.Join(err, copyFile(from.path(diskFile), g.path(diskFile)),
			os.Link(from.path(memoryFile), g.path(memoryFile)), os.Link(from.path(stateFile), g.path(stateFile)))
	} else {
		err = errors.Join(err, formatDisk(g.path(diskFile), shape.Disk))
	}
	if err == nil {
		g.setup, err = vmm.stage(g)
	}
	return g, err
}

// path is short enough for a socket, wherever the folder is.
func (g *Guest) path(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", g.folder.Fd(), name)
}

func formatDisk(path string, size int64) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(ext4.Format(f, size, ext4.Options{Dirs: []string{"upper", "work"}}), f.Close())
}

// copyFile keeps holes.
func copyFile(from, to string) error {
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.Create(to)
	if err != nil {
		return err
	}
	return errors.Join(layer.CopySparse(out, in), out.Chmod(0o644), out.Close())
}

// Start boots or restores the guest, and returns once its agent takes commands.
func (g *Guest) Start(ctx context.Context) error {
	err := g.vmm.start(ctx, g)
	if err == nil && g.From != nil {
		phase.End(ctx, "load")
		err = g.ask(ctx, &protocol.Request{Op: protocol.OpThaw, Identity: identity()})
		phase.End(ctx, "thaw")
	} else if err == nil {
		err = g.setUp(ctx)
	}
	if err != nil {
		g.Stop()
		return fmt.Errorf("%s: %w; its output ends %q", g.vmm.Name(), err, g.log.Bytes()[max(g.log.Len()-1000, 0):])
	}
	return nil
}

func identity() *protocol.Identity {
	return &protocol.Identity{Hostname: rand.Text()[:16], Seed: []byte(rand.Text()), UnixNano: time.Now().UnixNano()}
}

func (g *Guest) setUp(ctx context.Context) error {
	ctx, cancel := g.whileRunning(ctx)
	defer cancel()
	stream, err := g.setup(ctx)
	if err != nil {
		return orCause(ctx, err)
	}
	phase.End(ctx, "kernel")
	setup := protocol.Setup{RootType: "erofs", Identity: *identity()}
	setup.Identity.UnixNano = 0
	if g.Link != nil {
		setup.Network = g.Link.Network()
	}
	defer phase.End(ctx, "agent")
	return exchange(ctx, stream, setup)
}

// Dial sends a request to the agent, on a stream of its own.
func (g *Guest) Dial(ctx context.Context, request *protocol.Request) (*protocol.Conn, error) {
	stream, err := g.vmm.dial(ctx, g)
	if err != nil {
		return nil, orCause(ctx, err)
	}
	conn := protocol.NewConn(stream)
	if err := conn.Send(request); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (g *Guest) ask(ctx context.Context, request *protocol.Request) error {
	stream, err := g.vmm.dial(ctx, g)
	if err != nil {
		return orCause(ctx, err)
	}
	return exchange(ctx, stream, request)
}

// exchange sends a message, reads the reply and closes the stream.
func exchange(ctx context.Context, stream io.ReadWriteCloser, message any) error {
	conn := protocol.NewConn(stream)
	defer conn.Close()
	defer closeAtEnd(ctx, conn)()
	var reply protocol.Reply
	err := conn.Send(message)
	if err == nil {
		err = conn.Receive(&reply)
	}
	if err == nil && reply.Error != nil {
		return reply.Error
	}
	return orCause(ctx, err)
}

// Save freezes the workload, saves the guest for Shape.From, and stops it.
func (g *Guest) Save(ctx context.Context) error {
	defer g.Stop()
	if err := g.ask(ctx, &protocol.Request{Op: protocol.OpFreeze}); err != nil {
		return err
	}
	if err := g.vmm.save(ctx, g); err != nil {
		return fmt.Errorf("%s: save the guest: %w", g.vmm.Name(), err)
	}
	return errors.Join(os.Chmod(g.path(memoryFile), 0o644), os.Chmod(g.path(stateFile), 0o644))
}

// launch starts the VMM's process, in the guest's folder and on its link.
func (g *Guest) launch(cmd *exec.Cmd) error {
	cmd.Dir, cmd.Stdout, cmd.Stderr = g.dir, &g.log, &g.log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	start := cmd.Start
	if g.Link != nil {
		start = func() error { return g.Link.do(cmd.Start) }
	}
	if err := start(); err != nil {
		return err
	}
	ended, end := context.WithCancelCause(context.Background())
	g.process, g.ended = cmd, ended
	go func() { end(errors.Join(errors.New("the VMM has ended"), cmd.Wait())) }()
	return nil
}

// whileRunning returns a context that also ends with the VMM.
func (g *Guest) whileRunning(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(g.ended, func() { cancel(context.Cause(g.ended)) })
	return ctx, func() { stop(); cancel(nil) }
}

// retry calls try until it succeeds, for what a VMM does not announce. Go's own
// timers would wait a millisecond each time.
func (g *Guest) retry(ctx context.Context, try func() error) error {
	ctx, cancel := g.whileRunning(ctx)
	defer cancel()
	for {
		err := try()
		if err == nil || ctx.Err() != nil {
			return orCause(ctx, err)
		}
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 250_000}, nil) // waking early does no harm
	}
}

// PID returns the VMM's process id.
func (g *Guest) PID() int { return g.process.Process.Pid }

// Stop ends the VMM, and keeps the guest's files.
func (g *Guest) Stop() {
	if g.process != nil {
		_ = g.process.Process.Kill() // it may have ended already
		<-g.ended.Done()
	}
}

// Close ends the VMM and removes the guest's files.
func (g *Guest) Close() error {
	g.Stop()
	return g.cleanup.Run()
}

func (g *Guest) dialUnix(name string) (net.Conn, error) { return net.Dial("unix", g.path(name)) }

func closeAtEnd(ctx context.Context, c io.Closer) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = c.Close() })
}

// orCause replaces an error that the end of ctx has caused.
func orCause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func firstLine(ctx context.Context, program string) (string, error) {
	out, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("ask %q for its version: %w", program, err)
	}
	line, _, _ := bytes.Cut(out, []byte("\n"))
	return protocol.Printable(string(line[:min(len(line), 200)])), nil
}
