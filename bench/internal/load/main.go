// Command load does, in a guest, the tasks that its standard input names.
package main

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/bench/internal/work"
)

func main() {
	fmt.Fprintln(os.Stderr, work.Serve(os.Stdin, os.Stdout))
	os.Exit(1)
}
