// Command bulkhead-gateway carries the network traffic of an engine's sandboxes.
// The engine starts it in a jail.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
//go:debug decoratemappings=0
package main

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
)

func main() {
	if err := gateway.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-gateway:", err)
		os.Exit(1)
	}
}
