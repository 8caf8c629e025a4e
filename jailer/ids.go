package jailer

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// IDRange is a range of numbers for jails to use as user and group. No account
// or file on the host should have any of them. The zero value is the 65,536
// numbers from 1,900,000,000.
type IDRange struct {
	First, Count uint32
}

const (
	defaultFirstID = 1_900_000_000
	defaultIDCount = 1 << 16
	overflowID     = 65534 // "nobody", as which the kernel shows any unmapped user

	// idLockFile is always empty. A lock on its byte n reserves the number n.
	idLockFile = "/run/bulkhead-ids.lock"
)

// ErrNoFreeID is the cause when every number of a range is in use.
var ErrNoFreeID = errors.New("no user id is free")

// Contains reports whether id lies in the range.
func (r IDRange) Contains(id uint32) bool {
	r = cmp.Or(r, IDRange{defaultFirstID, defaultIDCount})
	return id >= r.First && id-r.First < r.Count
}

// ID is a number reserved for one jail.
type ID struct {
	value uint32
	lock  *os.File
}

// Value returns the number, to be used as both user and group.
func (id *ID) Value() uint32 { return id.value }

// Close gives the number back, as the end of the calling process does. It is
// not given out again while any process still runs as that user.
func (id *ID) Close() error {
	if err := id.lock.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

// AcquireID reserves a number of r. That holds against every process that shares
// the caller's /run, whatever range it uses. Containers that have a /run each
// need ranges that do not overlap.
func AcquireID(r IDRange) (*ID, error) {
	id, err := acquireID(idLockFile, r)
	if err != nil {
		return nil, &StepError{"reserve a user id", err}
	}
	return id, nil
}

func acquireID(lockFile string, r IDRange) (*ID, error) {
	if r == (IDRange{}) {
		r = IDRange{defaultFirstID, defaultIDCount}
	}
	first, last := uint64(r.First), uint64(r.First)+uint64(r.Count)-1
	switch {
	case r.Count == 0:
		return nil, fmt.Errorf("the range from %d is empty; give it a count", first)
	case first == 0:
		return nil, fmt.Errorf("the range 0 to %d includes root; start it higher", last)
	case first <= overflowID && overflowID <= last:
		return nil, fmt.Errorf("the range %d to %d includes nobody (%d); move it", first, last, overflowID)
	case last > math.MaxInt32:
		return nil, fmt.Errorf("the range %d to %d must end by %d", first, last, math.MaxInt32)
	}
	// The lock belongs to the open file, not to the process, so two in one
	// process exclude each other too.
	fd, err := unix.Open(lockFile, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: lockFile, Err: err}
	}
	// A scattered start finds a free number at once however many are taken.
	start := uint64(time.Now().UnixNano()) * 0x9e3779b97f4a7c15 >> 32
	for i := range uint64(r.Count) {
		n := uint32(first + (start+i)%uint64(r.Count))
		var ok bool
		if ok, err = reserve(fd, n); ok {
			return &ID{n, os.NewFile(uintptr(fd), lockFile)}, nil
		}
		if err != nil {
			break
		}
	}
	_ = unix.Close(fd)
	if err == nil {
		err = fmt.Errorf("%w from %d to %d; stop some sandboxes or widen the range", ErrNoFreeID, first, last)
	}
	return nil, err
}

func reserve(fd int, n uint32) (bool, error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart, Start: int64(n), Len: 1}
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &lock); err != nil {
		if errors.Is(err, unix.EAGAIN) {
			return false, nil
		}
		return false, err
	}
	// A holder that crashed lost its lock before its jail died. Asking for a
	// user's priority is a cheap way to learn whether it has any process left.
	_, err := unix.Getpriority(unix.PRIO_USER, int(n))
	if errors.Is(err, unix.ESRCH) {
		return true, nil
	}
	lock.Type = unix.F_UNLCK
	return false, errors.Join(err, unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &lock))
}
