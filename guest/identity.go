package guest

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// identity is what the agent renews in each copy of the guest. It holds the devices
// open, so that nothing the workload does to the root can get in the way.
type identity struct {
	random     int
	generation generation

	mu       sync.Mutex
	hostname string
	ca       string

	switching sync.Mutex
	latest    uint64 // the order of the last freeze or thaw
}

// freezeOrThaw serves the request that came on the order-th connection. One that
// the engine gave up on can get here after its successor, and must not undo it.
func (a *agent) freezeOrThaw(r *protocol.Request, order uint64) error {
	id := a.identity
	id.switching.Lock()
	defer id.switching.Unlock()
	if order < id.latest {
		return errors.New("a later request has overtaken this one")
	}
	id.latest = order
	if r.Op == protocol.OpFreeze {
		return a.workload.freeze()
	}
	if err := id.assume(r.Identity); err != nil {
		return err
	}
	if err := a.volumes.mount(r.Volumes); err != nil {
		return err
	}
	return a.workload.thaw()
}

func newIdentity(setup *protocol.Setup) (_ *identity, err error) {
	id := &identity{hostname: setup.Identity.Hostname}
	if id.random, err = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, fmt.Errorf("open /dev/urandom: %w", err)
	}
	if id.generation, err = newGeneration(); err != nil {
		return nil, err
	}
	if err := errors.Join(unlessFull(writeNames(id.hostname, setup.Network)), unix.Sethostname([]byte(id.hostname))); err != nil {
		return nil, fmt.Errorf("set the host name: %w", err)
	}
	return id, id.assume(&setup.Identity)
}

// assume does nothing if to is nil.
func (id *identity) assume(to *protocol.Identity) error {
	if to == nil {
		return nil
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	if now := unix.NsecToTimespec(to.UnixNano); to.UnixNano != 0 {
		if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
			return fmt.Errorf("set the clock: %w", err)
		}
	}
	if err := reseed(id.random, to.Seed); err != nil {
		return fmt.Errorf("reseed the kernel's generator: %w", err)
	}
	if err := id.generation.advance(); err != nil {
		return err
	}
	if to.Hostname != id.hostname {
		if err := renameHost(id.hostname, to.Hostname); err != nil {
			return fmt.Errorf("set the host name: %w", err)
		}
		id.hostname = to.Hostname
	}
	if to.CA != id.ca && to.CA != "" {
		if err := errors.Join(installTrust(to.CA), offerTrust(to.CA, id.ca == "")); err != nil {
			return fmt.Errorf("install the gateway's certificate: %w", err)
		}
		id.ca = to.CA
	}
	return nil
}
