// Command runtests runs Bulkhead's tests as one pool of jobs: on this machine, on its
// KVM if that is usable, and on emulated hosts. scripts/test.sh starts it at the top of
// the clone, and docs/emulated-host.md describes it.
//
//	runtests [full] KIND...    unit, emulate, host, lives or hosts
//	runtests worker            what it runs as root on each host
//
// It trusts the clone, whose tests it runs as root.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
)

func main() {
	var err error
	if slices.Equal(os.Args[1:], []string{workerArg}) {
		err = work(os.Stdin, os.Stdout, beatEvery)
	} else {
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
		err = run(ctx, os.Args[1:])
		stop()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "runtests:", err)
		os.Exit(1)
	}
}
