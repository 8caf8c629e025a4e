//go:build host

package tests

import (
	"bytes"
	"cmp"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// onLesserHost runs bulkhead in a mount namespace of its own, after the script.
func onLesserHost(t *testing.T, script string, args ...string) result {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", script + `; exec bulkhead "$@"`, "sh"}, args...)...)
	cmd.Env, cmd.SysProcAttr = command(t).Env, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	return finish(t, cmd)
}

func TestDoctorAndRunSayWhatTheHostLacks(t *testing.T) {
	cpuinfo := filepath.Join(t.TempDir(), "cpuinfo")
	require.NoError(t, os.WriteFile(cpuinfo, []byte("processor\t: 0\nflags\t\t: fpu svm_lock hypervisor\n"), 0o644))
	t.Setenv("CPUINFO", cpuinfo)
	const noCgroups = "mount -t tmpfs none /sys/fs/cgroup"
	for _, c := range []struct{ name, script, cause, remedy string }{
		{"virtualisation", `mount --bind "$CPUINFO" /proc/cpuinfo`, "neither Intel VT-x nor AMD-V", "bulkhead-emulate"},
		{"device", "mount -t tmpfs none /dev", "no /dev/kvm", "modprobe"},
		{"cgroups", noCgroups, "cgroups v2", "--no-cgroups"},
		{"files", "export BULKHEAD_ASSETS=/missing", "/missing/bulkhead-vmm", "make build"},
	} {
		t.Run(c.name, func(t *testing.T) {
			doctor, refusal := onLesserHost(t, c.script, "doctor"), onLesserHost(t, c.script, "run", "true")
			require.Equal(t, 1, doctor.status, doctor)
			require.Equal(t, 125, refusal.status, refusal)
			for _, text := range []string{doctor.stdout, refusal.stderr} {
				require.Contains(t, text, c.cause)
				require.Contains(t, text, c.remedy)
			}
		})
	}
	t.Run("cgroups can be waived", func(t *testing.T) {
		require.Equal(t, result{stdout: "ran\n"}, onLesserHost(t, noCgroups, "run", "--no-cgroups", "--memory=128M", "echo", "ran"))
	})
}

// reported returns the checks in doctor's JSON by name.
func reported(t *testing.T, got result) map[string]bulkhead.Check {
	t.Helper()
	var checks []bulkhead.Check
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &checks), got)
	byName := map[string]bulkhead.Check{}
	for _, c := range checks {
		byName[c.Name] = c
		assert.Equal(t, c.Problem+c.Warning != "", c.Remedy != "", c)
	}
	return byName
}

func TestDoctorGoesThroughALifeAndTellsNoSecret(t *testing.T) {
	state := t.TempDir()
	// Bochs takes minutes to load these, which is longer than a request to nftables may last.
	if strings.Contains(os.Getenv("BULKHEAD_TEST_HOST"), "intel") {
		require.NoError(t, exec.Command("modprobe", "-a", "nf_tables", "nfnetlink_log", "nft_log", "nft_tproxy", "nft_reject_inet").Run())
	}
	// A kernel that calls itself 2.6 has all the same features.
	cmd := exec.CommandContext(t.Context(), "setarch", "--uname-2.6", "bulkhead", "doctor", "--json", "--state", state, "--proxy", "http://user:CANARY@proxy.example.com")
	cmd.Env = append(command(t).Env, "AWS_SECRET_ACCESS_KEY=CANARY", "BULKHEAD_API_KEY=CANARY")
	got := finish(t, cmd)
	require.Zero(t, got.status, got)
	checks := reported(t, got)
	for _, step := range []string{"boot", "restore", "fork", "snapshot", "suspension", "request"} {
		assert.NotEmpty(t, checks["a trial "+step].Detail, step)
	}
	assert.Contains(t, checks["system"].Detail, hostFile(t, "/proc/sys/kernel/version"))
	assert.Regexp(t, `family \d+, model \d+.*flags: .* (vmx|svm) `, checks["host CPU"].Detail)
	assert.Regexp(t, `^host, .*features: .* sse2 `, checks["guest CPU"].Detail)
	assert.Contains(t, checks["KVM's features"].Detail, "kvm.halt_poll_ns=")
	assert.Contains(t, checks, "SMT")
	assert.NotContains(t, got.stdout+got.stderr, "CANARY")
	assert.Empty(t, snapList(t, state))
}

func TestDoctorNamesTheStepThatFails(t *testing.T) {
	// This root boots, and has no commands.
	assets := t.TempDir()
	for name, target := range map[string]string{"bulkhead-vmm": "", "bulkhead-gateway": "", "vmlinux": "", "agent.erofs": "", "root.erofs": "bench.erofs"} {
		require.NoError(t, os.Symlink(asset(cmp.Or(target, name)), filepath.Join(assets, name)))
	}
	t.Setenv("BULKHEAD_ASSETS", assets)
	got := finish(t, command(t, "doctor", "--json"))
	require.Equal(t, 1, got.status, got)
	checks := reported(t, got)
	assert.Contains(t, checks["a trial restore"].Problem, "cat")
	assert.Contains(t, checks["a trial restore"].Detail, "Name:vsock")
	assert.NotContains(t, checks, "a trial fork")
}

func TestKernelThatLacksACallIsRefused(t *testing.T) {
	for status, args := range map[int][]string{1: {"doctor"}, 125: {"run", "true"}} {
		var out bytes.Buffer
		cmd := command(t, args...)
		cmd.Stdout, cmd.Stderr = &out, &out
		startFiltered(t, cmd, unix.SYS_CLOSE_RANGE, unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS))
		require.Error(t, cmd.Wait())
		assert.Equal(t, status, cmd.ProcessState.ExitCode())
		assert.Contains(t, out.String(), "lacks or refuses close_range")
	}
}
