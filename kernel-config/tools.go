package kernelconfig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

// A need is a program or a C header, and its package on Debian and Ubuntu.
type need struct{ name, pkg string }

var (
	programs = []need{
		{"tar", "tar"}, {"make", "make"}, {"gcc", "gcc"}, {"ld", "binutils"},
		{"flex", "flex"}, {"bison", "bison"}, {"bc", "bc"}, {"perl", "perl"},
	}
	headers = []need{{"stdio.h", "libc6-dev"}, {"gelf.h", "libelf-dev"}}
)

// checkTools names everything that is missing at once, before minutes are spent.
func checkTools(ctx context.Context, decompressor string) error {
	wanted := slices.Clone(programs)
	if decompressor != "" {
		wanted = append(wanted, need{decompressor, strings.Replace(decompressor, "xz", "xz-utils", 1)})
	}
	var names, pkgs []string
	for _, n := range wanted {
		if _, err := exec.LookPath(n.name); err != nil {
			names, pkgs = append(names, n.name), append(pkgs, n.pkg)
		}
	}
	for _, n := range headers {
		if run(command(ctx, "gcc", "-E", "-include", n.name, "-x", "c", os.DevNull)) != nil {
			names, pkgs = append(names, n.name), append(pkgs, n.pkg)
		}
	}
	if len(names) == 0 || ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("%w: %s; on Debian or Ubuntu, run: sudo apt-get install %s",
		ErrMissingTools, strings.Join(names, ", "), strings.Join(pkgs, " "))
}

// command prepares a child that takes its own children with it when cancelled.
func command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	// MAKEFLAGS, ARCH, KCFLAGS and the like would change the kernel but not its key.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name != "PATH" && name != "HOME" && name != "TMPDIR"
	})
	// Guests can read these, so they must say nothing of the machine that built them.
	cmd.Env = append(cmd.Env, "LC_ALL=C", "KBUILD_BUILD_USER=bulkhead", "KBUILD_BUILD_HOST=bulkhead",
		"KBUILD_BUILD_VERSION=1", "KBUILD_BUILD_TIMESTAMP=Thu Jan  1 00:00:00 UTC 1970")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

func run(cmd *exec.Cmd) error {
	// Pdeathsig fires when the thread that started the child ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return cmd.Run()
}
