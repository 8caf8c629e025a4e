// Command bulkhead-guest is the first process of every sandbox.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/guest"
)

func main() {
	if err := guest.Main(); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-guest:", err)
		os.Exit(1)
	}
}
