package cli

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// store holds images and volumes. It is the state folder, or a daemon's.
type store interface {
	PullImage(ctx context.Context, name string, progress func(api.ImageProgress)) (api.ImageInfo, error)
	ImportImage(ctx context.Context, path, name string, progress func(api.ImageProgress)) (api.ImageInfo, error)
	Images() ([]api.ImageInfo, error)
	RemoveImage(name string) error
	TagImage(ctx context.Context, name, newName string) (api.ImageInfo, error)
	ExportImage(ctx context.Context, name string, w io.Writer) error
	PushImage(ctx context.Context, name string, options api.PushOptions) (digest string, err error)
	CreateVolume(api.Volume) (api.Volume, error)
	Volumes() ([]api.Volume, error)
	RemoveVolume(name string) error
	templateStore
}

// withEngine gives action an engine, and closes it afterwards.
func withEngine(action func(*cobra.Command, *bulkhead.Engine, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		engine, err := openEngine(cmd)
		if err != nil {
			return err
		}
		return errors.Join(action(cmd, engine, args), engine.Close())
	}
}

// withStore makes action the command's. It goes to a daemon only if one is named.
func withStore(cmd *cobra.Command, action func(*cobra.Command, store, []string) error) *cobra.Command {
	registerDaemonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		flags := cmd.Flags()
		if !flags.Changed("daemon") && (os.Getenv("BULKHEAD_DAEMON") == "" || flags.Changed("state")) {
			return withEngine(func(cmd *cobra.Command, engine *bulkhead.Engine, args []string) error {
				return action(cmd, engine, args)
			})(cmd, args)
		}
		c, err := dialDaemon(cmd)
		if err != nil {
			return err
		}
		defer c.Close()
		return action(cmd, daemonStore{cmd.Context(), c}, args)
	}
	return cmd
}

// daemonStore reports no progress of an import.
type daemonStore struct {
	ctx    context.Context
	client *client.Client
}

func (d daemonStore) Images() ([]api.ImageInfo, error) { return d.client.Images(d.ctx) }
func (d daemonStore) RemoveImage(name string) error    { return d.client.RemoveImage(d.ctx, name) }
func (d daemonStore) Volumes() ([]api.Volume, error)   { return d.client.Volumes(d.ctx) }
func (d daemonStore) RemoveVolume(name string) error   { return d.client.RemoveVolume(d.ctx, name) }

func (d daemonStore) CreateVolume(v api.Volume) (api.Volume, error) {
	return d.client.CreateVolume(d.ctx, v)
}

func (d daemonStore) PullImage(ctx context.Context, name string, progress func(api.ImageProgress)) (api.ImageInfo, error) {
	return d.client.FollowPull(ctx, name, progress)
}

func (d daemonStore) TagImage(ctx context.Context, name, newName string) (api.ImageInfo, error) {
	return d.client.TagImage(ctx, name, newName)
}

func (d daemonStore) ExportImage(ctx context.Context, name string, w io.Writer) error {
	return d.client.ExportImage(ctx, name, w)
}

func (d daemonStore) PushImage(ctx context.Context, name string, options api.PushOptions) (string, error) {
	return d.client.PushImage(ctx, name, options)
}

func (d daemonStore) ImportImage(ctx context.Context, path, name string, _ func(api.ImageProgress)) (api.ImageInfo, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return d.importFolder(ctx, path, name)
	}
	archive, err := os.Open(path)
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer archive.Close()
	return d.client.ImportImage(ctx, archive, name)
}

func (d daemonStore) importFolder(ctx context.Context, path, name string) (api.ImageInfo, error) {
	root, err := os.OpenRoot(path)
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer root.Close()
	archive, pipe := io.Pipe()
	defer archive.Close()
	go func() { _ = pipe.CloseWithError(image.TarFolder(pipe, root, nil)) }()
	return d.client.ImportImage(ctx, archive, name)
}
