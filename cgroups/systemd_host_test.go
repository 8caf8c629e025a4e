//go:build host

package cgroups

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const systemdPath = "/lib/systemd/systemd"

// systemd becomes the init of a container that has only the units in args[0].
func systemd(args []string) error {
	must(0, errors.Join(remount("v2"), unix.Mount("none", "/proc", "proc", 0, ""), unix.Mount("none", "/run", "tmpfs", 0, "")))
	return unix.Exec(systemdPath, []string{systemdPath, "--unit=test.target", "--log-target=null", "--show-status=no"}, []string{
		"container=test", "SYSTEMD_UNIT_PATH=" + args[0], "SYSTEMD_GENERATOR_PATH=/run/none", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none",
	})
}

// service is engine with its standard streams on the socket args[0].
func service(args []string) error {
	f := must(must(net.DialUnix("unix", nil, &net.UnixAddr{Name: args[0]})).File())
	os.Stdin, os.Stdout = f, f
	return engine([]string{"", args[1]})
}

func TestHostUnderSystemd(t *testing.T) {
	require.FileExists(t, systemdPath, "install systemd")
	units := must(os.MkdirTemp("/dev/shm", "units"))
	defer os.RemoveAll(units)
	listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: units + "/socket"}))
	defer listener.Close()
	engineUnit := func(group, settings string) string {
		return fmt.Sprintf("[Service]\nExecStart=%s\n%s\n", strings.Join(role("service", listener.Addr(), group).Args, " "), settings)
	}
	for name, text := range map[string]string{
		"test.target":       "Wants=delegated.service\n",
		"delegated.service": engineUnit("a", "Delegate=yes"),
		"session.service":   engineUnit("b", "Slice=user.slice"),
		"user@1000.service": engineUnit("c", "Slice=user.slice\nDelegate=yes"),
		"partial.service":   engineUnit("d", "Slice=partial.slice\nDelegate=pids"),
		"partial.slice":     "[Slice]\nDisableControllers=cpu\n",
	} {
		require.NoError(t, os.WriteFile(units+"/"+name, []byte("[Unit]\nDefaultDependencies=no\n"+text), 0o644))
	}
	top := subtree(t)
	init := start(t, top, contained(role("systemd", units), unix.CLONE_NEWPID|unix.CLONE_NEWNET|unix.CLONE_NEWUTS|unix.CLONE_NEWIPC))

	systemctl := func(args ...string) {
		out, err := exec.Command("nsenter", append([]string{"--target", fmt.Sprint(init.Process.Pid), "--mount", "--pid", "systemctl"}, args...)...).CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	report := func() string {
		require.NoError(t, listener.SetDeadline(time.Now().Add(patience)))
		conn, err := listener.Accept()
		require.NoError(t, err, "the unit did not start")
		t.Cleanup(func() { _ = conn.Close() })
		return strings.TrimSpace(must(bufio.NewReader(conn).ReadString('\n')))
	}
	const delegated, session, desktop = "/system.slice/delegated.service/bulkhead-jails/a", "/bulkhead-jails/b", "/bulkhead-jails/c"

	require.Equal(t, mountpoint+delegated, report())
	systemctl("start", "session.service")
	require.Equal(t, mountpoint+session, report())
	systemctl("start", "user@1000.service")
	require.Equal(t, mountpoint+desktop, report(), "that unit is delegated to the user's own systemd")
	systemctl("start", "partial.service")
	assert.Contains(t, report(), "partial.service lacks the controllers: cpu;")

	// A reload makes systemd set the controllers of every cgroup that it owns.
	systemctl("daemon-reload")
	for _, group := range []string{delegated, session, desktop} {
		checkEngineGroup(t, top.Name()+group)
	}

	systemctl("stop", "delegated.service", "user@1000.service")
	assert.NoDirExists(t, top.Name()+delegated, "stopping the unit takes its sandboxes")
	// No unit needs the cpu controller now, so systemd would turn it off.
	systemctl("daemon-reload")
	checkEngineGroup(t, top.Name()+session)

	systemctl("start", "delegated.service")
	assert.Equal(t, mountpoint+delegated, report())
}
