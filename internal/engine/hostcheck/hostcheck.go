// Package hostcheck reads what a host says of itself, for a report that its operator
// can paste. It trusts /proc and /sys, and changes nothing.
//
// A report is made of named fields alone. It has no host name, address, environment or
// whole kernel command line, any of which may hold a secret.
package hostcheck

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Finding is one line of a report.
type Finding = api.Check

// Host reads a root folder.
type Host struct{ Root fs.FS }

// read returns nothing for a file that this host lacks.
func (h Host) read(name string) string {
	text, _ := fs.ReadFile(h.Root, name)
	return strings.TrimSpace(string(text))
}

// fields reads lines of NAME, a separator and a value. Of each name it keeps the first.
func fields(text, separator string) map[string]string {
	found := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, separator)
		name = strings.TrimSpace(name)
		if found[name] == "" {
			found[name] = strings.Trim(value, " \t\n\"")
		}
	}
	return found
}

// kernelSettings start the arguments that bear on virtual machines.
var kernelSettings = []string{
	"mitigations=", "nosmt", "kvm.", "kvm_intel.", "kvm-intel.", "kvm_amd.", "kvm-amd.", "cgroup_", "systemd.unified_cgroup_hierarchy=",
	"transparent_hugepage=", "clearcpuid=", "tsx=", "tsc=", "clocksource=", "isolcpus=", "nohz_full=", "l1tf=", "mds=", "preempt=",
}

// Describe says which system and which CPU this is.
func (h Host) Describe() []Finding {
	settings := slices.DeleteFunc(strings.Fields(h.read("proc/cmdline")), func(argument string) bool {
		return !slices.ContainsFunc(kernelSettings, func(start string) bool { return strings.HasPrefix(argument, start) })
	})
	cpu := fields(h.read("proc/cpuinfo"), ":")
	return []Finding{
		{Name: "system", Detail: fmt.Sprintf("%s; Linux %s %s; %s of memory; kernel arguments: %s",
			fields(h.read("etc/os-release"), "=")["PRETTY_NAME"], h.read("proc/sys/kernel/osrelease"), h.read("proc/sys/kernel/version"),
			fields(h.read("proc/meminfo"), ":")["MemTotal"], strings.Join(settings, " "))},
		{Name: "host CPU", Detail: fmt.Sprintf("%s; %s family %s, model %s, stepping %s, microcode %s; CPUs %s; %s; flags: %s",
			cpu["model name"], cpu["vendor_id"], cpu["cpu family"], cpu["model"], cpu["stepping"], cpu["microcode"],
			h.read("sys/devices/system/cpu/online"), cpu["address sizes"], cpu["flags"])},
	}
}

// KVMSettings lists the parameters of KVM's modules.
func (h Host) KVMSettings() string {
	var settings []string
	paths, _ := fs.Glob(h.Root, "sys/module/kvm*/parameters/*") // the pattern is sound
	for _, path := range paths {
		parts := strings.Split(path, "/")
		settings = append(settings, parts[2]+"."+parts[4]+"="+h.read(path))
	}
	return strings.Join(settings, " ")
}
