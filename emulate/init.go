package emulate

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// IsInit reports whether this process is the emulated host's PID 1, or its second stage.
func IsInit() bool { return os.Args[0] == initPath && (os.Getpid() == 1 || os.Getppid() == 1) }

// Init sets up the emulated host and runs the job. It never returns.
func Init() {
	// This goes to the console, whose tail the outside shows.
	fmt.Fprintln(os.Stderr, "init:", runStage(os.Args[1:]))
	_ = unix.IoctlSetInt(unix.Stderr, unix.TCSBRK, 1) // tcdrain
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1)
}

// link is init's end of the ports.
type link struct {
	ports    [portCount]*os.File
	requests *gob.Decoder

	mu      sync.Mutex
	reports *gob.Encoder
}

// report drops errors: if the outside is gone, the host is about to be.
func (l *link) report(r report) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.reports.Encode(r)
}

// wiring is how init reaches the outside on one emulator.
type wiring struct {
	ports [portCount]*os.File
	disk  string
	// transport returns the source and options of a 9p mount: 0 is the root, and the shares follow.
	transport func(i int) (source, options string)
}

// runStage returns only if it cannot reach the outside.
func runStage(args []string) (err error) {
	if len(args) == 2 && args[0] == carriedStage {
		return serveCarried(args[1])
	}
	if err := mountAll(mountPoint{"devtmpfs", "/dev", "devtmpfs", 0, ""}); err != nil {
		return err
	}
	if err := loadModules(); err != nil {
		return err
	}
	if len(args) == 2 && args[0] == carrierStage {
		return carry(args[1])
	}
	w := wiring{disk: "/dev/vda", transport: func(i int) (string, string) { return mountTag(i), "trans=virtio,msize=512000" }}
	for i := range w.ports {
		if w.ports[i], err = openPort(i); err != nil {
			return err
		}
	}
	return serve(&w)
}

func serve(w *wiring) error {
	l := &link{ports: w.ports}
	l.requests, l.reports = gob.NewDecoder(l.ports[portControl]), gob.NewEncoder(l.ports[portControl])
	l.report(report{Event: eventBooted})
	var j job
	if err := l.requests.Decode(&j); err != nil {
		return fmt.Errorf("read the job: %w", err)
	}

	exit := report{Event: eventExited, Status: StatusFailed}
	var p *process
	err := setUpHost(j, w)
	if err == nil {
		p, exit.Status, err = startProcess(j)
	}
	if err == nil {
		exit.Status = p.run(l)
	} else {
		exit.Problem = err.Error()
		for _, port := range []int{portStdout, portStderr} {
			_ = endStream(l.ports[port])
		}
	}
	// Remounting leaves the disk clean. Where the command's own mounts prevent
	// that, the journal covers what sync wrote.
	unix.Sync()
	_ = unix.Mount("", scratchDir, "", unix.MS_REMOUNT|unix.MS_RDONLY, "")
	l.report(exit)
	// The outside cuts the power once it has read all the output.
	for {
		_ = unix.Pause()
	}
}

func loadModules() error {
	modules, err := os.ReadDir(modulesDir)
	if err != nil {
		return err
	}
	for _, entry := range modules {
		module, err := os.ReadFile(filepath.Join(modulesDir, entry.Name()))
		if err != nil {
			return err
		}
		// ENODEV is from an optional dependency that is for another CPU. Whether
		// KVM came up is checked later.
		if err := unix.InitModule(module, ""); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("load the module %s: %w", entry.Name(), err)
		}
	}
	return os.RemoveAll(modulesDir)
}

// openPort waits for a port to appear and for QEMU to connect it; before that a
// read would see the end of the file.
func openPort(port int) (*os.File, error) {
	pattern := fmt.Sprintf("/dev/vport*p%d", port+1)
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		paths, _ := filepath.Glob(pattern)
		if len(paths) == 0 {
			continue
		}
		fd, err := unix.Open(paths[0], unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			continue
		}
		for poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}; time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			if _, err := unix.Poll(poll, 0); err == nil && poll[0].Revents&unix.POLLOUT != 0 {
				return os.NewFile(uintptr(fd), paths[0]), nil
			}
		}
	}
	return nil, fmt.Errorf("%s was never connected", pattern)
}
