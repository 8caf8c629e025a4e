// Command bulkhead-builder does a build's work on files, inside its sandboxes.
package main

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/guest/builder"
)

func main() {
	if err := builder.Main(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
