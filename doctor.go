package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/cgroups"
)

const (
	useEmulator    = "use a machine with hardware virtualisation, or try Bulkhead slowly with \"bulkhead-emulate -- bulkhead ...\""
	withoutCgroups = "to run with no limits on CPU time and the VMM's memory, pass --no-cgroups or set Config.NoCgroups"
)

// Check is one thing that an engine needs of its host.
type Check struct {
	Name string `json:"name"`
	// Problem is empty if the host has it. Otherwise Remedy says what to do.
	Problem string `json:"problem,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

// Diagnose says what the host lacks for an engine with this Config. If it lacks
// nothing that can be seen, the last check boots a sandbox.
func Diagnose(ctx context.Context, config Config) []Check {
	config.Spares = -1
	c, err := config.withDefaults()
	if err != nil {
		return []Check{{"settings", err.Error(), "correct them"}}
	}
	var checks []Check
	for _, check := range []func(*Config) Check{checkVirtualization, checkPrivilege, checkHostKernel, checkCgroups, checkNetwork, checkPrograms, checkGuestKernel} {
		checks = append(checks, check(&c))
	}
	if slices.ContainsFunc(checks, func(c Check) bool { return c.Problem != "" }) {
		return checks
	}
	if err := tryBoot(ctx, config); err != nil {
		return append(checks, Check{"a trial boot", err.Error(), "mend the cause above, and try again"})
	}
	return append(checks, Check{Name: "a trial boot"})
}

func tryBoot(ctx context.Context, config Config) error {
	engine, err := Open(config)
	if err != nil {
		return err
	}
	box, err := engine.Create(ctx, Spec{Cold: true, Memory: 128 << 20})
	if err == nil {
		err = box.Command(ctx, "true").Run()
	}
	return errors.Join(err, engine.Close())
}

func checkVirtualization(*Config) Check {
	const name = "KVM"
	if !hasVirtualization() {
		return Check{name, "its CPU offers neither Intel VT-x nor AMD-V, so no KVM here can boot the guest", useEmulator}
	}
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return Check{name, "there is no /dev/kvm", "run \"modprobe kvm_intel\" or \"modprobe kvm_amd\"; in a container, pass the device in"}
	}
	return Check{Name: name}
}

// hasVirtualization tells real KVM from a /dev/kvm that only paravirtual guests can use.
func hasVirtualization() bool {
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return false
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, 4096)) // the first CPU's flags
	_, flags, _ := strings.Cut(string(text), "\nflags")
	flags, _, _ = strings.Cut(flags, "\n")
	return strings.Contains(flags+" ", " vmx ") || strings.Contains(flags+" ", " svm ")
}

func checkPrivilege(*Config) Check {
	if os.Geteuid() != 0 {
		return Check{"root", "only root can build a jail", "run as root, such as with sudo"}
	}
	return Check{Name: "root"}
}

func checkHostKernel(*Config) Check {
	const name = "host kernel"
	var system unix.Utsname
	_ = unix.Uname(&system) // cannot fail
	release := unix.ByteSliceToString(system.Release[:])
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err == nil && slices.Compare([]int{major, minor}, []int{5, 15}) < 0 {
		return Check{name, "Linux " + release + " is too old", "use 5.15 or later"}
	}
	return Check{Name: name}
}

func checkCgroups(c *Config) Check {
	const name = "cgroups"
	if c.NoCgroups {
		return Check{Name: name}
	}
	// Without root, the check above has said all that can be known.
	if _, err := cgroups.Open(c.CgroupParent); err != nil && (os.Geteuid() == 0 || !errors.Is(err, fs.ErrPermission)) {
		return Check{name, err.Error(), withoutCgroups}
	}
	return Check{Name: name}
}

func checkPrograms(c *Config) Check {
	const name = "Bulkhead's files"
	for _, asset := range []string{assetVMM, assetAgent} {
		if _, err := os.Stat(c.asset(asset)); err != nil {
			return Check{name, err.Error(), "run \"make build\", or name their folder with BULKHEAD_ASSETS or Config.AssetsDir"}
		}
	}
	return Check{Name: name}
}

func checkGuestKernel(c *Config) Check {
	const name = "guest kernel"
	if _, err := os.Stat(c.asset(assetKernel)); err != nil {
		return Check{name, err.Error(), "run \"bulkhead setup\""}
	}
	return Check{Name: name}
}
