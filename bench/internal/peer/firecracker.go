package peer

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const (
	apiSocket   = "api"
	vsockSocket = "vsock"
	configFile  = "config.json"
)

// Firecracker runs with its default seccomp filters, and boots from a file of
// settings with no API server, which is its quickest way.
type Firecracker struct {
	// Program is an absolute path. So is Jailer, which is optional.
	Program, Jailer string
	// IDs is where a jail's user comes from.
	IDs jailer.IDRange
	// NoPVEOI hides the paravirtual end of interrupt, as Bulkhead does.
	NoPVEOI bool
}

type object = map[string]any

// Name implements VMM.
func (f *Firecracker) Name() string {
	if f.Jailer != "" {
		return "firecracker-jailed"
	}
	return "firecracker"
}

// Version implements VMM.
func (f *Firecracker) Version(ctx context.Context) (string, error) { return firstLine(ctx, f.Program) }

// folder is the root that the jailer would choose.
func (f *Firecracker) folder(base string) string {
	return filepath.Join(base, filepath.Base(f.Program), filepath.Base(base), "root")
}

func (f *Firecracker) stage(g *Guest) (setup acceptor, err error) {
	var owned []string
	if g.From == nil {
		name := vsockSocket + "_" + strconv.Itoa(protocol.SetupPort)
		listener, err := net.Listen("unix", g.path(name))
		if err != nil {
			return nil, err
		}
		g.cleanup.Push(func() error { _ = listener.Close(); return nil }) // it may be closed already
		setup = func(ctx context.Context) (io.ReadWriteCloser, error) {
			defer closeAtEnd(ctx, listener)()
			return listener.Accept()
		}
		config, err := json.Marshal(f.config(g))
		if err := errors.Join(err, os.WriteFile(g.path(configFile), config, 0o644)); err != nil {
			return nil, err
		}
		owned = []string{name, configFile}
	}
	if f.Jailer == "" {
		return setup, nil
	}
	id, err := jailer.AcquireID(f.IDs)
	if err != nil {
		return nil, err
	}
	g.cleanup.Close(id)
	g.cleanup.Push(func() error {
		if err := os.Remove(filepath.Join("/sys/fs/cgroup", cgroupOf(g))); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		_ = os.Remove(filepath.Join("/sys/fs/cgroup", jailerCgroup)) // unless another guest is in it
		return nil
	})
	g.user = int(id.Value())
	if g.Link != nil {
		err = g.Link.give(g.user)
	}
	for _, name := range append(owned, diskFile) {
		err = errors.Join(err, os.Chown(g.path(name), g.user, g.user))
	}
	return setup, err
}

func cgroupOf(g *Guest) string { return filepath.Join(jailerCgroup, filepath.Base(g.base)) }

// jailerCgroup holds the cgroup of each jail.
const jailerCgroup = "bulkhead-bench"

