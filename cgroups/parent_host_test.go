//go:build host

package cgroups

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestHostLoginShellUsesTheTopAndStaysWhereItIs(t *testing.T) {
	session := openDir(t, subtree(t).Name()+"/user.slice/session-1.scope")
	shell := start(t, session, role("engine", "", "from-a-shell"))
	dir := shell.line()
	require.Equal(t, mountpoint+"/bulkhead-jails/from-a-shell", dir)
	checkEngineGroup(t, dir)
	assert.Equal(t, spelt(session), shell.cgroup())
	assert.NoError(t, must(Reopen(dir)).Remove())
}

func TestHostNamedParentIsMadeAndBoundsItsGroups(t *testing.T) {
	top := subtree(t)
	p, err := Open(spelt(top) + "/a/b")
	require.NoError(t, err)
	g := create(t, p, "box", Limits{Memory: 256 * mib})
	assert.Equal(t, top.Name()+"/a/b/bulkhead-jails/box", g.Path())
	write(t, top.Name()+"/a/b/memory.max", fmt.Sprint(24*mib))
	assert.EqualError(t, inside(g.File(), role("hog", 48*mib)).Run(), "signal: killed")

	for _, name := range []string{"relative", "/a/../..", "/a/", mountpoint + "/a"} {
		_, err := Open(name)
		assert.ErrorContains(t, err, "must be a clean path", name)
	}
}

func TestHostNamedParentIsEmptiedOnlyIfItHoldsTheCaller(t *testing.T) {
	top := subtree(t)
	other := start(t, top, role("echo"))
	_, err := Open(spelt(top))
	assert.ErrorContains(t, err, "holds other processes")
	assert.Equal(t, spelt(top), other.cgroup())
	assert.Equal(t, "domain", read(t, top.Name()+"/cgroup.type"))

	caller := start(t, top, role("engine", spelt(top), "box"))
	require.Equal(t, top.Name()+"/bulkhead-jails/box", caller.line())
	checkEngineGroup(t, top.Name()+"/bulkhead-jails/box")
	assert.Equal(t, spelt(top)+"/bulkhead-host", caller.cgroup())
	assert.Equal(t, spelt(top)+"/bulkhead-host", other.cgroup())
}

func TestHostProcessesCanOpenOneParentAtOnce(t *testing.T) {
	top := subtree(t)
	require.NoError(t, unix.Setxattr(top.Name(), "trusted.delegate", []byte("1"), 0))
	// Each waits for a line, so that they start together.
	var engines []process
	for i := range 6 {
		cmd := role("engine", "", i)
		engines = append(engines, start(t, top, exec.Command("dash", append([]string{"-c", `read go; exec "$@"`, "-"}, cmd.Args...)...)))
	}
	for _, e := range engines {
		must(e.in.Write([]byte("\n")))
	}
	for i, e := range engines {
		assert.Equal(t, fmt.Sprint(top.Name(), "/bulkhead-jails/", i), e.line())
	}
}

func TestHostMissingControllersAreNamed(t *testing.T) {
	top := subtree(t)
	write(t, top.Name()+"/cgroup.subtree_control", "+pids")
	poor := openDir(t, top.Name()+"/poor")
	_, err := Open(spelt(poor))
	var refusal *HostError
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, &HostError{Path: poor.Name(), Missing: []string{"cpu", "memory"}}, refusal)
	assert.NoDirExists(t, poor.Name()+"/bulkhead-jails")

	write(t, top.Name()+"/cgroup.subtree_control", "+cpu +memory")
	p := must(Open(spelt(poor)))
	_, err = p.Create("box", Limits{IO: IOLimits{Path: "/scratch", ReadOps: 2}})
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, []string{"io"}, refusal.Missing)
	assert.Zero(t, must(create(t, p, "box", Limits{Pids: 1}).Usage()).Pids, "the other limits need no io controller")
}

// contained runs cmd in namespaces of its own, as a container runtime would.
func contained(cmd *exec.Cmd, flags uintptr) *exec.Cmd {
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: flags | unix.CLONE_NEWCGROUP, Unshareflags: unix.CLONE_NEWNS}
	return cmd
}

func remount(layout string) error {
	must(0, unix.Unmount(mountpoint, unix.MNT_DETACH))
	switch layout {
	case "absent":
		return nil
	case "v2":
		return unix.Mount("none", mountpoint, "cgroup2", 0, "")
	case "read-only":
		return errors.Join(unix.Mount("none", mountpoint, "cgroup2", 0, ""),
			unix.Mount("", mountpoint, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	}
	must(0, unix.Mount("none", mountpoint, "tmpfs", 0, ""))
	if layout == "v1" {
		return nil
	}
	return errors.Join(os.Mkdir(mountpoint+"/unified", 0o755), unix.Mount("none", mountpoint+"/unified", "cgroup2", 0, ""))
}

// mounted is engine on a host with the layout args[0].
func mounted(args []string) error {
	must(0, remount(args[0]))
	if len(args) > 1 {
		must(0, syscall.Setuid(number(args[1])))
	}
	return engine([]string{"", "box"})
}

func TestHostContainerUsesItsOwnCgroup(t *testing.T) {
	top := subtree(t)
	p := start(t, top, contained(role("mounted", "v2"), 0))
	require.Equal(t, mountpoint+"/bulkhead-jails/box", p.line())
	checkEngineGroup(t, top.Name()+"/bulkhead-jails/box")
	assert.Equal(t, spelt(top)+"/bulkhead-host", p.cgroup())
}

func TestHostThatCannotEnforceLimitsIsRefusedWithTheCause(t *testing.T) {
	for want, args := range map[string][]any{
		"no cgroups are mounted":        {"mounted", "absent"},
		"has the v1 layout":             {"mounted", "v1"},
		"has the hybrid layout":         {"mounted", "hybrid"},
		"give the container a writable": {"mounted", "read-only"},
		"run as root":                   {"mounted", "v2", 4243},
	} {
		assert.Contains(t, start(t, subtree(t), contained(role(args...), 0)).line(), want)
	}
	bare := openDir(t, subtree(t).Name()+"/bare")
	assert.Contains(t, start(t, bare, contained(role("mounted", "v2"), 0)).line(), "lacks the controllers: cpu, memory, pids")
}
