package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
	"github.com/bulkhead-vm/bulkhead/verify"
)

type verifyFlags struct {
	options     verify.Options
	only        string
	list, junit bool
	// inside is the state folder of the run that this process has been isolated for.
	inside string
}

func newVerifyCommand() *cobra.Command {
	f := &verifyFlags{}
	cmd := &cobra.Command{
		Use:   "verify",
		Short: cli.Delegated["verify"],
		Long: `Check that sandboxes are contained on this host. Each check makes an attempt that
must fail, and a control that must succeed. It uses real sandboxes and its own mocks,
in private namespaces, and sends nothing anywhere else.

The exit status is 1 unless every check ran and held.`,
		Example: "  bulkhead verify --area egress,secrets --junit > report.xml",
		Args:    cobra.NoArgs,
		RunE:    f.run,
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&f.options.Areas, "area", nil, "check only these `areas`: "+strings.Join(verify.Areas(), ", "))
	flags.StringVar(&f.only, "only", "", "run the checks whose names this `regexp` matches")
	flags.BoolVar(&f.list, "list", false, "describe the checks and their controls, and run none")
	flags.BoolVar(&f.junit, "junit", false, "print JUnit XML")
	flags.StringVar(&f.inside, "inside", "", "")
	flags.Lookup("inside").Hidden = true
	return cli.WithJSONFlag(cmd)
}

func (f *verifyFlags) run(cmd *cobra.Command, _ []string) (err error) {
	o, out := f.options, cmd.OutOrStdout()
	if f.junit && (f.list || cli.WantsJSON(cmd)) {
		return errors.New("--junit goes with neither --json nor --list")
	}
	if o.Only, err = regexp.Compile(f.only); err != nil {
		return fmt.Errorf("--only: %w", err)
	}
	if o.Config, err = cli.EngineConfig(cmd); err != nil {
		return err
	}
	report, err := verify.List(o)
	switch {
	case err != nil:
		return err
	case f.list && cli.WantsJSON(cmd):
		return cli.PrintJSON(cmd, report.Results)
	case f.list:
		return report.WriteList(out)
	case f.inside == "":
		status, err := verify.Isolated(cmd.Context(), o.Config, func(state string) []string {
			return append([]string{"--inside=" + state}, os.Args[1:]...)
		})
		if err == nil && status != 0 {
			err = cli.Exit(status)
		}
		return err
	}

	o.Config.StateDir, o.Progress = f.inside, cmd.ErrOrStderr()
	switch report, err = verify.Run(cmd.Context(), o); {
	case err != nil:
	case cli.WantsJSON(cmd):
		err = cli.PrintJSON(cmd, report)
	case f.junit:
		err = report.WriteJUnit(out)
	default:
		err = report.WriteTable(out)
	}
	if err == nil && !report.Passed() {
		err = cli.Exit(1)
	}
	return err
}
