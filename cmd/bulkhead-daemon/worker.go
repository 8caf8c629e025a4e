package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
	"github.com/bulkhead-vm/bulkhead/daemon"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet/kube"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

type workerFlags struct {
	serveFlags
	fleet             fleetFlags
	peers, nodeFolder string
	ranges            []string
	cache             int64
	supervised        bool
}

func newWorkerCommand() *cobra.Command {
	f := &workerFlags{}
	cmd := &cobra.Command{
		Use: "worker", Short: cli.Delegated["worker"], Args: cobra.NoArgs, RunE: f.run,
		Long: `Run the daemon as a worker of a fleet, as the first process of a pod whose name and UID are
in $POD_NAME and $POD_UID. It keeps sandboxes below the container's cgroup, and starts the
daemon again if that crashes. On SIGTERM it moves every sandbox, and then exits.`,
	}
	flags := cmd.Flags()
	f.fleet.register(flags)
	flags.StringVar(&f.peers, "peers", ":7070", "listen for routers and workers on this TCP `address`")
	flags.StringVar(&f.nodeFolder, "node-folder", "", "a `folder` that all the node's workers share, to divide its jail IDs")
	flags.StringArrayVar(&f.ranges, "cluster-range", nil, "keep guests from this `CIDR` too, as for pods whose addresses no Node lists")
	flags.Var(cli.LargeSize(&f.cache), "cache", "the most disk for copies of what the bucket has (default a quarter of the disk)")
	f.register(flags)
	flags.BoolVar(&f.supervised, "supervised", false, "be the daemon itself")
	flags.Lookup("supervised").Hidden = true
	return cmd
}

func (f *workerFlags) build(cmd *cobra.Command) (config daemon.Config, err error) {
	w := &daemon.Worker{Name: fleet.WorkerName(os.Getenv("POD_UID")), Lease: f.fleet.lease, CacheBytes: f.cache}
	if w.TLS, err = f.fleet.tls(); err != nil {
		return config, err
	}
	switch {
	case f.remote == "" || f.remoteKey == "" || f.nodeFolder == "" || f.config.Keys == "":
		return config, errors.New("a worker needs --remote, --remote-key, --keys and --node-folder")
	case os.Getenv("POD_NAME") == "" || os.Getenv("POD_UID") == "":
		return config, errors.New("a worker needs POD_NAME and POD_UID, from the downward API")
	case !f.supervised && (cmd.Flags().Changed("cgroup-parent") || cmd.Flags().Changed("no-cgroups")):
		return config, errors.New("a worker's sandboxes are always below its container's cgroup")
	}
	for _, text := range f.ranges {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			return config, fmt.Errorf("--cluster-range %q: use a range such as 10.244.0.0/16", text)
		}
		w.Ranges = append(w.Ranges, prefix)
	}
	if config, err = f.serveFlags.build(cmd); err != nil {
		return config, err
	}
	w.Cluster, err = kube.Open(f.fleet.service, os.Getenv("POD_NAME"), os.Getenv("POD_UID"), config.Engine.Logger)
	config.Worker = w
	return config, err
}

func (f *workerFlags) run(cmd *cobra.Command, _ []string) error {
	config, err := f.build(cmd)
	if err != nil {
		return err
	}
	if !f.supervised {
		return f.lead(cmd, config)
	}
	var l listeners
	defer l.close()
	peers, err := daemon.ListenPeers(f.peers, config.Worker.TLS)
	if err != nil {
		return err
	}
	l.api, l.addresses = append(l.api, peers), append(l.addresses, "peers", peers.Addr().String(), "worker", config.Worker.Name)
	if err := f.open(&l, config.Engine.StateDir); err != nil {
		return err
	}
	return serve(cmd, config, &l)
}

// lead holds what must outlast a daemon's crash, and runs daemons.
func (f *workerFlags) lead(cmd *cobra.Command, config daemon.Config) error {
	group, memory, err := cgroups.TakeContainer()
	if err != nil {
		return err
	}
	ids, lock, err := jailer.AcquireBlock(filepath.Join(f.nodeFolder, "ids.lock"), jailer.IDRange{First: config.Engine.FirstID, Count: config.Engine.IDs})
	if err != nil {
		return err
	}
	defer lock.Close()
	args := append(os.Args, "--supervised", "--cgroup-parent="+group, fmt.Sprintf("--jail-ids=%d:%d", ids.First, ids.Count))
	if f.engine.MaxMemory == 0 {
		args = append(args, fmt.Sprint("--max-memory=", 2*memory))
	}
	return supervise(cmd.Context(), args, config.Engine.Logger)
}
