package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
)

func newVolumeCommand() *cobra.Command {
	var size int64
	create := &cobra.Command{
		Use:   "create NAME",
		Short: "Make an empty volume",
		Args:  cobra.ExactArgs(1),
		RunE: imageAction(func(_ *cobra.Command, engine *bulkhead.Engine, args []string) error {
			_, err := engine.CreateVolume(bulkhead.Volume{Name: args[0], Size: size})
			return err
		}),
	}
	create.Flags().Var(sizeFlag{&size}, "size", "the most that it can hold (default 4G)")
	return group("volume", "Make, list and remove disks that outlive their sandboxes", create, withJSONFlag(&cobra.Command{
		Use:   "ls",
		Short: "List the volumes",
		Args:  cobra.NoArgs,
		RunE: imageAction(func(cmd *cobra.Command, engine *bulkhead.Engine, _ []string) error {
			volumes, err := engine.Volumes()
			return errors.Join(err, printList(cmd, volumes, "NAME\tSIZE\tCREATED", func(v bulkhead.Volume) string {
				return fmt.Sprintf("%s\t%s\t%s", v.Name, imageSize(v.Size), v.Created.Local().Format(time.DateTime))
			}))
		}),
	}), &cobra.Command{
		Use:   "rm NAME...",
		Short: "Remove volumes that no sandbox has",
		Args:  cobra.MinimumNArgs(1),
		RunE: imageAction(func(_ *cobra.Command, engine *bulkhead.Engine, names []string) (err error) {
			for _, name := range names {
				err = errors.Join(err, engine.RemoveVolume(name))
			}
			return err
		}),
	})
}
