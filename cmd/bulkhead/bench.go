package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/bench"
)

func newBenchCommand() *cobra.Command {
	var options bench.Options
	var only string
	var benchstat bool
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure speed and memory on this host",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if options.Samples < 1 || benchstat && wantsJSON(cmd) {
				return errors.New("take at least one sample, and choose one of --json and --benchstat")
			}
			if options.Only, err = regexp.Compile(only); err != nil {
				return fmt.Errorf("--only: %w", err)
			}
			if options.Config, err = engineConfig(cmd); err != nil {
				return err
			}
			// bulkhead-emulate sets these.
			if os.Getenv("BULKHEAD_CLOCK") == "instruction" {
				options.Clock = "instruction clock of the emulated host (1 ns for each instruction; not hardware)"
			} else if os.Getenv("BULKHEAD_EMULATED") != "" {
				options.Clock = "wall clock of the emulated host (not hardware)"
			}
			options.Progress = cmd.ErrOrStderr()
			report, err := bench.Run(cmd.Context(), options)
			switch {
			case err != nil:
				return err
			case wantsJSON(cmd):
				return printJSON(cmd, report)
			case benchstat:
				return report.WriteBenchstat(cmd.OutOrStdout())
			}
			return report.WriteTable(cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&only, "only", "", "run the groups that this `regexp` matches: "+strings.Join(bench.Groups(), ", "))
	cmd.Flags().IntVar(&options.Samples, "samples", 10, "the `number` of samples of each figure")
	cmd.Flags().BoolVar(&benchstat, "benchstat", false, "print Go's benchmark format")
	return withJSONFlag(cmd)
}
