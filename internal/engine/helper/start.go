package helper

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
)

const (
	// gatewayFiles is as many as Linux lets a process have by default.
	gatewayFiles = 1 << 20
	gatewayProcs = 32
)

func (s *server) startVMM(r *calls.Request, limits Limits) (_ started, err error) {
	h, err := s.prepared()
	if err != nil {
		return started{}, err
	}
	config := jailer.Config{
		Program: filepath.Join(s.config.AssetsDir, assets.VMM), Outlive: s.config.Durable, Files: []*os.File{h.kvm},
		Env:    []string{"GOMAXPROCS=" + strconv.Itoa(control.Procs(1, 0))},
		Limits: jailer.Limits{OpenFiles: vsock.MaxStreams + layer.MaxDeltas + 256},
	}
	if config.OwnCores, err = s.wantsOwnCores(); err != nil {
		return started{}, err
	}
	j := &jail{outlives: config.Outlive}
	if h.pool != nil {
		name := s.config.Owner + "-" + strings.ToLower(rand.Text()[:6]) + strconv.FormatUint(s.serial.Add(1), 10)
		if j.group, err = h.pool.Create(name, s.groupLimits(limits)); err != nil {
			return started{}, err
		}
		config.Cgroup = j.group.File()
	}
	if err = s.spawn(r, j, config); err == nil {
		// When the host runs out of memory, any guest goes before the engine.
		err = j.whileAlive(func() error { return os.WriteFile(j.proc("oom_score_adj"), []byte("1000"), 0) })
	}
	if errors.Is(err, errEnded) {
		err = nil // whoever waits for it learns why
	}
	return s.keep(j, err)
}

func (s *server) startGateway(r *calls.Request, _ calls.None) (started, error) {
	j := &jail{}
	return s.keep(j, s.spawn(r, j, jailer.Config{
		Program: filepath.Join(s.config.AssetsDir, assets.Gateway), SharedNetwork: true,
		Env:    []string{"GOMAXPROCS=" + strconv.Itoa(min(runtime.NumCPU(), gatewayProcs))},
		Limits: jailer.Limits{OpenFiles: gatewayFiles},
	}))
}

// keep gives a jail a handle, or after an error removes it.
func (s *server) keep(j *jail, err error) (started, error) {
	if err != nil {
		return started{}, errors.Join(err, j.release(false))
	}
	kept := started{Handle: s.jails.Add(j), PID: j.pid}
	if j.group != nil {
		kept.Group = j.group.Path()
	}
	return kept, nil
}

// spawn starts a program whose first file is a socket. The caller gets that one's other end,
// and then the program's standard error.
func (s *server) spawn(r *calls.Request, j *jail, config jailer.Config) (err error) {
	if j.id, err = jailer.AcquireID(s.config.IDs); err != nil {
		return err
	}
	config.UID, config.GID = j.id.Value(), j.id.Value()

	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	_ = unix.SetNonblock(fds[0], true) // it cannot fail on a new socket
	r.Give(os.NewFile(uintptr(fds[0]), "sandbox"))
	theirs := os.NewFile(uintptr(fds[1]), "control")
	defer theirs.Close()
	config.Files = append([]*os.File{theirs}, config.Files...)

	// The pipe's size bounds the log.
	log, stderr, err := os.Pipe()
	if err != nil {
		return err
	}
	r.Give(log)
	defer stderr.Close()
	config.Stderr = stderr

	if j.child, err = jailer.Start(config); err != nil {
		return err
	}
	return j.follow(j.child.Pid())
}

func (s *server) groupLimits(l Limits) cgroups.Limits {
	limits := cgroups.Limits{CPU: l.CPU, Memory: l.Memory, MemoryHigh: l.MemoryHigh, Pids: l.Pids}
	if l.DiskBytes != 0 || l.DiskOps != 0 {
		limits.IO = cgroups.IOLimits{Path: s.config.StateDir, ReadBytes: l.DiskBytes, WriteBytes: l.DiskBytes, ReadOps: l.DiskOps, WriteOps: l.DiskOps}
	}
	return limits
}

// wantsOwnCores asks afresh for each jail, since SMT can be turned on at any time.
func (s *server) wantsOwnCores() (bool, error) {
	if s.config.NoCoreScheduling {
		return false, nil
	}
	err := jailer.CheckCoreScheduling()
	if err != nil && !errors.Is(err, jailer.ErrNoSMT) && !errors.Is(err, jailer.ErrNoCoreScheduling) {
		return false, fmt.Errorf("ask whether this host has core scheduling: %w", err)
	}
	return err == nil, nil
}
