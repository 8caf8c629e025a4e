package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
)

func newTemplateCommand() *cobra.Command {
	return group("template", `List and remove the snapshots that "run --save" keeps and "run --from" starts`, withJSONFlag(&cobra.Command{
		Use:   "ls",
		Short: "List the stored snapshots, apart from checkpoints",
		Args:  cobra.NoArgs,
		RunE: withEngine(func(cmd *cobra.Command, engine *bulkhead.Engine, _ []string) error {
			all, err := engine.Snapshots()
			all = slices.DeleteFunc(all, func(s bulkhead.Snapshot) bool { return s.Checkpoint })
			return errors.Join(err, printList(cmd, all, "NAME\tIMAGE\tCPUS\tMEMORY\tSIZE\tCREATED", func(s bulkhead.Snapshot) string {
				return fmt.Sprintf("%s\t%s\t%d\t%s\t%s\t%s", s.Name, cmp.Or(s.Image, "-"), s.CPUs,
					imageSize(s.Memory), imageSize(s.Size), s.Created.Local().Format(time.DateTime))
			}))
		}),
	}), &cobra.Command{
		Use:   "rm NAME...",
		Short: "Remove snapshots; sandboxes that were made from them go on",
		Args:  cobra.MinimumNArgs(1),
		RunE: withEngine(func(_ *cobra.Command, engine *bulkhead.Engine, names []string) (err error) {
			for _, name := range names {
				err = errors.Join(err, engine.RemoveSnapshot(name))
			}
			return err
		}),
	})
}
