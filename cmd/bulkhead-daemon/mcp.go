package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
	"github.com/bulkhead-vm/bulkhead/daemon/tools"
)

type mcpFlags struct {
	spec   cli.SpecFlags
	copies cli.CopyFlags
}

func newMCPCommand() *cobra.Command {
	f := &mcpFlags{}
	cmd := cli.WithDaemon(&cobra.Command{
		Use: "mcp [flags]", Short: cli.Delegated["mcp"], Args: cobra.NoArgs,
		Long: `Serve the Model Context Protocol on standard input and output, with a daemon's sandboxes.

The flags describe every sandbox, and the model cannot change them. What it made is removed
when the client goes away.`,
		Example: "  bulkhead mcp --image python:3.13 --copy .:/work --gitignore -w /work --allow example.com",
	}, f.run)
	cmd.Flags().SortFlags = false
	f.spec.Register(cmd.Flags())
	f.copies.Register(cmd.Flags())
	return cmd
}

func (f *mcpFlags) run(cmd *cobra.Command, c *client.Client, _ []string) error {
	spec, err := f.spec.BuildForDaemon(cmd)
	if err := cmp.Or(err, f.copies.Check()); err != nil {
		return err
	}
	session := tools.New(tools.Config{
		Client: c, Spec: spec, Logger: slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)),
		Prepare: func(ctx context.Context, id string) error { return f.copies.CopyTo(ctx, c, id, io.Discard) },
		Expose: func(life context.Context, box *client.Sandbox, port uint16) (string, error) {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return "", err
			}
			go func() { _ = cli.Forward(life, c, listener, box.ID, port, cmd.ErrOrStderr()) }() // it ends with life
			return "http://" + listener.Addr().String() + ", on the user's machine", nil
		},
	})
	// The library waits for the calls before it returns, so they must first be ended.
	gone, hangUp := context.WithCancel(cmd.Context())
	defer hangUp()
	go func() {
		defer hangUp()
		_ = session.Server.Run(gone, &mcp.IOTransport{Reader: untilEnd{cmd.InOrStdin(), hangUp}, Writer: unclosed{cmd.OutOrStdout()}}) // either way the client has gone
	}()
	<-gone.Done()
	return errors.Join(session.Close(), context.Cause(cmd.Context()))
}

// untilEnd calls ended when the input has.
type untilEnd struct {
	io.Reader
	ended func()
}

func (r untilEnd) Read(data []byte) (int, error) {
	n, err := r.Reader.Read(data)
	if err != nil {
		r.ended()
	}
	return n, err
}

func (untilEnd) Close() error { return nil }

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }
