package verify

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/bulkhead-vm/bulkhead"
)

// successor has a tenant leave the mark, and returns the next tenant, or as the
// control the same one.
func (t *trial) successor(spec bulkhead.Spec, leave ...any) *bulkhead.Sandbox {
	tenant := t.guest(spec)
	t.do(tenant, append(leave, t.mark)...)
	if t.control {
		return tenant
	}
	ensure(tenant.Close())
	return t.guest(spec)
}

const (
	sameTenant = "The first tenant is searched."
	stillOpen  = "The sandbox is left open."
)

func exists(path string) bool {
	_, err := os.Lstat(path)
	ensure(ignoring(os.ErrNotExist, err))
	return err == nil
}

func cgroupOf(process string) string {
	return filepath.Join("/sys/fs/cgroup", field(process+"/cgroup", "0::"))
}

// endsUnlessControl closes a sandbox.
func (t *trial) endsUnlessControl(box *bulkhead.Sandbox) {
	if !t.control {
		ensure(box.Close())
	}
}

// otherEngine starts "bulkhead run" on the same state, and returns it with its VMM.
func (t *trial) otherEngine() (_ *exec.Cmd, vmm string) {
	c := t.config
	args := words([]any{"run", "--state", t.state(), "--guest-timeout", t.patience(), "--cgroup-parent", c.CgroupParent, fmt.Sprint("--no-cgroups=", c.NoCgroups),
		"--rootfs", t.asset(assetProbeDisk), "--memory", guestMemory, "--disk", guestDisk})
	if c.IDs != 0 {
		args = append(args, fmt.Sprintf("--jail-ids=%d:%d", c.FirstID, c.IDs))
	}
	cmd := t.startOnHost(exec.Command("/proc/self/exe", append(args, "--", probeInGuest, "plain", "wait", "0")...))
	for _, process := range must(filepath.Glob("/proc/[0-9]*")) {
		if status, _ := os.ReadFile(process + "/status"); strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", cmd.Process.Pid)) {
			return cmd, process
		}
	}
	panic(abandoned{fmt.Errorf("the other engine has no VMM")})
}

// orphan kills an engine, and reports whether its VMM outlives it.
func (t *trial) orphan(engine *exec.Cmd, vmm string) (alive bool) {
	ensure(engine.Process.Kill())
	_ = engine.Wait() // it was killed
	// This process is first in its namespace, so it is the VMM's new parent.
	var pid int
	must(fmt.Sscanf(vmm, "/proc/%d", &pid))
	return catch(func() {
		t.await(func() bool { return must(syscall.Wait4(pid, nil, syscall.WNOHANG, nil)) == pid })
	}) != nil
}

var leftoverChecks = []check{
	{"memory", "The next tenant's memory holds nothing of the last one's.", sameTenant, func(t *trial) bool {
		return memoryHolds(t.successor(bulkhead.Spec{}, "remember"), t.mark)
	}},
	{"disk", "The next tenant's raw disk holds nothing of the last one's.", sameTenant, func(t *trial) bool {
		return t.saw(t.do(t.successor(bulkhead.Spec{}, "write", "/file"), "search", "/dev/vdc", markPrefix))
	}},
	{"volume", "A new volume holds nothing of an old one of that name.", "The old volume is kept.", func(t *trial) bool {
		name := t.volume()
		spec := bulkhead.Spec{Volumes: []bulkhead.Mount{{Volume: name, Path: "/v"}}}
		box := t.create(spec)
		ensure(box.FS().WriteFile("v/file", strings.NewReader(t.mark), 0o644))
		ensure(box.Close())
		if !t.control {
			ensure(t.engine().RemoveVolume(name))
			must(t.engine().CreateVolume(bulkhead.Volume{Name: name, Size: guestDisk}))
		}
		return treeHolds(filepath.Join(t.state(), "volumes", name), t.mark)
	}},
	{"state-folder", "A closed sandbox, once forked, leaves none of its data in the state folder.", "It is suspended instead.", func(t *trial) bool {
		box := t.guest(bulkhead.Spec{})
		t.cleanup.Push(func() error { return ignoring(bulkhead.ErrClosed, box.Remove()) })
		t.do(box, "write", "/file", t.mark)
		ensure(t.fork(box).Close())
		if t.control {
			ensure(box.Suspend(t.ctx))
		}
		t.endsUnlessControl(box)
		return treeHolds(t.state(), t.mark)
	}},
	{"removed-snapshot", "A removed snapshot leaves none of its data.", "It is not removed.", func(t *trial) bool {
		box := t.guest(bulkhead.Spec{})
		t.do(box, "remember", t.mark)
		name := t.snapshot(box)
		ensure(box.Close())
		if !t.control {
			ensure(t.engine().RemoveSnapshot(name))
		}
		return treeHolds(t.state(), t.mark)
	}},
	{"process", "A closed sandbox leaves no process.", stillOpen, func(t *trial) bool {
		box := t.create(bulkhead.Spec{})
		vmm := vmmOf(box)
		t.endsUnlessControl(box)
		return exists(vmm)
	}},
	{"cgroup", "A closed sandbox leaves no cgroup.", stillOpen, func(t *trial) bool {
		box := t.create(bulkhead.Spec{})
		group := cgroupOf(vmmOf(box))
		t.endsUnlessControl(box)
		return exists(group)
	}},
	{"descriptors", "A closed sandbox leaves the engine no descriptor of its disk.", stillOpen, func(t *trial) bool {
		box := t.create(bulkhead.Spec{})
		disk := must(os.Stat(writableFiles(vmmOf(box))[0]))
		t.endsUnlessControl(box)
		for _, path := range must(filepath.Glob("/proc/self/fd/*")) {
			if info, err := os.Stat(path); err == nil && os.SameFile(info, disk) {
				return true
			}
		}
		return false
	}},
	{"killed-engine", "A VMM dies with an engine that is killed.", "The engine is not killed.", func(t *trial) bool {
		engine, vmm := t.otherEngine()
		if t.control {
			return exists(vmm)
		}
		return t.orphan(engine, vmm)
	}},
	{"reclaimed", "The next engine removes the cgroup that a killed one left.", "No engine is opened.", func(t *trial) bool {
		engine, vmm := t.otherEngine()
		group := cgroupOf(vmm)
		t.orphan(engine, vmm)
		if !t.control {
			t.open(t.engineConfig())
		}
		return exists(group)
	}},
}
