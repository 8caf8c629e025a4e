// Package emulate runs a command on an emulated x86-64 host that has a working
// KVM, for machines whose own KVM is missing or cannot boot Linux. QEMU plays
// AMD's hardware and Bochs Intel's, the distribution supplies the kernel, and this
// same program is the host's init.
//
// It trusts the command, which can read every file that the caller can. It is a
// convenience and not a sandbox.
package emulate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/term"
)

// The exit statuses that do not come from the command.
const (
	StatusTimeout   = 124
	StatusFailed    = 125
	StatusCannotRun = 126
	StatusNotFound  = 127
	statusSignal    = 128
)

const (
	// DefaultMemory is the host's memory when Options leaves it out.
	DefaultMemory = 4 << 30

	minMemory = 512 << 20
	maxMemory = 512 << 30
	maxShares = 16 // each takes one of the PCI bus's 32 slots
)

// Options describe one run.
type Options struct {
	Command   []string
	CPU       string        // "amd", the default, or a key of intelModels
	CPUs      int           // default 1, which is all that AMD's host can have
	SMT       bool          // the CPUs are threads, two to a core
	Linux     string        // a key of debianSuites; default the distribution's own kernel
	Memory    int64         // bytes; default DefaultMemory, or on Intel's host all that it can have
	ICount    bool          // advance the host's clock 1 ns per instruction
	Shares    []string      // folders where writes reach this machine
	StateDisk string        // a file that keeps /scratch; default a fresh disk
	Tap       string        // an interface of this machine to join a network card to; default none
	Timeout   time.Duration // counted from the host's start; default none
}

// Run runs the command with this process's streams, environment, folder and
// signals, and returns the status to exit with, also beside an error. It may
// leave a read of standard input pending, so the caller should then exit.
func Run(opts Options) (int, error) {
	// Children die with the thread that started them, so it must outlive them.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	if err := opts.normalize(); err != nil {
		return StatusFailed, err
	}
	j, err := newJob(opts)
	if err != nil {
		return StatusFailed, err
	}

	signals := make(chan os.Signal, 16)
	signal.Notify(signals, append([]os.Signal{syscall.SIGWINCH, syscall.SIGPIPE}, forwarded...)...)
	defer signal.Stop(signals)

	ctx, stop := signal.NotifyContext(context.Background(), forwarded...)
	m, err := startMachine(ctx, opts)
	interrupted := ctx.Err() != nil
	stop()
	if err != nil {
		if interrupted {
			return statusSignal + int(firstForwarded(signals)), nil
		}
		return StatusFailed, err
	}
	defer m.close()
	return supervise(m, j, signals, opts.Timeout)
}

var forwarded = []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT}

func firstForwarded(signals <-chan os.Signal) syscall.Signal {
	for {
		if s := <-signals; slices.Contains(forwarded, s) {
			return s.(syscall.Signal)
		}
	}
}

// vendor decides the emulator and the devices.
type vendor string

const (
	vendorAMD   vendor = "amd"
	vendorIntel vendor = "intel"
)

func (o *Options) vendor() vendor {
	if intelModels[o.CPU] != "" {
		return vendorIntel
	}
	return vendorAMD
}

