package containers

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
		if err := f.amendCall(args); err != nil {
			return err
		}
	}
	return &os.PathError{Op: "run", Path: next, Err: unix.Exec(next, append([]string{"runc"}, args...), os.Environ())}
}

// isEngine takes a name that the kernel has cut to 15 bytes.
func isEngine(name string) bool {
	return name == "containerd-shim" || name == "dockerd" || name == "buildkitd"
}

// amendCall knows the flags as github.com/containerd/go-runc spells them, which all three engines use.
func (f Files) amendCall(args []string) error {
	if bundle := flagValue(args, "--bundle"); bundle != "" {
		return amendFile(filepath.Join(bundle, "config.json"), func(spec object) error { return f.amend(spec, bundle) })
	}
	if process := flagValue(args, "--process"); process != "" {
		return amendFile(process, addVariables)
	}
	return nil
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
