package cli

import (
	"encoding/json"
	"fmt"
	"text/tabwriter"

	"github.com/spf13/cobra"
)

// WithJSONFlag adds --json.
func WithJSONFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().Bool("json", false, "print JSON")
	return cmd
}

// WantsJSON reads --json.
func WantsJSON(cmd *cobra.Command) bool {
	asJSON, _ := cmd.Flags().GetBool("json")
	return asJSON
}

// PrintJSON prints value, indented.
func PrintJSON(cmd *cobra.Command, value any) error {
	out := json.NewEncoder(cmd.OutOrStdout())
	out.SetIndent("", "  ")
	return out.Encode(value)
}

// printList prints items as JSON if --json is set, and otherwise as a table whose
// heading and rows have tabs between their cells.
func printList[T any](cmd *cobra.Command, items []T, heading string, row func(T) string) error {
	if WantsJSON(cmd) {
		return PrintJSON(cmd, append([]T{}, items...))
	}
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, heading)
	for _, item := range items {
		fmt.Fprintln(table, row(item))
	}
	return table.Flush()
}

// group makes a command that only holds others. Without Args and RunE, cobra
// answers a mistyped subcommand with help and status 0.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

func imageSize(n int64) string {
	size, units := float64(n)/1024, "KMGT"
	for size >= 1024 && len(units) > 1 {
		size, units = size/1024, units[1:]
	}
	return fmt.Sprintf("%.1f %ciB", size, units[0])
}
