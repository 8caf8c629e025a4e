package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// printFields prints names and values in turn, and leaves out those with no value.
func printFields(cmd *cobra.Command, fields ...string) error {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	for pair := range slices.Chunk(fields, 2) {
		if pair[1] != "" && pair[1] != localTime(time.Time{}) {
			fmt.Fprintf(table, "%s:\t%s\n", pair[0], protocol.Printable(pair[1]))
		}
	}
	return table.Flush()
}

// gone is what inspect prints for a sandbox that has been removed.
type gone struct {
	ID     string      `json:"id"`
	State  string      `json:"state"`
	Ending *api.Ending `json:"ending"`
}

func newInspectCommand() *cobra.Command {
	return WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "inspect ID", Short: "Describe a sandbox, or say when and why it ended", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		box, err := c.Sandbox(cmd.Context(), args[0])
		if failure, ok := errors.AsType[*client.Error](err); ok && failure.Ending != nil {
			return printEnding(cmd, failure.Ending)
		} else if err != nil {
			return err
		}
		if WantsJSON(cmd) {
			return PrintJSON(cmd, box)
		}
		return printSandbox(cmd, &box)
	})
}

func printEnding(cmd *cobra.Command, e *api.Ending) error {
	if WantsJSON(cmd) {
		return PrintJSON(cmd, gone{e.Sandbox, "removed", e})
	}
	return printFields(cmd, "ID", e.Sandbox, "State", "removed", "Ended", localTime(e.Failed), "Failure", e.Failure, "Removed", localTime(e.Time), "Why", "removed "+e.Why())
}

func printSandbox(cmd *cobra.Command, b *client.Sandbox) error {
	var labels []string
	for _, name := range slices.Sorted(maps.Keys(b.Labels)) {
		labels = append(labels, name+"="+b.Labels[name])
	}
	var recovery string
	if b.Recover != 0 {
		recovery = "a checkpoint every " + b.Recover.String()
	}
	return printFields(cmd,
		"ID", b.ID, "Name", b.Name, "State", shownState(b), "Ended", localTime(b.Ended), "Failure", b.Error,
		"Template", b.Template, "Key", b.Owner, "Created", localTime(b.Created), "Deadline", localTime(b.Deadline),
		"CPUs", fmt.Sprintf("%d (%s)", b.CPUs, b.CPUModel), "Memory", imageSize(b.Memory), "Disk", imageSize(b.Disk),
		"Network", map[bool]string{true: `see "bulkhead policy"`, false: "none"}[b.Network], "Missing secrets", strings.Join(b.MissingSecrets, ", "),
		"User", b.User, "Folder", b.Dir, "Labels", strings.Join(labels, ", "),
		"Recovery", recovery, "Last checkpoint", localTime(b.Checkpointed), "Went back to", localTime(b.WentBack))
}

func shownState(b *client.Sandbox) string {
	if b.Held {
		return string(b.State) + " (held: the host's disk is full)"
	}
	return string(b.State)
}

func newConsoleCommand() *cobra.Command {
	return WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "console ID", Short: "Print the end of a sandbox's kernel console", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		text, err := c.Console(cmd.Context(), args[0])
		switch {
		case err != nil:
		case WantsJSON(cmd):
			err = PrintJSON(cmd, map[string]string{"text": text})
		default:
			_, err = fmt.Fprint(cmd.OutOrStdout(), text)
		}
		return err
	})
}

func newStatsCommand() *cobra.Command {
	return WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "stats ID", Short: "Print what a sandbox uses, and its devices' counters", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		stats, err := c.Stats(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		if WantsJSON(cmd) {
			return PrintJSON(cmd, stats)
		}
		if err := printUsage(cmd, &stats); err != nil {
			return err
		}
		fmt.Fprintln(cmd.OutOrStdout())
		return printList(cmd, stats.Devices, "DEVICE\tNOTIFICATIONS\tREQUESTS\tINTERRUPTS\tFAILURES\tLAST FAILURE", func(d client.Device) string {
			return fmt.Sprintf("%s\t%d\t%d\t%d\t%d\t%s", d.Name, d.Notifications, d.Requests, d.Interrupts, d.Failures, cmp.Or(d.LastFailure, "-"))
		})
	})
}

func printUsage(cmd *cobra.Command, stats *client.Stats) error {
	two := func(format string, a, b uint64) string {
		return fmt.Sprintf(format, imageSize(int64(a)), imageSize(int64(b)))
	}
	u := &stats.Usage
	fields := []string{
		"CPU time", u.CPU.Round(time.Millisecond).String(), "Host's memory", imageSize(int64(u.Memory)),
		"Host's disk", two("%s read, %s written", u.ReadBytes, u.WriteBytes), "Network", two("%s sent, %s received", stats.BytesSent, stats.BytesReceived),
	}
	if g := stats.Guest; g != nil {
		fields = append(fields, "Guest's memory", two("%s of %s", g.MemoryUsed, g.MemoryTotal), "Guest's disk", two("%s of %s", g.DiskUsed, g.DiskTotal))
	}
	return printFields(cmd, fields...)
}
