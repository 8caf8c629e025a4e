package netfilter

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// inNamespace runs f on a thread that enter has moved to another network
// namespace for just that long. What f opens stays in the namespace.
func inNamespace(enter, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// /proc/self shows the main thread, and the runtime cannot end
			// it. Holding it here forces the work onto another.
			done <- inNamespace(enter, f)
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

func enterNewNamespace() error {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("make a network namespace, which needs root and room in user.max_net_namespaces: %w", err)
	}
	return nil
}

func visit(enter, f func() error) (home bool, err error) {
	origin, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return true, fmt.Errorf("open this thread's network namespace: %w", err)
	}
	defer origin.Close()
	if err := enter(); err != nil {
		return true, err
	}
	err = f()
	if back := unix.Setns(int(origin.Fd()), unix.CLONE_NEWNET); back != nil {
		return false, errors.Join(err, fmt.Errorf("leave the network namespace: %w", back))
	}
	return true, err
}
