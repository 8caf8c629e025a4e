package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

// Delegated has a line of help for each command that is in bulkhead-daemon.
var Delegated = map[string]string{
	"serve":  "Run the daemon, whose API the E2B SDKs speak",
	"worker": "Run the daemon as a worker of a fleet, in a pod",
	"route":  "Run a router, the one endpoint of a fleet, in a pod",
	"mcp":    "Give a model sandboxes, over the Model Context Protocol",
	"verify": "Check that sandboxes are contained on this host",
}

// addDelegated adds a stand-in for each, for the help and for completion.
func addDelegated(root *cobra.Command) {
	for name, short := range Delegated {
		root.AddCommand(&cobra.Command{Use: name, Short: short, Run: func(*cobra.Command, []string) {}})
	}
}

// delegate becomes bulkhead-daemon, if args are for one of its commands, its help or its completion.
func delegate(root *cobra.Command, args []string) error {
	if len(args) > 0 && slices.Contains([]string{"help", cobra.ShellCompRequestCmd, cobra.ShellCompNoDescRequestCmd}, args[0]) {
		args = args[1:]
	}
	cmd, _, _ := root.Find(args) // Execute reports what is wrong with them
	if cmd == nil || cmd.Parent() != root || Delegated[cmd.Name()] == "" {
		return nil
	}
	program := filepath.Join(assetsDir(), assets.Daemon)
	err := syscall.Exec(program, os.Args, os.Environ())
	return fmt.Errorf("run %s, which is installed with Bulkhead: %w", program, err)
}
