// Command bulkhead-helper is the part of "bulkhead serve" that stays root.
package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
)

func main() {
	if err := helper.Run(strings.Join(os.Args[1:], " ")); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-helper:", err)
		os.Exit(1)
	}
}
