package cli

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
	var from []string
	var benchstat, html bool
	cmd := WithJSONFlag(&cobra.Command{
		Use:   "bench",
		Short: "Measure speed and memory on this host, beside other VMMs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			var report *bench.Report
			if from != nil {
				report, err = poolReports(from)
			} else {
				report, err = measure(cmd, options, only)
			}
			switch {
			case report == nil:
				return err
			case WantsJSON(cmd):
				return errors.Join(err, PrintJSON(cmd, report))
			case benchstat:
				return errors.Join(err, report.WriteBenchstat(cmd.OutOrStdout()))
			case html:
				return errors.Join(err, report.WriteHTML(cmd.OutOrStdout()))
			}
			return errors.Join(err, report.WriteTable(cmd.OutOrStdout()))
		},
	})
	flags := cmd.Flags()
	flags.StringVar(&only, "only", "", "run the groups that this `regexp` matches: "+strings.Join(bench.Groups(), ", "))
	flags.IntVar(&options.Samples, "samples", 10, "the `number` of samples of each figure")
	flags.IntVar(&options.Crowd, "crowd", 200, "the `number` of sandboxes that the group density keeps alive")
	flags.IntVar(&options.Heap, "heap", 128, "the `MiB` that the guest of the group stall writes to")
	flags.IntVar(&options.Retries, "retries", 0, "the `number` of times that a group may start again after a failure")
	flags.StringVar(&options.Firecracker, "firecracker", "", "measure this `program` too")
	flags.StringVar(&options.FirecrackerJailer, "firecracker-jailer", "", "and again under this `program`")
	flags.StringVar(&options.Python, "python", "", "a root disk or an `image` that has python3")
	flags.StringVar(&options.Node, "node", "", "a root disk or an `image` that has node")
	flags.StringVar(&options.Interpreter, "interpreter", "", "a `template` of the code interpreter")
	flags.StringArrayVar(&from, "from", nil, "measure nothing, and print this JSON `file`; several are pooled")
	flags.BoolVar(&benchstat, "benchstat", false, "print Go's benchmark format")
	flags.BoolVar(&html, "html", false, "print a page with plots")
	cmd.MarkFlagsMutuallyExclusive("json", "benchstat", "html")
	for _, name := range []string{"only", "samples", "crowd", "heap", "retries", "firecracker", "firecracker-jailer", "python", "node", "interpreter"} {
		cmd.MarkFlagsMutuallyExclusive("from", name)
	}
	return cmd
}

func measure(cmd *cobra.Command, options bench.Options, only string) (_ *bench.Report, err error) {
	if options.Samples == 0 || options.Crowd == 0 || options.Heap == 0 {
		return nil, errors.New("--samples, --crowd and --heap cannot be 0")
	}
	if options.Only, err = regexp.Compile(only); err != nil {
		return nil, fmt.Errorf("--only: %w", err)
	}
	if options.Config, err = EngineConfig(cmd); err != nil {
		return nil, err
	}
	if options.Program, err = ownCommand(cmd); err != nil {
		return nil, err
	}
	// bulkhead-emulate sets these.
	if os.Getenv("BULKHEAD_CLOCK") == "instruction" {
		options.Clock = "instruction clock of the emulated host (1 ns for each instruction; not hardware)"
	} else if os.Getenv("BULKHEAD_EMULATED") != "" {
		options.Clock = "wall clock of the emulated host (not hardware)"
	}
	options.Progress = cmd.ErrOrStderr()
	return bench.Run(cmd.Context(), options)
}

// ownCommand returns this program, with the flags that say how this host is to run sandboxes.
func ownCommand(cmd *cobra.Command) ([]string, error) {
	program, err := os.Executable()
	args := []string{program}
	for _, name := range []string{"cgroup-parent", "no-cgroups", "no-core-scheduling", "cpu-model", "jail-ids", "guest-timeout"} {
		if flag := cmd.Flags().Lookup(name); flag.Changed {
			args = append(args, "--"+name+"="+flag.Value.String())
		}
	}
	return args, err
}

func poolReports(paths []string) (*bench.Report, error) {
	report := &bench.Report{}
	for _, path := range paths {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		if err := errors.Join(report.Pool(f), f.Close()); err != nil {
			return nil, fmt.Errorf("%q: %w", path, err)
		}
	}
	return report, nil
}
