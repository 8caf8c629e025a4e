package peer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// QEMU runs the leanest microvm that its manual describes, under its own seccomp
// filter. The host's kernel serves its vsock and its network.
type QEMU struct {
	Program string
	// NoPVEOI is as for Firecracker.
	NoPVEOI bool
}

// FindQEMU returns the one in PATH, or says what it lacks.
func FindQEMU() (*QEMU, error) {
	program, err := exec.LookPath("qemu-system-x86_64")
	if err != nil {
		return nil, err
	}
	for _, device := range []string{"/dev/vhost-vsock", "/dev/vhost-net"} {
		f, err := os.OpenFile(device, os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		_ = f.Close()
	}
	return &QEMU{Program: program}, nil
}

// Name implements VMM.
func (q *QEMU) Name() string { return "qemu" }

// Version implements VMM.
func (q *QEMU) Version(ctx context.Context) (string, error) { return firstLine(ctx, q.Program) }

func (q *QEMU) folder(base string) string { return base }

func (q *QEMU) stage(g *Guest) (acceptor, error) {
	// The whole host shares these numbers. QEMU refuses one that is taken.
	g.cid = 1<<30 + rand.Uint32N(1<<30)
	if g.From != nil {
		return nil, nil
	}
	listener, err := listenVsock()
	if err != nil {
		return nil, err
	}
	g.cleanup.Push(func() error { _ = listener.Close(); return nil }) // it may be closed already
	return func(ctx context.Context) (io.ReadWriteCloser, error) {
		defer listener.Close()
		defer closeAtEnd(ctx, listener)()
		return acceptVsock(listener, g.cid)
	}, nil
}

func (q *QEMU) start(ctx context.Context, g *Guest) error {
	cpu, board := "host", "microvm,x-option-roms=off,pit=off,pic=off,rtc=off,isa-serial=off,acpi=off"
	if q.NoPVEOI {
		cpu += ",kvm-pv-eoi=off"
	}
	cmd := exec.Command(q.Program, "-enable-kvm", "-cpu", cpu, "-smp", "1", "-m", fmt.Sprintf("%dM", g.Memory>>20),
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-sandbox", "on", "-global", "virtio-mmio.force-legacy=false")
	add := func(args ...string) { cmd.Args = append(cmd.Args, args...) }
	// QEMU names the devices to Linux from the last bus to the first.
	bus := 7
	device := func(kind string) { add("-device", fmt.Sprintf("%s,bus=virtio-mmio-bus.%d", kind, bus)); bus-- }
	for i, name := range []string{agentFile, rootFile, diskFile} {
		add("-drive", fmt.Sprintf("id=disk%d,if=none,format=raw,file.locking=off,readonly=%s,file=%s", i, onOff(name != diskFile), name))
		device(fmt.Sprint("virtio-blk-device,drive=disk", i))
	}
	device(fmt.Sprint("vhost-vsock-device,guest-cid=", g.cid))
	device("virtio-rng-device")
	device("virtio-balloon-device,free-page-reporting=on")
	if g.Link != nil {
		add("-netdev", "tap,id=link,script=no,downscript=no,vhost=on,ifname="+tapName)
		device("virtio-net-device,netdev=link,mac=" + netfilter.GuestMAC)
	}
	if g.ToSave || g.From != nil {
		// A saved guest's memory is its file, which each copy maps privately.
		board += ",memory-backend=memory"
		add("-object", fmt.Sprintf("memory-backend-file,id=memory,size=%d,mem-path=%s,share=%s", g.Memory, memoryFile, onOff(g.ToSave)))
		theirs, err := g.newMonitor()
		if err != nil {
			return err
		}
		defer theirs.Close()
		cmd.ExtraFiles = []*os.File{theirs}
		add("-chardev", "socket,id=monitor,fd=3", "-mon", "chardev=monitor,mode=control")
	}
	add("-M", board, "-kernel", kernelFile, "-append", "reboot=t "+kernelArguments)
	if g.From == nil {
		return g.launch(cmd)
	}
	state, err := os.Open(g.path(stateFile))
	if err != nil {
		return err
	}
	defer state.Close()
	cmd.ExtraFiles = append(cmd.ExtraFiles, state)
	add("-incoming", "defer")
	if err := g.launch(cmd); err != nil {
		return err
	}
	return g.monitor.migrate(ctx, "migrate-incoming", "fd:4")
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

func (q *QEMU) save(ctx context.Context, g *Guest) error {
	return g.monitor.migrate(ctx, "migrate", "exec:cat >"+stateFile)
}

// dial tries again, since a restored guest learns its new address as it wakes.
func (q *QEMU) dial(ctx context.Context, g *Guest) (stream io.ReadWriteCloser, err error) {
	err = g.retry(ctx, func() error { stream, err = dialVsock(g.cid); return err })
	return stream, err
}

// monitor speaks QMP, QEMU's protocol of control.
type monitor struct{ socket *os.File }

func (g *Guest) newMonitor() (theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	g.monitor = &monitor{os.NewFile(uintptr(fds[0]), "monitor")}
	g.cleanup.Push(func() error { _ = g.monitor.socket.Close(); return nil }) // it may be closed already
	return os.NewFile(uintptr(fds[1]), "monitor"), nil
}

// migrate moves all but the memory in or out, and waits for that to end.
func (m *monitor) migrate(ctx context.Context, command, uri string) error {
	defer closeAtEnd(ctx, m.socket)()
	_, err := io.WriteString(m.socket, `{"execute": "qmp_capabilities"}
		{"execute": "migrate-set-capabilities", "arguments": {"capabilities": [
			{"capability": "x-ignore-shared", "state": true}, {"capability": "events", "state": true}]}}
		{"execute": "`+command+`", "arguments": {"uri": `+strconv.Quote(uri)+`}}`)
	for replies := json.NewDecoder(m.socket); err == nil; {
		var reply struct {
			Error *struct{ Desc string }
			Data  struct{ Status string }
		}
		switch err = replies.Decode(&reply); {
		case reply.Error != nil:
			return errors.New(reply.Error.Desc)
		case reply.Data.Status == "failed":
			return errors.New("the migration failed")
		case reply.Data.Status == "completed":
			return nil
		}
	}
	return orCause(ctx, err)
}
