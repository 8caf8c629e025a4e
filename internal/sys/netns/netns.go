// Package netns runs code in another network namespace, and leaves no thread there.
package netns

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Do runs f on a thread that enter has moved to another network
// namespace for just that long. What f opens stays in the namespace.
func Do(enter, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// /proc/self shows the main thread, and the runtime cannot end
			// it. Holding it here forces the work onto another.
			done <- Do(enter, f)
			runtime.UnlockOSThread()
			return
		}
		// A thread that is not back home stays locked, and so ends with this
		// goroutine. One that is back lives on, since its end would send the
		// parent-death signal to any child that it once started.
		home, err := visit(enter, f)
		if home {
			runtime.UnlockOSThread()
		}
		done <- err
	}()
	return <-done
}

// EnterNew moves the calling thread to a new namespace. It is meant for Do.
func EnterNew() error {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("make a network namespace, which needs root and room in user.max_net_namespaces: %w", err)
	}
	return nil
}

// Enter returns a function, for Do, that moves the calling thread to an open namespace.
func Enter(namespace *os.File) func() error {
	return func() error { return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)) }
}

// Current opens the calling thread's namespace.
func Current() (*os.File, error) { return os.Open("/proc/thread-self/ns/net") }

func visit(enter, f func() error) (home bool, err error) {
	origin, err := Current()
	if err != nil {
		return true, fmt.Errorf("open this thread's network namespace: %w", err)
	}
	defer origin.Close()
	if err := enter(); err != nil {
		return true, err
	}
	err = f()
	if back := Enter(origin)(); back != nil {
		return false, errors.Join(err, fmt.Errorf("leave the network namespace: %w", back))
	}
	return true, err
}
