// Command bulkhead-vmm runs one sandbox's machine. The engine starts it in a jail.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
//go:debug decoratemappings=0
package main

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/vmmserver"
)

func main() {
	if err := vmmserver.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-vmm:", err)
		os.Exit(1)
	}
}
