package jailer

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// AcquireBlock reserves 65,536 numbers of pool for a container, against all that lock the same file, until
// lock is closed or the process ends. The zero pool is all that follows the default range.
func AcquireBlock(lockFile string, pool IDRange) (block IDRange, lock io.Closer, err error) {
	const afterDefault = defaultFirstID + defaultIDCount
	pool = cmp.Or(pool, IDRange{afterDefault, math.MaxInt32 - afterDefault})
	file, err := os.OpenFile(lockFile, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return block, nil, err
	}
	for first := int64(pool.First); first+defaultIDCount <= int64(pool.First)+int64(pool.Count); first += defaultIDCount {
		err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: first, Len: defaultIDCount})
		if err == nil {
			return IDRange{uint32(first), defaultIDCount}, file, nil
		} else if !errors.Is(err, unix.EAGAIN) {
			return block, nil, errors.Join(&os.PathError{Op: "lock", Path: lockFile, Err: err}, file.Close())
		}
	}
	return block, nil, errors.Join(fmt.Errorf("%w: each worker on a node takes %d of the %d from %d", ErrNoFreeID, defaultIDCount, pool.Count, pool.First), file.Close())
}
