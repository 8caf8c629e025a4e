// Command bulkhead-emulate runs a command on an emulated host with a working
// KVM, for trying and testing Bulkhead without hardware virtualisation.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/emulate"
)

func main() {
	if emulate.IsInit() {
		emulate.Init()
	}
	opts, err := emulate.ParseArgs(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		fmt.Print(emulate.Usage)
		return
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "bulkhead-emulate: %v; see --help\n", err)
		os.Exit(emulate.StatusFailed)
	}
	status, err := emulate.Run(opts)
	if err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-emulate:", err)
	}
	os.Exit(status)
}
