package emulate

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/undo"
)

var kernelArgs = []string{
	"console=ttyS0", "loglevel=5", "panic=-1", "oops=panic", "rdinit=" + initPath, "mitigations=off",
	// Checks and self-tests that are slow under emulation, or fail on a busy machine.
	"no_timer_check", "nosoftlockup", "cryptomgr.notests",
}

// machine is a running QEMU. Everything it was given is an unnamed file or a
// socket, and it dies with this process, so there is never anything to clean up.
type machine struct {
	kernel  hostKernel
	icount  bool
	qemu    *exec.Cmd
	ports   [portCount]*os.File
	console tail
	owned   undo.Stack
}

func startMachine(ctx context.Context, opts Options) (_ *machine, err error) {
	m := &machine{icount: opts.ICount}
	defer m.owned.OnError(&err)
	var given undo.Stack // what QEMU has its own copy of once it has started
	defer given.Run()    //nolint:errcheck // nothing was written through these

	if m.qemu, err = command(context.WithoutCancel(ctx), "qemu-system-x86_64"); err != nil {
		return nil, err
	}
	cache, err := cacheDir()
	if err != nil {
		return nil, err
	}
	disk, err := openDisk(ctx, opts.StateDisk, cache)
	if err != nil {
		return nil, err
	}
	m.owned.Close(disk)
	if m.kernel, err = cachedKernel(ctx, cache, os.Stderr); err != nil {
		return nil, fmt.Errorf("prepare the emulated host's kernel: %w", err)
	}
	initrd, err := makeInitrd(m.kernel)
	if err != nil {
		return nil, err
	}
	given.Close(initrd)

	m.qemu.ExtraFiles = []*os.File{initrd, disk}
	for i := range m.ports {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return nil, os.NewSyscallError("socketpair", err)
		}
		m.ports[i] = os.NewFile(uintptr(fds[0]), "emulated host")
		m.owned.Close(m.ports[i])
		theirs := os.NewFile(uintptr(fds[1]), "emulated host")
		given.Close(theirs)
		m.qemu.ExtraFiles = append(m.qemu.ExtraFiles, theirs)
	}
	m.qemu.Args = append(m.qemu.Args, qemuArgs(opts, m.kernel)...)
	m.qemu.Stdout, m.qemu.Stderr = &m.console, &m.console
	if err := m.qemu.Start(); err != nil {
		return nil, err
	}
	m.owned.Push(func() error {
		_ = m.qemu.Process.Kill()
		return m.qemu.Wait()
	})
	return m, nil
}

// QEMU's descriptors, in the order of ExtraFiles.
const (
	fdInitrd = 3 + iota
	fdDisk
	fdFirstPort
)

func qemuArgs(opts Options, kernel hostKernel) []string {
	diskCache := "unsafe"
	if opts.StateDisk != "" {
		diskCache = "writeback"
	}
	// QEMU 7.2's CMPXCHG16B can leave a pointer in the flags, which now and then
	// crashes a kernel. Counts of instructions need the CPU that hardware has.
	cpu := "max,la57=off,cx16=off"
	if opts.ICount {
		cpu = "max,la57=off"
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-nic", "none",
		// Nested SVM is unstable in QEMU with a second CPU.
		"-accel", "tcg", "-cpu", cpu, "-smp", "1",
		"-m", strconv.FormatInt(opts.Memory>>20, 10),
		"-serial", "stdio",
		"-kernel", kernel.image(), "-initrd", fdPath(fdInitrd), "-append", strings.Join(kernelArgs, " "),
		"-drive", "if=virtio,format=raw,discard=unmap,file.locking=off,cache=" + diskCache + ",file=" + fdPath(fdDisk),
		"-device", fmt.Sprintf("virtio-serial-pci,max_ports=%d", portCount+1),
		"-virtfs", export(rootTag, "/") + ",readonly=on",
	}
	for port := range portCount {
		// Number 0 is reserved for a console.
		args = append(args,
			"-chardev", fmt.Sprintf("socket,id=port%d,fd=%d", port, fdFirstPort+port),
			"-device", fmt.Sprintf("virtserialport,chardev=port%d,nr=%d", port, port+1))
	}
	for i, dir := range opts.Shares {
		args = append(args, "-virtfs", export(shareTag(i), dir))
	}
	if opts.ICount {
		args = append(args, "-icount", "shift=0")
	}
	return args
}

const rootTag = "root"

func shareTag(i int) string { return "share" + strconv.Itoa(i) }

func export(tag, dir string) string {
	// In QEMU's options a doubled comma is a plain one.
	return "local,security_model=none,multidevs=remap,mount_tag=" + tag + ",path=" + strings.ReplaceAll(dir, ",", ",,")
}

func fdPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// close cuts the power. It can be called twice.
func (m *machine) close() { _ = m.owned.Run() }

// failure ends the machine and explains why with its last words.
func (m *machine) failure(what string) error {
	m.close()
	words := m.console.String()
	if words == "" {
		return fmt.Errorf("%s, with nothing on its console (QEMU: %v)", what, m.qemu.ProcessState)
	}
	return fmt.Errorf("%s; its console ends:\n%s", what, words)
}

const tailSize = 8 << 10

// tail keeps the last lines written to it.
type tail struct{ buf []byte }

func (t *tail) Write(p []byte) (int, error) {
	t.buf = append(t.buf, p...)
	if extra := len(t.buf) - tailSize; extra > 0 {
		t.buf = t.buf[extra+bytes.IndexByte(t.buf[extra:], '\n')+1:]
	}
	return len(p), nil
}

func (t *tail) String() string {
	return strings.TrimSpace(strings.ReplaceAll(string(t.buf), "\r", ""))
}

func cacheDir() (string, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("find a cache folder: %w", err)
	}
	dir = filepath.Join(dir, "bulkhead", "emulate")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", fmt.Errorf("%w; set XDG_CACHE_HOME to a writable folder", err)
	}
	return dir, nil
}

// packages names the Debian and Ubuntu package of each program in use.
var packages = map[string]string{
	"qemu-system-x86_64": "qemu-system-x86",
	"mkfs.ext4":          "e2fsprogs",
	"depmod":             "kmod",
	"modprobe":           "kmod",
	"xz":                 "xz-utils",
	"apt-cache":          "apt",
	"apt-get":            "apt",
	"dpkg-deb":           "dpkg",
}

// command prepares a child that dies with the calling thread, and that Ctrl-C
// does not reach.
func command(ctx context.Context, name string, args ...string) (*exec.Cmd, error) {
	// Debian leaves sbin off an ordinary user's PATH.
	for _, dir := range []string{"", "/usr/sbin/", "/sbin/"} {
		if path, err := exec.LookPath(dir + name); err == nil {
			cmd := exec.CommandContext(ctx, path, args...)
			cmd.Env = append(os.Environ(), "LC_ALL=C")
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
			cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
			return cmd, nil
		}
	}
	return nil, fmt.Errorf("%s is missing; install the package %s", name, packages[name])
}

// output runs cmd and puts its complaint in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	var stderr tail
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", filepath.Base(cmd.Path), err, &stderr)
	}
	return out, nil
}

func run(ctx context.Context, dir, name string, args ...string) ([]byte, error) {
	cmd, err := command(ctx, name, args...)
	if err != nil {
		return nil, err
	}
	cmd.Dir = dir
	return output(cmd)
}
