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
	f, err := openFile(path)
	if err != nil {
		return nil, err
	}
	fd := int(f.Fd())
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

// openFile is os.Open, which would spend five more system calls on trying to poll the file.
func openFile(path string) (*os.File, error) {
	fd, err := retryEINTR(func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// hold keeps a disk in the store, and with it those under it, until unlock.
func hold(path string) (*os.File, error) { return lockPath(path, unix.LOCK_SH) }

// locked runs change with the store locked, and then deletes what has lost its last user.
func (s *Store) locked(change func() error) error {
	lock, err := lockPath(s.dir, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer func() { _ = unlock(lock) }()
	defer s.collect()
	return change()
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
