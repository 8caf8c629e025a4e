package hostcheck

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/netfilter"
	"github.com/bulkhead-vm/bulkhead/vmm"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

const (
	useEmulator = "use a machine with hardware virtualisation, or try Bulkhead slowly with \"bulkhead-emulate -- bulkhead ...\""
	newerKernel = "use a newer kernel; Linux 5.15 has all that is needed"
	// WithoutCgroups is the way out for a host that lacks them.
	WithoutCgroups = "to run with no limits on CPU time and the VMM's memory, pass --no-cgroups or set Config.NoCgroups"
)

func failed(name, problem, remedy string) Finding {
	return Finding{Name: name, Problem: problem, Remedy: remedy}
}

// checkKVM asks KVM what it can give a guest.
func checkKVM(c *setup.Config, host Host) []Finding {
	const name = "KVM's features"
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return []Finding{failed(name, err.Error(), "in a container, allow the device")}
	}
	defer device.Close()
	system, err := kvm.NewSystem(device)
	if err == nil {
		err = vmm.CheckKVM(system)
	}
	if err != nil {
		return []Finding{failed(name, err.Error(), newerKernel)}
	}
	preFault, _ := system.CheckExtension(kvm.CapPreFaultMemory) // the same call has just worked
	checks := []Finding{{Name: name, Detail: host.KVMSettings()}, checkGuestCPU(c, system)}
	return append(checks, MissingShortcuts(preFault != 0)...)
}

func checkGuestCPU(c *setup.Config, system *kvm.System) Finding {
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
	return Finding{Name: name, Detail: fmt.Sprintf("%s, of %s; features: %s", model, offered, strings.Join(cpu.Features(), " "))}
}

func checkVirtualization(*setup.Config) Finding {
	const name = "KVM"
	if !hasVirtualization() {
		return failed(name, "its CPU offers neither Intel VT-x nor AMD-V, so no KVM here can boot the guest", useEmulator)
	}
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return failed(name, "there is no /dev/kvm", "run \"modprobe kvm_intel\" or \"modprobe kvm_amd\"; in a container, pass the device in")
	}
	return Finding{Name: name}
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

func checkPrivilege(*setup.Config) Finding {
	if os.Geteuid() != 0 {
		return failed("root", "only root can build a jail", "run as root, such as with sudo")
	}
	return Finding{Name: "root"}
}

func checkHostKernel(*setup.Config) Finding {
	const name = "host kernel"
	if missing := MissingCalls(); missing != nil {
		return failed(name, "its kernel lacks or refuses "+strings.Join(missing, " and "), newerKernel+"; in a container, turn off its seccomp profile")
	}
	return Finding{Name: name}
}

// checkNetwork makes a namespace, as a sandbox with a policy would.
func checkNetwork(*setup.Config) Finding {
	const name = "networking"
	if os.Geteuid() != 0 {
		return Finding{Name: name} // checkPrivilege has said all that can be known
	}
	namespace, err := netfilter.New()
	if err == nil {
		if err = namespace.Close(); err == nil {
			return Finding{Name: name}
		}
	}
	remedy := "mend the cause above"
	if missing := netfilter.MissingModules(); missing != nil {
		remedy = fmt.Sprintf("run \"modprobe -a %s\" on the host", strings.Join(missing, " "))
	}
	return failed(name, err.Error(), remedy+"; only sandboxes with a policy need this")
}

func checkCgroups(c *setup.Config) Finding {
	const name = "cgroups"
	if c.NoCgroups {
		return Finding{Name: name}
	}
	parent, err := cgroups.Open(c.CgroupParent)
	if os.Geteuid() != 0 && errors.Is(err, fs.ErrPermission) {
		return Finding{Name: name} // checkPrivilege has said all that can be known
	}
	if err != nil {
		return failed(name, err.Error(), WithoutCgroups)
	}
	if _, err := os.Stat(parent.Path("cgroup.kill")); err != nil {
		return failed(name, "this kernel's cgroups cannot be killed", newerKernel)
	}
	return Finding{Name: name, Detail: filepath.Dir(parent.Path("any"))}
}

func checkPrograms(c *setup.Config) Finding {
	const name = "Bulkhead's files"
	for _, asset := range []string{assets.VMM, assets.Gateway, assets.Agent} {
		if _, err := os.Stat(filepath.Join(c.AssetsDir, asset)); err != nil {
			return failed(name, err.Error(), "run \"make build\", or name their folder with BULKHEAD_ASSETS or Config.AssetsDir")
		}
	}
	return Finding{Name: name}
}

func checkGuestKernel(c *setup.Config) Finding {
	const name = "guest kernel"
	if _, err := os.Stat(filepath.Join(c.AssetsDir, assets.Kernel)); err != nil {
		return failed(name, err.Error(), "run \"bulkhead setup\"")
	}
	return Finding{Name: name}
}

// Failed reports whether anything stops sandboxes from running.
func Failed(findings []Finding) bool {
	return slices.ContainsFunc(findings, func(f Finding) bool { return f.Problem != "" })
}

// Survey describes the host, and says what it lacks for an engine with this Config.
func Survey(c *setup.Config) []Finding {
	host := Host{Root: os.DirFS("/")}
	findings := host.Describe()
	for _, check := range []func(*setup.Config) Finding{
		checkVirtualization, checkPrivilege, checkHostKernel, checkCgroups, checkNetwork, checkPrograms, checkGuestKernel,
	} {
		findings = append(findings, check(c))
	}
	if !Failed(findings) {
		findings = append(findings, checkKVM(c, host)...)
	}
	coreScheduling := jailer.CheckCoreScheduling()
	if c.NoCoreScheduling {
		coreScheduling = errors.New("core scheduling is turned off")
	}
	return slices.Concat(findings, []Finding{host.SMT(coreScheduling)}, host.Vulnerabilities(), host.Slowness())
}

// Fit makes the checks that are quick, and returns [api.ErrHost] for the first that fails.
func Fit(assetsDir string) error {
	for _, check := range []func(*setup.Config) Finding{checkVirtualization, checkPrivilege, checkHostKernel, checkPrograms} {
		if found := check(&setup.Config{AssetsDir: assetsDir}); found.Problem != "" {
			return fmt.Errorf("%w: %s; %s", api.ErrHost, found.Problem, found.Remedy)
		}
	}
	return nil
}
