package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
	"github.com/bulkhead-vm/bulkhead/daemon"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet/kube"
	"github.com/bulkhead-vm/bulkhead/daemon/router"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keyfile"
)

// fleetFlags are the same for a fleet's routers and its workers.
type fleetFlags struct {
	service, peerKey string
	lease            time.Duration
}

func (f *fleetFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.service, "service", "", "the `name` of the workers' headless Service")
	flags.StringVar(&f.peerKey, "peer-key", "", "the `file` with the key by which routers and workers know each other")
	flags.DurationVar(&f.lease, "lease", fleet.DefaultLease, "how long a worker may be out of touch before it counts as lost")
}

func (f *fleetFlags) tls() (*tls.Config, error) {
	switch {
	case f.service == "" || f.peerKey == "":
		return nil, errors.New("give --service and --peer-key, as the chart in deploy/helm/bulkhead does")
	case f.lease < 3*time.Second || f.lease > 10*time.Minute:
		return nil, errors.New("--lease is from 3s to 10m")
	}
	key, err := keyfile.File{Path: f.peerKey}.Read()
	if err != nil {
		return nil, fmt.Errorf("--peer-key: %w", err)
	}
	return fleet.TLS(key)
}

type routeFlags struct {
	fleet   fleetFlags
	tcp     tcpFlags
	config  router.Config
	monitor string
}

func newRouteCommand() *cobra.Command {
	f := &routeFlags{}
	cmd := &cobra.Command{Use: "route", Short: cli.Delegated["route"], Args: cobra.NoArgs, RunE: f.run}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.fleet.register(flags)
	f.tcp.register(flags)
	flags.StringVar(&f.config.Keys, "keys", "", "read the API keys from this `folder`")
	flags.StringVar(&f.config.Domain, "domain", "", "pass requests for PORT-ID.`domain` to that port of that sandbox")
	flags.DurationVar(&f.config.Hold, "hold", router.DefaultHold, "how long a request waits for its sandbox to be moved")
	flags.StringVar(&f.monitor, "monitor", "", "serve metrics and health checks to anyone, on this TCP `address`")
	return cmd
}

func (f *routeFlags) build(cmd *cobra.Command) (config router.Config, err error) {
	config = f.config
	logging, err := cli.LogOptions(cmd, slog.LevelInfo)
	if err != nil {
		return config, err
	}
	config.Logger, config.Lease = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), logging)), f.fleet.lease
	if config.TLS, err = f.fleet.tls(); err != nil {
		return config, err
	}
	if f.tcp.listen == "" || config.Keys == "" || config.Hold <= 0 {
		return config, errors.New("give --listen and --keys, and a --hold that is positive")
	}
	if err := f.tcp.check(); err != nil {
		return config, err
	}
	config.Cluster, err = kube.Open(f.fleet.service, "", "", config.Logger)
	return config, err
}

func (f *routeFlags) run(cmd *cobra.Command, _ []string) error {
	config, err := f.build(cmd)
	if err != nil {
		return err
	}
	tracer, flush, err := openTracer(cmd.Context(), "bulkhead-router", config.Logger)
	if err != nil {
		return err
	}
	defer flush()
	config.Tracer = tracer
	listener, err := f.tcp.listenTCP()
	if err != nil {
		return err
	}
	defer listener.Close()
	var monitor net.Listener
	if f.monitor != "" {
		if monitor, err = daemon.ListenTCP(f.monitor, nil, true); err != nil {
			return err
		}
	}
	rt := router.New(config)
	defer serveMonitor(monitor, rt.Monitor(), config.Logger)()
	config.Logger.Info("listening", "tcp", listener.Addr().String(), "version", cli.Version)
	return rt.Serve(cmd.Context(), listener)
}
