package verify

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/cgroups"
)

// Isolated runs this program again in namespaces of its own, with the arguments
// that args returns for a new state folder. No packet can leave those, and no
// process outlives them. It returns the program's exit status.
func Isolated(ctx context.Context, config bulkhead.Config, args func(stateDir string) []string) (status int, err error) {
	if os.Geteuid() != 0 {
		return 0, errors.New("the checks make namespaces and sandboxes; run as root")
	}
	if !config.NoCgroups {
		// This may move processes that the new PID namespace hides. Each check reports a failure.
		_, _ = cgroups.Open(config.CgroupParent)
	}
	// Links to both are made, and guests are told paths under them.
	for _, dir := range []*string{&config.StateDir, &config.AssetsDir} {
		if *dir, err = filepath.Abs(*dir); err != nil {
			return 0, err
		}
	}
	if err := os.MkdirAll(config.StateDir, 0o700); err != nil {
		return 0, err
	}
	if config.StateDir, err = os.MkdirTemp(config.StateDir, "verify-"); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, removeState(config)) }()

	cmd := exec.CommandContext(ctx, "/proc/self/exe", args(config.StateDir)...)
	// The mocks need none of the host's roots or proxies.
	cmd.Env = []string{"BULKHEAD_ASSETS=" + config.AssetsDir, "SSL_CERT_FILE=/dev/null", "SSL_CERT_DIR=/dev/null"}
	for _, name := range []string{"BULKHEAD_GUEST_TIMEOUT", "BULKHEAD_EMULATED"} {
		cmd.Env = append(cmd.Env, name+"="+os.Getenv(name))
	}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   unix.CLONE_NEWPID,
		Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		Pdeathsig:    syscall.SIGKILL,
	}
	runtime.LockOSThread() // the signal comes when this thread ends
	defer runtime.UnlockOSThread()
	if err = cmd.Run(); ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return exit.ExitCode(), nil
	}
	return 0, err
}

// removeState first has engines reclaim the cgroups that a killed run has left.
func removeState(config bulkhead.Config) error {
	dir := config.StateDir
	config.StateDir = engineState(dir)
	engine, err := bulkhead.Open(config)
	if err == nil {
		err = engine.Close()
	}
	return errors.Join(err, os.RemoveAll(dir))
}

// enterNamespaces furnishes the namespaces that Isolated made, and refuses any others.
func enterNamespaces() error {
	links, err := netlink.LinkList()
	if err != nil {
		return err
	}
	if os.Getpid() != 1 || slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().Flags&net.FlagUp != 0 }) {
		return errors.New("the checks run only in namespaces of their own")
	}
	const liveSandboxes = "/run/bulkhead" // where a durable engine keeps its doors
	err = errors.Join(
		unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""),
		os.MkdirAll(liveSandboxes, 0o700),
		unix.Mount("tmpfs", liveSandboxes, "tmpfs", 0, "mode=700"),
		netlink.LinkSetUp(links[0]),
	)
	if err != nil {
		return fmt.Errorf("set up the checks' namespaces: %w", err)
	}
	return nil
}
