package templates

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// flock cannot be cancelled, so a wait for it polls.
const lockPoll = 10 * time.Millisecond

// lockFolder makes a folder if need be, and locks it.
func (c *Catalog) lockFolder(ctx context.Context, path string) (unlock func(), err error) {
	folder, err := c.openFolder(path)
	if err != nil {
		return nil, err
	}
	if err := waitForLock(ctx, folder); err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	return func() { _ = store.Unlock(folder) }, nil
}

func (c *Catalog) openFolder(path string) (*os.File, error) {
	defer c.store().User().Act()()
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	return os.Open(path)
}

func waitForLock(ctx context.Context, f *os.File) error {
	for {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("flock", err)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(lockPoll):
		}
	}
}

// isLocked says yes when in doubt.
func (c *Catalog) isLocked(path string) bool {
	defer c.store().User().Act()()
	f, err := os.Open(path)
	if err != nil {
		return !os.IsNotExist(err)
	}
	defer func() { _ = store.Unlock(f) }()
	return unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}
