// Command rmdir removes empty folders.
package main

import (
	"flag"
	"fmt"
	"os"
	"syscall"
)

func main() {
	if flag.Parse(); flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: rmdir DIR...")
		os.Exit(2)
	}
	status := 0
	for _, dir := range flag.Args() {
		if err := syscall.Rmdir(dir); err != nil {
			fmt.Fprintf(os.Stderr, "rmdir: %s: %v\n", dir, err)
			status = 1
		}
	}
	os.Exit(status)
}
