package cli

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
)

func newDoctorCommand() *cobra.Command {
	return WithJSONFlag(&cobra.Command{
		Use:   "doctor",
		Short: "Say what this host lacks, and how to mend it",
		Long: `Say what this host lacks, and what makes it slower or less safe, each with its remedy.
Then take a sandbox through its life. The exit status is 1 if anything fails; a warning
is no failure. With --json the report is whole, and holds no secret: attach it to a bug report.`,
		Args: cobra.NoArgs,
		RunE: runDoctor,
	})
}

func runDoctor(cmd *cobra.Command, _ []string) error {
	config, err := EngineConfig(cmd)
	if err != nil {
		return err
	}
	release := bulkhead.Check{Name: "Bulkhead", Detail: fmt.Sprint(Version, " ", runtime.Version(), " ", runtime.GOARCH)}
	checks := append([]bulkhead.Check{release}, bulkhead.Diagnose(cmd.Context(), config)...)
	if WantsJSON(cmd) {
		err = PrintJSON(cmd, checks)
	} else {
		_, err = fmt.Fprint(cmd.OutOrStdout(), describeChecks(checks))
	}
	if slices.ContainsFunc(checks, func(c bulkhead.Check) bool { return c.Problem != "" }) {
		return &exitStatus{1, err}
	}
	return err
}

func describeChecks(checks []bulkhead.Check) string {
	var b strings.Builder
	for _, c := range checks {
		// A detail starts with what a person wants, and its long lists are for --json.
		summary, _, _ := strings.Cut(c.Detail, "; ")
		switch {
		case c.Problem != "" || c.Warning != "":
			verdict := "FAIL"
			if c.Problem == "" {
				verdict = "warn"
			}
			fmt.Fprintf(&b, "%s  %s: %s\n      To mend it: %s\n", verdict, c.Name, cmp.Or(c.Problem, c.Warning), c.Remedy)
		case summary == "" || len(summary) > 100:
			fmt.Fprintf(&b, "ok    %s\n", c.Name)
		default:
			fmt.Fprintf(&b, "ok    %s: %s\n", c.Name, summary)
		}
	}
	return b.String()
}
