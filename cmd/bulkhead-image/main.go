// Command bulkhead-image converts one image for an engine that runs as root. Its argument
// is the user that it becomes.
package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

func main() {
	if err := image.RunConverter(strings.Join(os.Args[1:], " ")); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-image:", err)
		os.Exit(1)
	}
}
