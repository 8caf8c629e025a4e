// Package boottime reads the clock that all of a host's processes share, which nobody can set, and
// which counts while the host sleeps.
package boottime

import (
	"time"

	"golang.org/x/sys/unix"
)

// Now returns the time since the host booted.
func Now() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel has this clock
	return time.Duration(now.Nano())
}
