package main

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
)

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this host lacks, and how to mend it",
		Long:  "Say what this host lacks, and how to mend it. The exit status is 1 if it lacks anything.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := engineConfig(cmd)
			if err != nil {
				return err
			}
			checks := bulkhead.Diagnose(cmd.Context(), config)
			if wantsJSON(cmd) {
				err = printJSON(cmd, checks)
			} else {
				for _, c := range checks {
					if c.Problem == "" {
						fmt.Fprintf(cmd.OutOrStdout(), "ok    %s\n", c.Name)
					} else {
						fmt.Fprintf(cmd.OutOrStdout(), "FAIL  %s: %s\n      To mend it: %s\n", c.Name, c.Problem, c.Remedy)
					}
				}
			}
			if slices.ContainsFunc(checks, func(c bulkhead.Check) bool { return c.Problem != "" }) {
				return &exitStatus{1, err}
			}
			return err
		},
	}
	return withJSONFlag(cmd)
}