func (o *Options) normalizeHardware() error {
	o.CPU, o.CPUs = cmp.Or(o.CPU, string(vendorAMD)), cmp.Or(o.CPUs, 1)
	intel := o.vendor() == vendorIntel
	if intel {
		o.Memory = cmp.Or(o.Memory, maxIntelMemory)
	}
	o.Memory = cmp.Or(o.Memory, DefaultMemory)
	switch {
	case !intel && o.CPU != string(vendorAMD):
		return fmt.Errorf("no CPU is named %q; use amd, %s", o.CPU, names(intelModels))
	case o.Linux != "" && debianSuites[o.Linux] == "":
		return fmt.Errorf("no kernel is named %q; use %s", o.Linux, names(debianSuites))
	case o.CPUs < 1 || o.CPUs > maxIntelCPUs:
		return fmt.Errorf("a host has 1 to %d CPUs", maxIntelCPUs)
	case !intel && o.CPUs > 1:
		return errors.New("AMD's host is unstable with a second CPU; add --cpu intel")
	case o.SMT && o.CPUs%2 != 0:
		return errors.New("SMT needs an even number of CPUs")
	case intel && o.Memory > maxIntelMemory:
		return errors.New("an Intel host has at most 2G of memory")
	case o.Tap != "" && (intel || len(o.Tap) > 15 || strings.Trim(o.Tap, "abcdefghijklmnopqrstuvwxyz0123456789-") != ""):
		return errors.New("only AMD's host takes a tap, whose name is up to 15 lower-case letters, digits and dashes")
	case intel && o.ICount:
		return errors.New("only AMD's host has the instruction clock")
	}
	return nil
}

func names(table map[string]string) string {
	return strings.Join(slices.Sorted(maps.Keys(table)), ", ")
}

func (o *Options) normalize() error {
	if err := o.normalizeHardware(); err != nil {
		return err
	}
	switch {
	case len(o.Command) == 0:
		return errors.New("no command; give one after --")
	case o.Memory < minMemory || o.Memory > maxMemory || o.Memory%(1<<20) != 0:
		return errors.New("memory must be a whole number of MiB from 512M to 512G")
	case o.Timeout < 0:
		return errors.New("the timeout must not be negative")
	case len(o.Shares) > maxShares:
		return fmt.Errorf("%d shared folders, and the limit is %d; share a common parent", len(o.Shares), maxShares)
	}
	shares := make([]string, len(o.Shares))
	for i, dir := range o.Shares {
		var err error
		if shares[i], err = resolveShare(dir); err != nil {
			return fmt.Errorf("cannot share %q: %w", dir, err)
		}
	}
	// A parent must be mounted before the folders inside it.
	slices.Sort(shares)
	o.Shares = slices.Compact(shares)
	return nil
}

func resolveShare(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return "", err
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return "", errors.New("it is not a folder")
	}
	if slices.Contains([]string{"/", "/dev", "/proc", "/sys", scratchDir}, dir) {
		return "", errors.New("the emulated host needs its own; share a smaller folder")
	}
	return dir, nil
}

func newJob(opts Options) (job, error) {
	dir, err := os.Getwd()
	if err != nil {
		return job{}, fmt.Errorf("find the current folder: %w", err)
	}
	hostname, err := os.Hostname()
	if err != nil {
		return job{}, err
	}
	umask := syscall.Umask(0)
	syscall.Umask(umask)
	j := job{
		Args: opts.Command, Env: environment(os.Environ(), opts.ICount), Dir: dir,
		Hostname: hostname, Umask: umask, Shares: opts.Shares,
	}
	if term.IsTerminal(syscall.Stdin) && term.IsTerminal(syscall.Stdout) {
		j.Terminal = true
		j.TerminalStderr = term.IsTerminal(syscall.Stderr)
	}
	return j, nil
}

// environment adds the host's own variables to the caller's.
func environment(caller []string, icount bool) []string {
	env := slices.DeleteFunc(slices.Clone(caller), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		// An inherited BULKHEAD_CLOCK would put the wrong label on measurements.
		return name == "BULKHEAD_EMULATED" || name == "BULKHEAD_CLOCK" ||
			entry == "TMPDIR=" || entry == "BULKHEAD_STATE="
	})
	for _, d := range [][2]string{{"TMPDIR=", scratchTmp}, {"BULKHEAD_STATE=", scratchState}} {
		if !slices.ContainsFunc(env, func(entry string) bool { return strings.HasPrefix(entry, d[0]) }) {
			env = append(env, d[0]+d[1])
		}
	}
	if icount {
		env = append(env, "BULKHEAD_CLOCK=instruction")
	}
	return append(env, "BULKHEAD_EMULATED=1")
}
