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

	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

var kernelArgs = []string{
	"console=ttyS0", "loglevel=5", "panic=-1", "oops=panic", "rdinit=" + initPath, "mitigations=off",
	// Checks and self-tests that are slow under emulation, or fail on a busy machine.
	"no_timer_check", "nosoftlockup", "cryptomgr.notests",
}

// machine is a running emulator. Everything it was given is an unnamed file or a
// socket, and it dies with this process, so there is never anything to clean up.
type machine struct {
	kernel   hostKernel
	emulator *exec.Cmd
	// losesTimer means that the host needs a nudge now and then.
	losesTimer bool
	ports      [portCount]*os.File
	// broken may have the reason why the ports ended while the emulator ran.
	broken  <-chan error
	console tail
	owned   undo.Stack
	given   undo.Stack // what the emulator has its own copy of once it has started
}

func startMachine(ctx context.Context, opts Options) (_ *machine, err error) {
	m := &machine{}
	defer m.owned.OnError(&err)
	defer m.given.Run() //nolint:errcheck // nothing was written through these

	program, prepare := "qemu-system-x86_64", m.prepareQEMU
	if opts.vendor() == vendorIntel {
		program, prepare = "bochs", m.prepareBochs
	}
	if m.emulator, err = command(context.WithoutCancel(ctx), program); err != nil {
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
	if m.kernel, err = cachedKernel(ctx, cache, opts.Linux, os.Stderr); err != nil {
		return nil, fmt.Errorf("prepare the emulated host's kernel: %w", err)
	}
	initrd, err := makeInitrd(m.kernel, opts.vendor())
	if err != nil {
		return nil, err
	}
	if err := prepare(opts, disk, initrd); err != nil {
		return nil, err
	}
	m.emulator.Stdout, m.emulator.Stderr = &m.console, &m.console
	if err := m.emulator.Start(); err != nil {
		return nil, err
	}
	m.owned.Push(func() error {
		_ = m.emulator.Process.Kill()
		return m.emulator.Wait()
	})
	return m, nil
}

// give makes f the emulator's next descriptor, and no longer this process's.
func (m *machine) give(f *os.File) {
	m.emulator.ExtraFiles = append(m.emulator.ExtraFiles, f)
	m.given.Close(f)
}

// memoryFile returns a file with no name.
func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("emulated host", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "emulated host")
	if _, err := f.Write(content); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func fdPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// close cuts the power. It can be called twice.
func (m *machine) close() { _ = m.owned.Run() }

// failure ends the machine and explains why with its last words.
func (m *machine) failure(what string) error {
	select {
	case err := <-m.broken:
		what += fmt.Sprintf(" (%v)", err)
	default:
	}
	m.close()
	words := m.console.String()
	if words == "" {
		return fmt.Errorf("%s, with nothing on its console (the emulator: %v)", what, m.emulator.ProcessState)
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
	"bochs":              "bochs, with bochs-term, bochsbios and vgabios",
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
