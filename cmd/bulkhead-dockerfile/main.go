// Command bulkhead-dockerfile parses one Dockerfile for an engine, over its standard input
// and output. Its argument, if it has one, is the user that it becomes.
package main

import (
	"fmt"
	"os"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/planner"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-dockerfile:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	for resource, most := range map[int]uint64{unix.RLIMIT_DATA: plan.MaxMemory, unix.RLIMIT_CPU: plan.MaxSeconds} {
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: most, Max: most}); err != nil {
			return os.NewSyscallError("setrlimit", err)
		}
	}
	// Garbage must not be what passes the limit.
	debug.SetMemoryLimit(plan.MaxMemory / 2)
	if len(args) > 0 {
		nobody, err := account.Lookup(args[0])
		if err != nil {
			return err
		}
		if err := nobody.Become(); err != nil {
			return err
		}
	}
	return planner.Serve(os.Stdin, os.Stdout)
}
