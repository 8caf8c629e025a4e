package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
)

func newVolumeCommand() *cobra.Command {
	var size int64
	create := withStore(&cobra.Command{Use: "create NAME", Short: "Make an empty volume", Args: cobra.ExactArgs(1)},
		func(_ *cobra.Command, s store, args []string) error {
			_, err := s.CreateVolume(bulkhead.Volume{Name: args[0], Size: size})
			return err
		})
	create.Flags().Var(LargeSize(&size), "size", "the most that it can hold (default 4G)")
	return group("volume", "Make, list and remove disks that outlive their sandboxes", create,
		withStore(WithJSONFlag(&cobra.Command{Use: "ls", Short: "List the volumes", Args: cobra.NoArgs}), listVolumes),
		withStore(&cobra.Command{Use: "rm NAME...", Short: "Remove volumes that no sandbox has", Args: cobra.MinimumNArgs(1)}, removeVolumes))
}

func listVolumes(cmd *cobra.Command, s store, _ []string) error {
	volumes, err := s.Volumes()
	return errors.Join(err, printList(cmd, volumes, "NAME\tSIZE\tCREATED", func(v bulkhead.Volume) string {
		return fmt.Sprintf("%s\t%s\t%s", v.Name, imageSize(v.Size), localTime(v.Created))
	}))
}

func removeVolumes(_ *cobra.Command, s store, names []string) (err error) {
	for _, name := range names {
		err = errors.Join(err, s.RemoveVolume(name))
	}
	return err
}
