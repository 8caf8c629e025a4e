// Command bulkhead-daemon is bulkhead with its servers in it. The command bulkhead becomes this
// program for them, so that its other commands start without their libraries.
package main

import (
	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
)

func commands() []*cobra.Command {
	return []*cobra.Command{newServeCommand(), newWorkerCommand(), newRouteCommand(), newMCPCommand(), newVerifyCommand()}
}

func main() { cli.Main(commands()...) }
