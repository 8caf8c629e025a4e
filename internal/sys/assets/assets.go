// Package assets names the files that are installed along with Bulkhead.
package assets

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
)

// The files of an assets folder.
const (
	VMM       = "bulkhead-vmm"
	Gateway   = "bulkhead-gateway"
	Daemon    = "bulkhead-daemon"
	Helper    = "bulkhead-helper"
	Converter = "bulkhead-image"
	Planner   = "bulkhead-dockerfile"
	Kernel    = "vmlinux"
	Agent     = "agent.erofs"
	Root      = "root.erofs"
)

// DefaultDir returns the first of these that holds the VMM, or else the
// first: ../lib/bulkhead from this program, the same from the bulkhead command
// in PATH, /usr/local/lib/bulkhead and /usr/lib/bulkhead.
func DefaultDir() string {
	beside := func(program string, err error) string {
		if err == nil {
			program, err = filepath.EvalSymlinks(program)
		}
		if err != nil {
			return ""
		}
		if filepath.Base(program) == Daemon {
			return filepath.Dir(program) // it is one of them
		}
		return filepath.Join(program, "../../lib/bulkhead")
	}
	has := func(dir string) bool {
		_, err := os.Stat(filepath.Join(dir, VMM))
		return dir != "" && err == nil
	}
	first := beside(os.Executable())
	if has(first) {
		return first
	}
	for _, dir := range []string{beside(exec.LookPath("bulkhead")), "/usr/local/lib/bulkhead", "/usr/lib/bulkhead"} {
		if has(dir) {
			return dir
		}
	}
	return cmp.Or(first, "/usr/lib/bulkhead")
}
