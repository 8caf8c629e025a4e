package containers

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// runRuntime amends what an engine has asked runc to start, and becomes the next runc in PATH.
func (f Files) runRuntime(self string, args []string) error {
	next, err := nextRuntime(self, os.Getenv("PATH"))
	if err != nil {
		return err
	}
	// A bundle that the user runs by hand is the user's own file.
	if parent, _ := os.ReadFile(fmt.Sprint("/proc/", os.Getppid(), "/comm")); isEngine(strings.TrimSpace(string(parent))) {
		root, err := f.amendCall(args)
		if err != nil {
			return err
		}
		if root != "" && slices.Contains(args, "--keep") {
			return f.runKept(next, args, root)
		}
	}
	return &os.PathError{Op: "run", Path: next, Err: unix.Exec(next, append([]string{"runc"}, args...), os.Environ())}
}

// runKept is for BuildKit, which takes a step's layer before it deletes the container, and so
// before the last hook. It exits as runc does.
func (f Files) runKept(runc string, args []string, root string) error {
	runtime.LockOSThread() // the parent-death signal goes by the thread
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH)
	child, err := os.StartProcess(runc, append([]string{"runc"}, args...), &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return err
	}
	go func() {
		for s := range signals {
			_ = child.Signal(s) // it may have ended
		}
	}()
	state, err := child.Wait()
	if err != nil {
		return err
	}
	if err := f.changeTrust(jobUntrust, root); err != nil {
		return fmt.Errorf("take the gateway's certificate out of the step's layer: %w", err)
	}
	os.Exit(state.ExitCode())
	return nil
}

// isEngine takes a name that the kernel has cut to 15 bytes.
func isEngine(name string) bool {
	return name == "containerd-shim" || name == "dockerd" || name == "buildkitd"
}

// amendCall returns the root of a new container. It knows the flags as github.com/containerd/go-runc
// spells them, which all three engines use.
func (f Files) amendCall(args []string) (root string, err error) {
	if bundle := flagValue(args, "--bundle"); bundle != "" {
		err = amendFile(filepath.Join(bundle, "config.json"), func(spec object) (err error) {
			root, err = f.amend(spec, bundle)
			return err
		})
	} else if process := flagValue(args, "--process"); process != "" {
		err = amendFile(process, addVariables)
	}
	return root, err
}

func flagValue(args []string, flag string) string {
	if i := slices.Index(args, flag); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

func nextRuntime(self, path string) (string, error) {
	own, err := os.Stat(self)
	if err != nil {
		return "", err
	}
	for _, folder := range filepath.SplitList(path + ":/usr/local/bin:/usr/sbin:/usr/bin") {
		candidate := filepath.Join(folder, "runc")
		info, err := os.Stat(candidate)
		if err == nil && filepath.IsAbs(candidate) && info.Mode().IsRegular() && info.Mode()&0o111 != 0 && !os.SameFile(info, own) {
			return candidate, nil
		}
	}
	return "", fmt.Errorf("runc is not installed; %s only stands in front of it", self)
}
