// Command load does, in a guest, the tasks that its standard input names.
package main

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/bench/internal/work"
)

func main() {
	if err := work.Serve(os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
