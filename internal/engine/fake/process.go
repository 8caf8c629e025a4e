package fake

import (
	"context"
	"errors"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// StartVMM implements [helper.Jails].
func (h *Host) StartVMM(helper.Limits) (_ helper.Process, socket, log *os.File, err error) {
	if err := h.step("jail.start", nil); err != nil {
		return nil, nil, nil, err
	}
	if log, err = silentLog(); err != nil {
		return nil, nil, nil, err
	}
	socket, theirs, err := socketPair()
	if err != nil {
		return nil, nil, nil, errors.Join(err, log.Close())
	}
	v := &VMM{host: h, files: control.Files{}, ended: make(chan struct{})}
	v.life, v.die = context.WithCancel(context.Background())
	v.changed = sync.NewCond(&v.mu)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastPID++
	v.pid, h.vmms[h.lastPID] = h.lastPID, v
	go v.run(theirs)
	return v.hold(), socket, log, nil
}

// AdoptVMM implements [helper.Jails].
func (h *Host) AdoptVMM(pid int, _ string) (helper.Process, error) {
	if err := h.step("jail.adopt", nil); err != nil {
		return nil, err
	}
	v := h.VMM(pid)
	if v == nil {
		return nil, api.ErrNotFound
	}
	return v.hold(), nil
}

// process is one engine's hold on a VMM.
type process struct {
	*VMM
	left  chan struct{}
	leave func()
}

func (v *VMM) hold() *process {
	v.held.Store(true)
	p := &process{VMM: v, left: make(chan struct{})}
	p.leave = sync.OnceFunc(func() { close(p.left) })
	return p
}

func (v *VMM) group() string { return "jail-" + strconv.Itoa(v.pid) }

func (p *process) PID() int               { return p.pid }
func (p *process) Group() string          { return "/fake/" + p.group() }
func (p *process) CPUTime() time.Duration { return time.Duration(p.cpuTime.Load()) }

func (p *process) Usage() (cgroups.Usage, error) { return cgroups.Usage{CPU: p.CPUTime()}, nil }

func (p *process) Tune(helper.Tuning) error { return p.host.step("jail.tune", p.VMM) }

func (p *process) Pagemap() (*os.File, error) {
	if err := p.host.step("jail.pagemap", p.VMM); err != nil {
		return nil, err
	}
	return os.Open(os.DevNull)
}

func (p *process) Kill() error {
	p.die()
	return nil
}

func (p *process) Wait() (jailer.Exit, error) {
	select {
	case <-p.ended:
		return jailer.Exit{Signal: unix.SIGKILL}, nil
	case <-p.left:
		return jailer.Exit{}, os.ErrClosed
	}
}

func (p *process) Close() error {
	p.end()
	return nil
}

func (p *process) Leave() error {
	p.held.Store(false)
	p.leave()
	return nil
}
