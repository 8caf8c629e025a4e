package containers

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/trust"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	// runtimeScript comes before any other runc in the usual PATH, sudo's and systemd's.
	runtimeScript  = "/usr/local/sbin/runc"
	podmanHooks    = "/usr/share/containers/oci/hooks.d"
	podmanSettings = "/etc/containers/containers.conf.d/00-bulkhead.conf"
)

// engineFolders get a file as Docker, containerd or BuildKit starts. In /run it has one of those names.
var engineFolders = []string{"/run", "/var/lib/docker", "/var/lib/containerd", "/var/lib/buildkit"}

// Register makes Podman call the program from now on, and Docker once it has started. Until
// then there is no runc of Bulkhead's for an installer to mistake for the real one.
func (f Files) Register() error {
	if err := f.registerWithPodman(); err != nil {
		return err
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init", err)
	}
	var run int
	for i, folder := range engineFolders {
		// An engine makes and removes temporary files at each start.
		watch, _ := unix.InotifyAddWatch(fd, folder, unix.IN_CREATE|unix.IN_MOVED_TO|unix.IN_ONLYDIR) // a root may lack it
		if i == 0 {
			run = watch
		}
	}
	go f.awaitEngine(os.NewFile(uintptr(fd), "inotify"), run)
	return nil
}

// Registered lists the files that Register may have made in the root at top.
func Registered(top string) []string {
	made := []string{hookFile(jobTrust), hookFile(jobUntrust), podmanSettings}
	// A true runc may have taken the script's place.
	if info, err := os.Lstat(top + runtimeScript); err != nil || !info.Mode().IsRegular() || info.Size() > unix.PathMax {
		return made
	}
	if script, _ := os.ReadFile(top + runtimeScript); bytes.HasPrefix(script, []byte("#!/dev/")) && bytes.HasSuffix(script, []byte(" "+jobRuntime+"\n")) {
		made = append(made, runtimeScript)
	}
	return made
}

func hookFile(job string) string { return podmanHooks + "/bulkhead-" + job + ".json" }

// registerWithPodman follows oci-hooks(5) and containers.conf(5). A hook of the stage "precreate"
// could set the variables too, but makes every build fail.
func (f Files) registerWithPodman() error {
	for stage, job := range hookJobs {
		description, err := json.Marshal(map[string]any{
			"version": "1.0.0", "hook": hook{f.Program, []string{f.Program, job}},
			"when": map[string]bool{"always": true}, "stages": []string{stage},
		})
		if err != nil {
			return err
		}
		if err := create(hookFile(job), description, 0o644); err != nil {
			return err
		}
	}
	// The list replaces Podman's own, which has this PATH.
	env := append([]string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, trust.Env()...)
	return create(podmanSettings, []byte("[containers]\nenv = [\""+strings.Join(env, `", "`)+"\"]\n"), 0o644)
}

func (f Files) awaitEngine(events *os.File, run int) {
	defer events.Close()
	for buf := make([]byte, 4096); ; {
		n, err := events.Read(buf)
		if err != nil {
			return
		}
		// With a full disk, the next event tries again.
		if showsEngine(buf[:n], run) && create(runtimeScript, []byte("#!"+f.Program+" "+jobRuntime+"\n"), 0o755) == nil {
			return
		}
	}
}

func showsEngine(events []byte, run int) bool {
	for len(events) > 0 {
		// struct inotify_event, from linux/inotify.h.
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
		watch, name := int(int32(binary.NativeEndian.Uint32(events))), unix.ByteSliceToString(events[unix.SizeofInotifyEvent:end])
		if name != "" && (watch != run || slices.Contains(engineFolders, "/var/lib/"+name)) {
			return true
		}
		events = events[end:]
	}
	return false
}

// create leaves alone a file that is there already.
func create(path string, content []byte, mode os.FileMode) error {
	if info, err := os.Lstat(path); err == nil && info.Size() > 0 {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return wholefile.File{Path: path, Mode: mode}.Write(content)
}
