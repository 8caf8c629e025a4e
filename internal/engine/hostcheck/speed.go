package hostcheck

import (
	"slices"
	"strings"
)

// slowSettings are files that slow KVM when they hold one of the values.
var slowSettings = []struct {
	name, file      string
	values          []string
	warning, remedy string
}{
	{"EPT", "sys/module/kvm_intel/parameters/ept", []string{"N"},
		"KVM keeps shadow page tables, and exits at each change to a guest's", "load kvm_intel with ept=1"},
	{"NPT", "sys/module/kvm_amd/parameters/npt", []string{"N", "0"},
		"KVM keeps shadow page tables, and exits at each change to a guest's", "load kvm_amd with npt=1"},
	{"KVM's page tables", "sys/module/kvm/parameters/tdp_mmu", []string{"N"},
		"a guest's vCPUs take turns at their page faults", "load kvm with tdp_mmu=1"},
	{"APIC virtualisation", "sys/module/kvm_intel/parameters/enable_apicv", []string{"N"},
		"each interrupt of a guest costs an exit", "load kvm_intel with enable_apicv=1, on a CPU that has it"},
	{"L1 cache flushes", "sys/module/kvm_intel/parameters/vmentry_l1d_flush", []string{"always"},
		"the cache is flushed at each entry to a guest", "load kvm_intel with vmentry_l1d_flush=cond, if that is defence enough"},
	{"virtualisation at load", "sys/module/kvm/parameters/enable_virt_at_load", []string{"N"},
		"the first sandbox waits for every CPU to turn virtualisation on", "load kvm with enable_virt_at_load=1"},
	{"clock source", "sys/devices/system/clocksource/clocksource0/current_clocksource", []string{"hpet", "acpi_pm", "jiffies", "refined-jiffies"},
		"the host does not keep time by the TSC, so its clock and its guests' are slow to read", "look in dmesg for why Linux distrusts the TSC"},
	// With the pstate drivers "powersave" follows the load, so the preference is what counts.
	{"CPU frequency", "sys/devices/system/cpu/cpu0/cpufreq/energy_performance_preference", []string{"power", "balance_power"},
		"CPUs are slow to speed up, and a create is over before they do", "run \"cpupower frequency-set -g performance\""},
}

// Slowness has a warning for each setting that is known to slow KVM.
func (h Host) Slowness() (found []Finding) {
	for _, s := range slowSettings {
		if slices.Contains(s.values, h.read(s.file)) {
			found = append(found, Finding{Name: s.name, Warning: s.warning, Remedy: s.remedy})
		}
	}
	if slices.Contains(strings.Fields(fields(h.read("proc/cpuinfo"), ":")["flags"]), "hypervisor") {
		found = append(found, Finding{
			Name: "nested virtualisation", Warning: "this host is itself a guest, so each exit costs several times as much", Remedy: "use a bare-metal host",
		})
	}
	// KVM starts a worker with each VM. Some kernels move it into the VMM's cgroup, under a lock that waits out a grace period.
	hugePages := h.read("sys/module/kvm/parameters/nx_huge_pages")
	if hugePages != "" && hugePages != "never" && !strings.Contains(h.read("proc/self/mounts"), "favordynmods") {
		found = append(found, Finding{
			Name: "cgroup moves", Warning: "on some kernels, such as 6.1, making a VM waits tens of milliseconds for a cgroup lock",
			Remedy: "run \"mount -o remount,favordynmods /sys/fs/cgroup\"",
		})
	}
	return found
}
