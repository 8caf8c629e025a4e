package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
)

func keyAction(action func(*cobra.Command, keys.Dir, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		state, err := stateDir(cmd)
		if err != nil {
			return err
		}
		folder, err := account.OpenFolder(state)
		if err != nil {
			return err
		}
		defer folder.Close()
		return action(cmd, keys.In(folder.Path, folder.User), args)
	}
}

func newKeyCommand() *cobra.Command {
	quota := keys.DefaultQuota
	var images, pushes []string
	create := &cobra.Command{
		Use:   "create NAME",
		Short: "Make a key, and print it this once",
		Args:  cobra.ExactArgs(1),
		RunE: keyAction(func(cmd *cobra.Command, dir keys.Dir, args []string) error {
			secret, err := dir.Add(keys.Key{Name: args[0], Quota: quota, Images: images, Pushes: pushes})
			if err != nil {
				return err
			}
			if _, err := fmt.Fprintln(cmd.OutOrStdout(), secret); err != nil {
				return errors.Join(err, dir.Remove(args[0]))
			}
			return nil
		}),
	}
	flags := create.Flags()
	flags.Int64Var(&quota.Sandboxes, "sandboxes", quota.Sandboxes, "the `number` of sandboxes that it may have, suspended ones included")
	flags.Int64Var(&quota.CPUs, "cpus", quota.CPUs, "their `number` of vCPUs in all")
	flags.Var(LargeSize(&quota.Memory), "memory", "their memory in all")
	flags.Var(LargeSize(&quota.Disk), "disk", "their disks and its volumes, snapshots and images in all")
	flags.Int64Var(&quota.Snapshots, "snapshots", quota.Snapshots, "the `number` of snapshots that it may have")
	flags.Int64Var(&quota.Rate, "rate", quota.Rate, "`requests` a second")
	flags.StringArrayVar(&images, "image", nil, "let it use the private images of this `name`, which may end in *")
	flags.StringArrayVar(&pushes, "push", nil, "let it push to this `name`, with the daemon's credentials or its own; it may end in *")
	flags.Lookup("memory").DefValue, flags.Lookup("disk").DefValue = imageSize(quota.Memory), imageSize(quota.Disk)
	return group("key", "Make, list and remove the daemon's API keys", create, WithJSONFlag(&cobra.Command{
		Use:   "ls",
		Short: "List the keys and their quotas",
		Args:  cobra.NoArgs,
		RunE: keyAction(func(cmd *cobra.Command, dir keys.Dir, _ []string) error {
			all, err := dir.List()
			return errors.Join(err, printList(cmd, all, "NAME\tSANDBOXES\tCPUS\tMEMORY\tDISK\tSNAPSHOTS\tRATE\tCREATED", func(k keys.Key) string {
				q := k.Quota
				return fmt.Sprintf("%s\t%d\t%d\t%s\t%s\t%d\t%d\t%s", k.Name, q.Sandboxes, q.CPUs, imageSize(q.Memory), imageSize(q.Disk),
					q.Snapshots, q.Rate, k.Created.Local().Format(time.DateTime))
			}))
		}),
	}), &cobra.Command{
		Use:   "rm NAME...",
		Short: "Remove keys; what they own waits for a new key of the same name",
		Args:  cobra.MinimumNArgs(1),
		RunE: keyAction(func(_ *cobra.Command, dir keys.Dir, names []string) (err error) {
			for _, name := range names {
				err = errors.Join(err, dir.Remove(name))
			}
			return err
		}),
	})
}
