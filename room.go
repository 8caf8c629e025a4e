package bulkhead

import (
	"cmp"
	"fmt"
	"syscall"
)

// crowded is the share of the sandboxes' memory bound at which no more are started.
const crowded = 0.8

// fullError is [ErrFull], and the errno for what is short.
type fullError struct {
	short syscall.Errno
	why   string
}

func (e *fullError) Error() string   { return ErrFull.Error() + ": " + e.why }
func (e *fullError) Unwrap() []error { return []error{ErrFull, e.short} }

// MemoryPressure says how near all sandboxes together are to [Config.MemoryLimit]. From 1
// on, creates, forks and resumes get [ErrFull], and at 1.25 the kernel kills a sandbox. To
// prevent that, suspend some, as the daemon does. It is 0 without cgroups.
func (e *Engine) MemoryPressure() float64 {
	e.hostMu.Lock()
	host := e.host
	e.hostMu.Unlock()
	if host == nil || host.Cgroups == nil {
		return 0
	}
	return host.Cgroups.MemoryShare() / crowded
}

func (e *Engine) checkMemory() error {
	if e.MemoryPressure() < 1 {
		return nil
	}
	return &fullError{syscall.ENOMEM, fmt.Sprintf("its sandboxes hold over %.0f%% of the memory that they may have", 100*crowded)}
}

// checkDisk keeps room for the sandboxes that there are to write, and to be suspended.
func (e *Engine) checkDisk() error {
	free, size, err := e.store.Space()
	if reserve := cmp.Or(e.config.DiskReserve, min(size/20, 4<<30)); err == nil && free < reserve {
		return &fullError{syscall.ENOSPC, fmt.Sprintf("its state folder has %d MiB free, and %d MiB are kept in reserve", free>>20, reserve>>20)}
	}
	return err
}

// checkRoom refuses a new sandbox on a host that is nearly full.
func (e *Engine) checkRoom() error {
	if err := e.checkDisk(); err != nil {
		return err
	}
	return e.checkMemory()
}
