package helper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/egress/link"
	"github.com/bulkhead-vm/bulkhead/internal/engine/hostcheck"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keyfile"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/vmm"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

type server struct {
	config Config
	jails  calls.Handles[*jail]
	links  link.Server
	serial atomic.Uint64

	mu   sync.Mutex
	host *host // once prepared
}

// host is what jails for VMMs are made with.
type host struct {
	kvm    *os.File
	system *kvm.System
	pool   *cgroups.Parent // nil without cgroups
}

func newServer(config Config) *server { return &server{config: config} }

func (s *server) table() calls.Table {
	table := calls.Table{}
	s.links.Register(table)
	prepare.Handle(table, func(*calls.Request, calls.None) (string, error) {
		h, err := s.prepared()
		if err != nil || h.pool == nil {
			return "", err
		}
		return h.pool.Dir(), nil
	})
	describeCPU.Handle(table, s.describeCPU)
	memoryShare.Handle(table, s.memoryShare)
	startVMM.Handle(table, s.startVMM)
	startGateway.Handle(table, s.startGateway)
	adoptVMM.Handle(table, s.adopt)
	reclaim.Handle(table, s.reclaim)

	tune.Handle(table, s.tune)
	handleWith(s, table, pagemap, (*jail).givePagemap)
	handleWith(s, table, usage, (*jail).usage)
	handleWith(s, table, kill, func(j *jail, _ *calls.Request) (calls.None, error) { return calls.None{}, j.kill() })
	handleWith(s, table, wait, (*jail).wait)
	release.Handle(table, func(_ *calls.Request, r releasing) (none calls.None, err error) {
		j, err := s.jails.Remove(r.Handle)
		if err != nil {
			return none, err
		}
		return none, j.release(r.Leave)
	})

	findLogin.Handle(table, func(r *calls.Request, repository string) (login.Credentials, error) {
		return login.Find(r.Context, repository)
	})
	remoteKey.Handle(table, s.remoteKey)
	goingDown.Handle(table, askSystemd)
	return table
}

func handleWith[Out any](s *server, table calls.Table, m calls.Method[calls.Handle, Out], f func(*jail, *calls.Request) (Out, error)) {
	m.Handle(table, func(r *calls.Request, handle calls.Handle) (out Out, err error) {
		j, err := s.jails.Get(handle)
		if err != nil {
			return out, err
		}
		return f(j, r)
	})
}

// prepared tries again after a failure, since the host may have been mended.
func (s *server) prepared() (*host, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.host != nil {
		return s.host, nil
	}
	if err := hostcheck.Fit(s.config.AssetsDir); err != nil {
		return nil, err
	}
	h, err := s.openHost()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", api.ErrHost, err)
	}
	s.host = h
	return h, nil
}

func (s *server) openHost() (h *host, err error) {
	h = &host{}
	if !s.config.NoCgroups {
		if h.pool, err = cgroups.Open(s.config.CgroupParent); err == nil {
			err = h.pool.BoundMemory(s.config.MemoryLimit)
		}
		if err != nil {
			return nil, fmt.Errorf("%w; %s", err, hostcheck.WithoutCgroups)
		}
	}
	if h.kvm, err = os.OpenFile("/dev/kvm", os.O_RDWR, 0); err != nil {
		return nil, err
	}
	if h.system, err = kvm.NewSystem(h.kvm); err == nil {
		err = vmm.CheckKVM(h.system)
	}
	if err != nil {
		return nil, errors.Join(err, h.kvm.Close())
	}
	return h, nil
}

// preparedNow returns nil if nothing has needed the host yet.
func (s *server) preparedNow() *host {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.host
}

func (s *server) describeCPU(_ *calls.Request, model vmm.Model) (string, error) {
	if !slices.Contains(vmm.Models(), model) {
		return "", fmt.Errorf("%w CPU model %.40q", api.ErrInvalid, model)
	}
	h, err := s.prepared()
	if err != nil {
		return "", err
	}
	cpu, err := vmm.OfferedCPU(h.system, model)
	return cpu.Identity, err
}

func (s *server) memoryShare(*calls.Request, calls.None) (float64, error) {
	if h := s.preparedNow(); h != nil && h.pool != nil {
		return h.pool.MemoryShare(), nil
	}
	return 0, nil
}

func (s *server) remoteKey(_ *calls.Request, create bool) ([]byte, error) {
	if s.config.RemoteKeyFile == "" {
		return nil, api.ErrNoRemote
	}
	file := keyfile.File{Path: s.config.RemoteKeyFile}
	if create {
		return file.Make()
	}
	return file.Read()
}

// askSystemd needs root: any other user goes through D-Bus, which a shutdown may have stopped.
func askSystemd(r *calls.Request, _ calls.None) (stopping bool, err error) {
	if os.Getenv("INVOCATION_ID") == "" {
		return false, nil // systemd did not start this
	}
	ctx, cancel := context.WithTimeout(r.Context, time.Minute)
	defer cancel()
	state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output() // it fails for any state but one
	return strings.TrimSpace(string(state)) == "stopping", nil
}

// close frees the links for the next helper, and so must first end the gateway.
func (s *server) close() (err error) {
	for handle := range s.jails.All() {
		if j, taken := s.jails.Remove(handle); taken == nil {
			err = errors.Join(err, j.release(j.outlives))
		}
	}
	s.links.Close()
	if h := s.preparedNow(); h != nil {
		err = errors.Join(err, h.kvm.Close())
	}
	return err
}
