package builder

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/builder/files"
	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
	"github.com/bulkhead-vm/bulkhead/guest/containers"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/trust"
)

// agentsOwn is what the agent replaces at a boot. As in Docker, no change to these is kept.
var agentsOwn = []string{"/proc", "/sys", "/dev", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"}

// killPatience is for a process that is in the middle of writing to a slow disk.
const killPatience = 2 * time.Minute

func writeChanges(c *job.Changes, out io.Writer) error {
	image, err := mountImage()
	if err != nil {
		return err
	}
	disk, err := mountDisk()
	if err != nil {
		return err
	}
	root, err := mountBareRoot()
	if err != nil {
		return err
	}
	if err := trust.RemoveFrom(root); err != nil {
		return fmt.Errorf("take the gateway's certificate out of the image: %w", err)
	}
	stubFolders, stubFiles, err := readStubs()
	if err != nil {
		return err
	}
	diff := overlayDiff(image, root, disk)
	diff.Whole = c.Whole
	diff.Hidden = slices.Concat(agentsOwn, stubFiles, containers.Registered(root))
	diff.Scaffolding = slices.Concat(stubFolders, c.Volumes)
	if err := addEngineFolders(&diff, disk); err != nil {
		return err
	}
	return diff.Write(out)
}

// mountBareRoot returns where the root is with nothing mounted in it.
func mountBareRoot() (string, error) {
	root, err := os.MkdirTemp(workFolder, "tree")
	if err != nil {
		return "", err
	}
	if err := mount("/", root, "", unix.MS_BIND, ""); err != nil {
		return "", err
	}
	return root, mount("", root, "", unix.MS_PRIVATE, "")
}

// addEngineFolders shows those that are in use. They lie beside the overlay, and not in it.
func addEngineFolders(diff *files.Diff, disk string) error {
	for _, name := range protocol.EngineFolders {
		folder, err := files.Resolve(diff.New, "/var/lib/"+name)
		if err != nil {
			continue // the agent could mount nothing there either
		}
		diff.Scaffolding = append(diff.Scaffolding, folder)
		if info, err := os.Lstat(diff.New + folder); err != nil || !info.IsDir() || isEmpty(disk+"/"+name) {
			continue
		}
		if err := mount(disk+"/"+name, diff.New+folder, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		diff.Mounted = append(diff.Mounted, folder)
	}
	return nil
}

// endOtherProcesses spares only the agent and this one.
func endOtherProcesses() error {
	for deadline := time.Now().Add(killPatience); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if err := unix.Kill(-1, unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
			return os.NewSyscallError("kill", err)
		}
		entries, err := os.ReadDir("/proc")
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(entries, isOtherProcess) {
			return nil
		}
	}
	return errors.New("a process that the step left running does not end")
}

// isOtherProcess counts a zombie too, whose threads may still be at work. The agent reaps them all.
func isOtherProcess(e os.DirEntry) bool {
	const kernelThread = 0x00200000 // PF_KTHREAD, from linux/sched.h
	pid, err := strconv.Atoi(e.Name())
	if err != nil || pid == 1 || pid == os.Getpid() {
		return false
	}
	stat, _ := os.ReadFile("/proc/" + e.Name() + "/stat") // it may have just ended
	// As in proc_pid_stat(5), from the state on.
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) < 7 {
		return false
	}
	flags, _ := strconv.ParseUint(string(fields[6]), 10, 64)
	return flags&kernelThread == 0
}
