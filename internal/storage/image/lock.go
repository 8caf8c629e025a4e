package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// flock cannot be cancelled, so a wait that must honour a context polls.
const lockPollInterval = 10 * time.Millisecond

var errLocked = errors.New("locked by another user of the store")

// lockPath opens path and locks it with flock(2). It returns fs.ErrNotExist if,
// by the time it has the lock, path no longer names that file.
func lockPath(path string, how int) (*os.File, error) {
	// os.Open would spend five more system calls on trying to poll the file.
	fd, err := retryEINTR(func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	f := os.NewFile(uintptr(fd), path)
	if _, err := retryEINTR(func() (int, error) { return 0, unix.Flock(fd, how) }); err != nil {
		f.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errLocked
		}
		return nil, &fs.PathError{Op: "flock", Path: path, Err: err}
	}
	held, heldErr := f.Stat()
	named, err := os.Stat(path)
	if err = errors.Join(heldErr, err); err == nil && !os.SameFile(held, named) {
		err = &fs.PathError{Op: "flock", Path: path, Err: fs.ErrNotExist}
	}
	if err != nil {
		_ = unlock(f)
		return nil, err
	}
	return f, nil
}

func tryLock(path string) (*os.File, error) { return lockPath(path, unix.LOCK_EX|unix.LOCK_NB) }

// unlock releases f's lock and closes it. Closing alone would leave the lock with
// any child that this process has forked and that has not yet called exec.
func unlock(f *os.File) error {
	if conn, err := f.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { _ = unix.Flock(int(fd), unix.LOCK_UN) })
	}
	return f.Close()
}

func retryEINTR(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
