package hostcheck

import (
	"errors"
	"fmt"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const cpus = "sys/devices/system/cpu/"

func host(pathsAndText ...string) Host {
	root := fstest.MapFS{}
	for i := 0; i < len(pathsAndText); i += 2 {
		root[pathsAndText[i]] = &fstest.MapFile{Data: []byte(pathsAndText[i+1] + "\n")}
	}
	return Host{root}
}

func TestDescriptionKeepsOnlyKnownKernelArguments(t *testing.T) {
	text := fmt.Sprint(host(
		"proc/cmdline", "root=UUID=CANARY mitigations=auto,nosmt ds=nocloud;s=https://example.com/CANARY kvm_intel.nested=0 token=CANARY",
		"proc/cpuinfo", "model\t\t: 143\nmodel name\t: Xeon\nmicrocode\t: 0x2b\n\nmodel\t\t: 1", "etc/os-release", `PRETTY_NAME="Linux 9"`,
	).Describe())
	assert.NotContains(t, text, "CANARY")
	for _, want := range []string{"Linux 9;", "mitigations=auto,nosmt kvm_intel.nested=0", "Xeon;", "model 143,", "microcode 0x2b"} {
		assert.Contains(t, text, want)
	}
}

func TestSMTIsAWarningWithoutCoreScheduling(t *testing.T) {
	on, lacking := host(cpus+"smt/active", "1"), errors.New("no cookies")
	assert.Equal(t, Finding{Name: "SMT", Detail: "off"}, host(cpus+"smt/active", "0").SMT(lacking))
	assert.Empty(t, on.SMT(nil).Warning)
	assert.Contains(t, on.SMT(lacking).Warning, "no cookies")
	assert.Contains(t, on.SMT(lacking).Remedy, "nosmt")
}

func TestOpenVulnerabilitiesHaveRemedies(t *testing.T) {
	for state, remedy := range map[string]string{
		"Vulnerable: No microcode":                                          "update",
		"Mitigation: Enhanced / Automatic IBRS; BHI: Vulnerable":            "update",
		"KVM: Vulnerable":                                                   "update",
		"Vulnerable: Clear CPU buffers attempted; SMT vulnerable":           "update",
		"Mitigation: PTE Inversion; VMX: conditional flush, SMT vulnerable": "nosmt",
		"Mitigation: Clear CPU buffers; SMT disabled":                       "",
	} {
		found := host(cpus+"vulnerabilities/mds", state, cpus+"vulnerabilities/meltdown", "Not affected").Vulnerabilities()
		require.Len(t, found, 1)
		assert.Equal(t, remedy != "", found[0].Warning == state, state)
		assert.Contains(t, found[0].Remedy, remedy)
	}
	found := host(cpus+"vulnerabilities/mds", "Vulnerable", "proc/cmdline", "mitigations=off").Vulnerabilities()
	assert.Contains(t, found[0].Remedy, `take "mitigations=off" off`)
}

func TestSlowSettingsAreNamed(t *testing.T) {
	const kvm = "sys/module/kvm/parameters/"
	assert.Empty(t, host("sys/module/kvm_intel/parameters/ept", "Y", kvm+"nx_huge_pages", "never", "proc/cpuinfo", "flags: fpu vmx").Slowness())
	assert.Empty(t, host(kvm+"nx_huge_pages", "Y", "proc/self/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0").Slowness())
	for name, h := range map[string]Host{
		"EPT":                   host("sys/module/kvm_intel/parameters/ept", "N"),
		"NPT":                   host("sys/module/kvm_amd/parameters/npt", "0"),
		"clock source":          host("sys/devices/system/clocksource/clocksource0/current_clocksource", "hpet"),
		"nested virtualisation": host("proc/cpuinfo", "flags: fpu hypervisor vmx"),
		"cgroup moves":          host(kvm+"nx_huge_pages", "N"),
	} {
		found := h.Slowness()
		require.Len(t, found, 1, name)
		assert.Equal(t, name, found[0].Name)
		assert.NotEmpty(t, found[0].Remedy)
	}
}