func (f *Firecracker) config(g *Guest) object {
	var drives []object
	for i, name := range []string{agentFile, rootFile, diskFile} {
		drives = append(drives, object{"drive_id": fmt.Sprint("disk", i), "path_on_host": name, "is_root_device": false, "is_read_only": name != diskFile})
	}
	config := object{
		"boot-source":    object{"kernel_image_path": kernelFile, "boot_args": "reboot=k nomodule " + kernelArguments},
		"machine-config": object{"vcpu_count": 1, "mem_size_mib": g.Memory >> 20, "track_dirty_pages": g.ToCheckpoint},
		"drives":         drives,
		"vsock":          object{"guest_cid": 3, "uds_path": vsockSocket},
		"entropy":        object{},
		"balloon":        object{"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true},
	}
	if g.Link != nil {
		config["network-interfaces"] = []object{{"iface_id": "eth0", "host_dev_name": tapName, "guest_mac": netfilter.GuestMAC}}
	}
	if f.NoPVEOI {
		config["cpu-config"] = object{"cpuid_modifiers": []object{{
			"leaf": "0x40000001", "subleaf": "0x0", "flags": 0,
			"modifiers": []object{{"register": "eax", "bitmap": "0b" + strings.Repeat("x", 25) + "0xxxxxx"}},
		}}}
	}
	return config
}

func (f *Firecracker) start(ctx context.Context, g *Guest) error {
	args := []string{"--api-sock", apiSocket}
	if g.From == nil && !g.ToSave && !g.ToCheckpoint {
		args = []string{"--no-api"}
	}
	if g.From == nil {
		args = append(args, "--config-file", configFile)
	}
	cmd := exec.Command(f.Program, append(args, "--level", "Warn")...)
	if user := strconv.Itoa(g.user); f.Jailer != "" {
		cmd = exec.Command(f.Jailer, append([]string{
			"--id", filepath.Base(g.base), "--exec-file", f.Program, "--uid", user, "--gid", user, "--chroot-base-dir", g.base,
			"--cgroup-version", "2", "--parent-cgroup", jailerCgroup, "--cgroup", "pids.max=64", "--",
		}, cmd.Args[1:]...)...)
	}
	if err := g.launch(cmd); err != nil || g.From == nil {
		return err
	}
	return f.call(ctx, g, http.MethodPut, "/snapshot/load", object{
		"snapshot_path": stateFile, "mem_backend": object{"backend_type": "File", "backend_path": memoryFile}, "resume_vm": true,
	})
}

func (f *Firecracker) save(ctx context.Context, g *Guest) error {
	if err := f.call(ctx, g, http.MethodPatch, "/vm", object{"state": "Paused"}); err != nil {
		return err
	}
	request := object{"snapshot_path": stateFile, "mem_file_path": memoryFile}
	if g.ToCheckpoint {
		request["snapshot_type"] = "Diff"
	}
	return f.call(ctx, g, http.MethodPut, "/snapshot/create", request)
}

// IsJailed reports whether vmm sees only its guest's folder.
func IsJailed(vmm VMM) bool {
	f, ok := vmm.(*Firecracker)
	return ok && f.Jailer != ""
}

// CanCheckpoint reports whether vmm's guests have Checkpoint.
func CanCheckpoint(vmm VMM) bool {
	_, ok := vmm.(*Firecracker)
	return ok
}

// Checkpoint saves the pages that have changed since the last one, and lets the guest go on.
// Its streams are cut.
func (g *Guest) Checkpoint(ctx context.Context) error {
	f, ok := g.vmm.(*Firecracker)
	if !ok {
		return errors.ErrUnsupported
	}
	if err := f.save(ctx, g); err != nil {
		return err
	}
	return f.call(ctx, g, http.MethodPatch, "/vm", object{"state": "Resumed"})
}

func (f *Firecracker) call(ctx context.Context, g *Guest, method, path string, body object) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	request, err := http.NewRequest(method, "http://localhost"+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	var conn net.Conn
	if err := g.retry(ctx, func() (err error) { conn, err = g.dialUnix(apiSocket); return err }); err != nil {
		return err
	}
	defer conn.Close()
	defer closeAtEnd(ctx, conn)()
	if err := request.Write(conn); err != nil {
		return orCause(ctx, err)
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), request)
	if err != nil {
		return orCause(ctx, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNoContent {
		complaint, _ := io.ReadAll(io.LimitReader(response.Body, 1000))
		return fmt.Errorf("%s %s: %s: %q", method, path, response.Status, complaint)
	}
	return nil
}

// dial tries again, since a restored guest resets its streams as it wakes.
func (f *Firecracker) dial(ctx context.Context, g *Guest) (stream io.ReadWriteCloser, err error) {
	err = g.retry(ctx, func() error {
		conn, err := g.dialUnix(vsockSocket)
		if err != nil {
			return err
		}
		defer closeAtEnd(ctx, conn)()
		// The agent says nothing until it is asked, so this reads no further than the line.
		if _, err = fmt.Fprintf(conn, "CONNECT %d\n", protocol.AgentPort); err == nil {
			_, err = bufio.NewReaderSize(conn, 32).ReadString('\n')
		}
		stream = conn
		if err != nil {
			_ = conn.Close()
		}
		return err
	})
	return stream, err
}
