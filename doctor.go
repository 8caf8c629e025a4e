package bulkhead

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/engine/hostcheck"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/netfilter"
	"github.com/bulkhead-vm/bulkhead/vmm"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

const (
	useEmulator    = "use a machine with hardware virtualisation, or try Bulkhead slowly with \"bulkhead-emulate -- bulkhead ...\""
	newerKernel    = "use a newer kernel; Linux 5.15 has all that is needed"
	withoutCgroups = "to run with no limits on CPU time and the VMM's memory, pass --no-cgroups or set Config.NoCgroups"
)

// Check is one line of a report on a host.
type Check struct {
	Name string `json:"name"`
	// Detail says what was found. It holds no secret.
	Detail string `json:"detail,omitempty"`
	// Problem is what stops sandboxes from running, and Warning what makes them
	// slower or less safe. With either, Remedy says what to do.
	Problem string `json:"problem,omitempty"`
	Warning string `json:"warning,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

func failed(name, problem, remedy string) Check {
	return Check{Name: name, Problem: problem, Remedy: remedy}
}

// Diagnose describes the host, and says what it lacks for an engine with this Config. If
// it lacks nothing that can be seen, the last checks take a sandbox through its life, in
// a state folder of their own and with a mock server on loopback.
func Diagnose(ctx context.Context, config Config) []Check {
	c, err := config.withDefaults()
	if err != nil {
		return []Check{failed("settings", err.Error(), "correct them")}
	}
	host := hostcheck.Host{Root: os.DirFS("/")}
	checks := fromFindings(host.Describe())
	for _, check := range []func(*Config) Check{checkVirtualization, checkPrivilege, checkHostKernel, checkCgroups, checkNetwork, checkPrograms, checkGuestKernel} {
		checks = append(checks, check(&c))
	}
	ready := func() bool { return !slices.ContainsFunc(checks, func(c Check) bool { return c.Problem != "" }) }
	if ready() {
		checks = append(checks, checkKVM(&c, host)...)
	}
	coreScheduling := jailer.CheckCoreScheduling()
	if c.NoCoreScheduling {
		coreScheduling = errors.New("core scheduling is turned off")
	}
	checks = append(checks, fromFindings(slices.Concat([]hostcheck.Finding{host.SMT(coreScheduling)}, host.Vulnerabilities(), host.Slowness()))...)
	if ready() {
		checks = append(checks, tryLife(ctx, c)...)
	}
	return checks
}

func fromFindings(findings []hostcheck.Finding) (checks []Check) {
	for _, f := range findings {
		checks = append(checks, Check{Name: f.Name, Detail: f.Detail, Warning: f.Warning, Remedy: f.Remedy})
	}
	return checks
}

// checkKVM asks KVM what it can give a guest.
func checkKVM(c *Config, host hostcheck.Host) []Check {
	const name = "KVM's features"
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return []Check{failed(name, err.Error(), "in a container, allow the device")}
	}
	defer device.Close()
	system, err := kvm.NewSystem(device)
	if err == nil {
		err = vmm.CheckKVM(system)
	}
	if err != nil {
		return []Check{failed(name, err.Error(), newerKernel)}
	}
	preFault, _ := system.CheckExtension(kvm.CapPreFaultMemory) // the same call has just worked
	checks := []Check{{Name: name, Detail: host.KVMSettings()}, checkGuestCPU(c, system)}
	return append(checks, fromFindings(hostcheck.MissingShortcuts(preFault != 0))...)
}

func checkGuestCPU(c *Config, system *kvm.System) Check {
	const name = "guest CPU"
	offered := slices.DeleteFunc(vmm.Models(), func(m vmm.Model) bool {
		_, err := vmm.OfferedCPU(system, m)
		return err != nil
	})
	model := cmp.Or(vmm.Model(c.CPUModel), vmm.ModelHost)
	cpu, err := vmm.OfferedCPU(system, model)
	if err != nil {
		return failed(name, err.Error(), fmt.Sprint("set --cpu-model or Config.CPUModel to one of ", offered))
	}
	return Check{Name: name, Detail: fmt.Sprintf("%s, of %s; features: %s", model, offered, strings.Join(cpu.Features(), " "))}
}

func checkVirtualization(*Config) Check {
	const name = "KVM"
	if !hasVirtualization() {
		return failed(name, "its CPU offers neither Intel VT-x nor AMD-V, so no KVM here can boot the guest", useEmulator)
	}
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return failed(name, "there is no /dev/kvm", "run \"modprobe kvm_intel\" or \"modprobe kvm_amd\"; in a container, pass the device in")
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
		return failed("root", "only root can build a jail", "run as root, such as with sudo")
	}
	return Check{Name: "root"}
}

func checkHostKernel(*Config) Check {
	const name = "host kernel"
	if missing := hostcheck.MissingCalls(); missing != nil {
		return failed(name, "its kernel lacks or refuses "+strings.Join(missing, " and "), newerKernel+"; in a container, turn off its seccomp profile")
	}
	return Check{Name: name}
}

// checkNetwork makes a namespace, as a sandbox with a policy would.
func checkNetwork(*Config) Check {
	const name = "networking"
	if os.Geteuid() != 0 {
		return Check{Name: name} // checkPrivilege has said all that can be known
	}
	namespace, err := netfilter.New()
	if err == nil {
		if err = namespace.Close(); err == nil {
			return Check{Name: name}
		}
	}
	remedy := "mend the cause above"
	if missing := netfilter.MissingModules(); missing != nil {
		remedy = fmt.Sprintf("run \"modprobe -a %s\" on the host", strings.Join(missing, " "))
	}
	return failed(name, err.Error(), remedy+"; only sandboxes with a policy need this")
}

func checkCgroups(c *Config) Check {
	const name = "cgroups"
	if c.NoCgroups {
		return Check{Name: name}
	}
	parent, err := cgroups.Open(c.CgroupParent)
	if os.Geteuid() != 0 && errors.Is(err, fs.ErrPermission) {
		return Check{Name: name} // checkPrivilege has said all that can be known
	}
	if err != nil {
		return failed(name, err.Error(), withoutCgroups)
	}
	if _, err := os.Stat(parent.Path("cgroup.kill")); err != nil {
		return failed(name, "this kernel's cgroups cannot be killed", newerKernel)
	}
	return Check{Name: name, Detail: filepath.Dir(parent.Path("any"))}
}

func checkPrograms(c *Config) Check {
	const name = "Bulkhead's files"
	for _, asset := range []string{assetVMM, assetAgent} {
		if _, err := os.Stat(c.asset(asset)); err != nil {
			return failed(name, err.Error(), "run \"make build\", or name their folder with BULKHEAD_ASSETS or Config.AssetsDir")
		}
	}
	return Check{Name: name}
}

func checkGuestKernel(c *Config) Check {
	const name = "guest kernel"
	if _, err := os.Stat(c.asset(assetKernel)); err != nil {
		return failed(name, err.Error(), "run \"bulkhead setup\"")
	}
	return Check{Name: name}
}
