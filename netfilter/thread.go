package netfilter

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// inNewNamespace runs f on a thread that is in a new network namespace for
// just that long. What f opens stays in the namespace.
func inNewNamespace(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// /proc/self shows the main thread, and the runtime cannot end
			// it. Holding it here forces the work onto another.
			done <- inNewNamespace(f)
			runtime.UnlockOSThread()
			return
		}
		// A thread that is not back home stays locked, and so ends with this
		// goroutine. One that is back lives on, since its end would send the
		// parent-death signal to any child that it once started.
		home, err := visitNewNamespace(f)
		if home {
			runtime.UnlockOSThread()
		}
		done <- err
	}()
	return <-done
}

func visitNewNamespace(f func() error) (home bool, err error) {
	origin, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return true, fmt.Errorf("open this thread's network namespace: %w", err)
	}
	defer origin.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return true, fmt.Errorf("make a network namespace, which needs root and room in user.max_net_namespaces: %w", err)
	}
	err = f()
	if back := unix.Setns(int(origin.Fd()), unix.CLONE_NEWNET); back != nil {
		return false, errors.Join(err, fmt.Errorf("leave the new network namespace: %w", back))
	}
	return true, err
}
