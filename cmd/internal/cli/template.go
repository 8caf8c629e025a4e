package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/api"
)

// templateStore holds all that --from can name.
type templateStore interface {
	CreateTemplate(context.Context, api.Template) (api.Template, error)
	Templates() ([]api.Template, error)
	RemoveTemplate(name string) error
	Snapshots() ([]api.Snapshot, error)
	RemoveSnapshot(name string) error
}

func (d daemonStore) Templates() ([]api.Template, error) { return d.client.Templates(d.ctx) }
func (d daemonStore) RemoveTemplate(name string) error   { return d.client.RemoveTemplate(d.ctx, name) }
func (d daemonStore) Snapshots() ([]api.Snapshot, error) { return d.client.Snapshots(d.ctx) }
func (d daemonStore) RemoveSnapshot(name string) error   { return d.client.RemoveSnapshot(d.ctx, name) }

func (d daemonStore) CreateTemplate(ctx context.Context, t api.Template) (api.Template, error) {
	return d.client.CreateTemplate(ctx, t)
}

func newTemplateCommand() *cobra.Command {
	return group("template", "Make, list and remove the names that --from starts", newTemplateCreateCommand(), newTemplateBuildCommand(),
		withStore(WithJSONFlag(&cobra.Command{Use: "ls", Short: "List the templates and snapshots, apart from checkpoints", Args: cobra.NoArgs}), listTemplates),
		withStore(&cobra.Command{
			Use: "rm NAME[:TAG]...", Short: "Remove templates, tags or snapshots; sandboxes that were made from them go on", Args: cobra.MinimumNArgs(1),
		}, removeTemplates))
}

func newTemplateCreateCommand() *cobra.Command {
	var t api.Template
	var network NetworkFlags
	cmd := withStore(&cobra.Command{
		Use:   "create NAME[:TAG] --image IMAGE",
		Short: "Make a template of an image, with a snapshot taken once it is ready",
		Long: `Make a template of an image. The start command goes on running in every sandbox. The ready
command is repeated until it succeeds, and then the snapshot is taken. The network's flags are for
those two alone: each create gives its own.`,
		Example: "  bulkhead template create web --image app:1 --start 'app serve' --ready 'wget -qO- localhost:8000'",
		Args:    cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, s store, args []string) (err error) {
		t.Name = args[0]
		t.CPUModel, _ = cmd.Flags().GetString("cpu-model")
		if t.Policy, err = network.Policy(); err != nil {
			return err
		}
		_, err = s.CreateTemplate(cmd.Context(), t)
		return err
	})
	flags := cmd.Flags()
	flags.StringVar(&t.Image, "image", "", "the OCI `image`")
	flags.IntVar(&t.CPUs, "cpus", 0, "the `number` of vCPUs, 1 to 32 (default 1)")
	flags.Var(LargeSize(&t.Memory), "memory", "the guest's memory (default 512M)")
	flags.Var(LargeSize(&t.Disk), "disk", "the writable disk over the root (default 4G)")
	flags.StringVar(&t.Start, "start", "", "start this shell `command` in the background")
	flags.StringVar(&t.Ready, "ready", "", "repeat this shell `command` until it succeeds")
	flags.BoolVar(&t.Public, "public", false, "let every key of a daemon start from it")
	network.registerRules(flags)
	return cmd
}

// origin is a template's tag or a snapshot, as one listing has both.
type origin struct {
	api.Snapshot
	Kind   string `json:"kind"`
	Start  string `json:"start,omitempty"`
	Ready  string `json:"ready,omitempty"`
	Public bool   `json:"public,omitempty"`
}

func listTemplates(cmd *cobra.Command, s store, _ []string) error {
	var all []origin
	templates, unreadTemplates := s.Templates()
	for _, t := range templates {
		all = append(all, origin{api.Snapshot{
			Name: t.Name, Created: t.Created, Image: t.Image, CPUs: t.CPUs, CPUModel: t.CPUModel, Memory: t.Memory, Disk: t.Disk,
		}, "template", t.Start, t.Ready, t.Public})
	}
	snapshots, unreadSnapshots := s.Snapshots()
	for _, snapshot := range snapshots {
		if !snapshot.Checkpoint {
			all = append(all, origin{Snapshot: snapshot, Kind: "snapshot"})
		}
	}
	return errors.Join(unreadTemplates, unreadSnapshots, printList(cmd, all, "NAME\tIMAGE\tCPUS\tMEMORY\tSIZE\tCREATED\tKIND", func(o origin) string {
		size := "-"
		if o.Size > 0 {
			size = imageSize(o.Size)
		}
		return fmt.Sprintf("%s\t%s\t%d\t%s\t%s\t%s\t%s", o.Name, cmp.Or(o.Image, "-"), o.CPUs, imageSize(o.Memory), size, localTime(o.Created), o.Kind)
	}))
}

// removeTemplates takes each name as --from does, which prefers a snapshot.
func removeTemplates(_ *cobra.Command, s store, names []string) (err error) {
	for _, name := range names {
		failure := s.RemoveSnapshot(name)
		if errors.Is(failure, api.ErrNotFound) || errors.Is(failure, api.ErrInvalid) {
			failure = s.RemoveTemplate(name)
		}
		if errors.Is(failure, api.ErrNotFound) {
			failure = fmt.Errorf("template or snapshot %.260q %w", name, api.ErrNotFound)
		}
		err = errors.Join(err, failure)
	}
	return err
}
