package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/client"
)

func newConsoleCommand() *cobra.Command {
	return withDaemon(&cobra.Command{
		Use: "console ID", Short: "Print the end of a sandbox's kernel console", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}, func(cmd *cobra.Command, c *client.Client, args []string) error {
		text, err := c.Console(cmd.Context(), args[0])
		if err == nil {
			_, err = fmt.Fprint(cmd.OutOrStdout(), text)
		}
		return err
	})
}

func newStatsCommand() *cobra.Command {
	return withDaemon(withJSONFlag(&cobra.Command{
		Use: "stats ID", Short: "Print the counters of a sandbox's devices", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		stats, err := c.Stats(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		if wantsJSON(cmd) {
			return printJSON(cmd, stats)
		}
		return printList(cmd, stats.Devices, "DEVICE\tNOTIFICATIONS\tREQUESTS\tINTERRUPTS\tFAILURES\tLAST FAILURE", func(d client.Device) string {
			return fmt.Sprintf("%s\t%d\t%d\t%d\t%d\t%s", d.Name, d.Notifications, d.Requests, d.Interrupts, d.Failures, cmp.Or(d.LastFailure, "-"))
		})
	})
}
