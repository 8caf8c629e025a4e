package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
	"github.com/bulkhead-vm/bulkhead/daemon"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/size"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

type serveFlags struct {
	config daemon.Config
	tcpFlags
	socket, monitor string
	remoteKey       string
	ceiling         cli.NetworkFlags
	templates       []string
	spares          int
	socketGroup     string
	// engine has the fields that only serve sets.
	engine bulkhead.Config
	remote string
}

func newServeCommand() *cobra.Command {
	f := &serveFlags{}
	cmd := &cobra.Command{
		Use:   "serve",
		Short: cli.Delegated["serve"],
		Long: `Run the daemon. It listens on a Unix socket, and with --listen on TCP too, where a
request needs a key from "bulkhead key create".

Start it as root. It leaves a small helper as root, and then gives the state folder
to --user and becomes that user.

Sandboxes go on running when it stops, and it adopts them when it starts again. When
systemd shuts the host down it suspends them first, as "bulkhead drain" does.`,
		Example: "  bulkhead serve --listen 127.0.0.1:3000 --template base=image:python:3.13 --allow public",
		Args:    cobra.NoArgs,
		RunE:    f.run,
	}
	f.register(cmd.Flags())
	f.tcpFlags.register(cmd.Flags())
	return cmd
}

func (f *serveFlags) register(flags *pflag.FlagSet) {
	c := &f.config
	flags.SortFlags = false
	flags.StringVar(&f.socket, "socket", "", "the Unix socket's `path` (default "+cli.SocketName+" in the state folder)")
	flags.StringVar(&f.socketGroup, "socket-group", "", "let this `group` open the socket, and so act as the operator")
	flags.StringVar(&c.User, "user", fmt.Sprint(account.Daemon.UID), "run as this `user`, by name or number; a number needs no account")
	flags.StringVar(&c.Keys, "keys", "", "read the API keys from this `folder` (default keys in the state folder)")
	flags.StringVar(&f.monitor, "monitor", "", "serve metrics and health checks to anyone, on this TCP `address`")
	flags.StringVar(&c.Domain, "domain", "", "pass requests for PORT-ID.`domain` to that port of that sandbox")
	flags.StringArrayVar(&f.templates, "template", nil, "let anyone name a root, as `NAME=KIND:WHAT[,cpus=N][,cpu-model=MODEL][,memory=SIZE][,disk=SIZE]`; KIND is image, rootfs or snapshot")
	flags.StringArrayVar(&c.Registries, "registry", nil, "let keys pull from and push to this `host`, or with \""+daemon.DefaultRegistry+"\" that of names with no host")
	f.ceiling.RegisterCeiling(flags)
	flags.Int64Var(&f.engine.MaxSandboxes, "max-sandboxes", 1024, "the `number` of sandboxes that may be running or paused")
	flags.Var(cli.LargeSize(&f.engine.MaxMemory), "max-memory", "their guests' memory in all (default twice the host's)")
	flags.DurationVar(&f.engine.Idle, "idle", 15*time.Minute, "suspend a sandbox that goes unused for this long, or with 0 never")
	flags.StringVar(&f.remote, "remote", "", "suspend to this `store`: a folder, or s3://BUCKET/PREFIX?endpoint=URL&region=R")
	flags.StringVar(&f.remoteKey, "remote-key", "", "the `file` with the key that the store's hosts share (default remote.key in the state folder)")
	flags.IntVar(&f.spares, "spares", 2, "the `number` of empty jails to keep ready")
	cli.RegisterAuditFlag(flags)
}

// parseTemplate reads NAME=KIND:WHAT[,OPTION=VALUE]...
func parseTemplate(text string) (name string, spec bulkhead.Spec, err error) {
	parts := strings.Split(text, ",")
	name, source, _ := strings.Cut(parts[0], "=")
	kind, what, _ := strings.Cut(source, ":")
	switch {
	case name == "" || what == "" && source != "":
		err = errors.New("use NAME=image:IMAGE, NAME=rootfs:FILE or NAME=snapshot:SNAPSHOT")
	case source == "" && strings.HasSuffix(parts[0], "="): // the default root
	case kind == "image":
		spec.Image = what
	case kind == "snapshot":
		spec.Snapshot = what
	case kind == "rootfs":
		spec.RootFS, err = filepath.Abs(what)
	default:
		err = errors.New("use NAME=image:IMAGE, NAME=rootfs:FILE or NAME=snapshot:SNAPSHOT")
	}
	for _, option := range parts[1:] {
		var failure error
		switch key, value, _ := strings.Cut(option, "="); key {
		case "cpus":
			spec.CPUs, failure = strconv.Atoi(value)
		case "cpu-model":
			var model vmm.Model
			model, failure = vmm.ParseModel(value)
			spec.CPUModel = string(model)
		case "memory":
			spec.Memory, failure = size.ParseLarge(value)
		case "disk":
			spec.Disk, failure = size.ParseLarge(value)
		default:
			failure = errors.New("the options are cpus, cpu-model, memory and disk")
		}
		err = cmp.Or(err, failure)
	}
	if err != nil {
		err = fmt.Errorf("--template %q: %w", text, err)
	}
	return name, spec, err
}

func (f *serveFlags) build(cmd *cobra.Command) (config daemon.Config, err error) {
	logging, err := cli.LogOptions(cmd, slog.LevelInfo)
	config = f.config
	switch {
	case err != nil:
		return config, err
	case config.User == "" || f.socketGroup == "" && cmd.Flags().Changed("socket-group"):
		return config, errors.New("--user and --socket-group cannot be empty")
	case f.engine.MaxSandboxes < 1 || f.spares < 0:
		return config, errors.New("--max-sandboxes must be positive, and --spares cannot be negative")
	case f.engine.Idle != 0 && f.engine.Idle < time.Second:
		return config, errors.New("--idle is at least 1s, or 0 for never")
	}
	if err := f.check(); err != nil {
		return config, err
	}
	if config.Engine, err = cli.EngineConfig(cmd); err != nil {
		return config, err
	}
	e := &config.Engine
	e.Logger = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), logging))
	e.Idle, e.MaxSandboxes, e.MaxMemory = f.engine.Idle, f.engine.MaxSandboxes, f.engine.MaxMemory
	e.Spares, e.Remote, e.RemoteKeyFile = cmp.Or(f.spares, -1), f.remote, f.remoteKey
	if strings.HasPrefix(f.remote, "s3://") {
		e.RemoteCredentials = bulkhead.RemoteCredentials{
			AccessKey: os.Getenv("AWS_ACCESS_KEY_ID"), SecretKey: os.Getenv("AWS_SECRET_ACCESS_KEY"), SessionToken: os.Getenv("AWS_SESSION_TOKEN"),
			Ambient: true,
		}
	}
	if e.MaxMemory == 0 {
		var host syscall.Sysinfo_t
		if err := syscall.Sysinfo(&host); err != nil {
			return config, os.NewSyscallError("sysinfo", err)
		}
		e.MaxMemory = 2 * int64(host.Totalram) * int64(host.Unit)
	}
	config.Templates = map[string]bulkhead.Spec{}
	for _, text := range f.templates {
		name, spec, err := parseTemplate(text)
		if err != nil {
			return config, err
		}
		config.Templates[name] = spec
	}
	ceiling, err := f.ceiling.Policy()
	if ceiling != nil {
		config.Ceiling = *ceiling
	}
	return config, err
}

func (f *serveFlags) run(cmd *cobra.Command, _ []string) (err error) {
	config, err := f.build(cmd)
	if err != nil {
		return err
	}
	var l listeners
	defer l.close()
	if err := f.open(&l, config.Engine.StateDir); err != nil {
		return err
	}
	return serve(cmd, config, &l)
}

// serve runs a daemon until a signal comes, and then sees to its sandboxes.
func serve(cmd *cobra.Command, config daemon.Config, l *listeners) (err error) {
	log := config.Engine.Logger
	tracer, flush, err := openTracer(cmd.Context(), "bulkhead", log)
	if err != nil {
		return err
	}
	defer flush()
	config.Tracer = tracer
	finishAudit, err := cli.OpenAudit(cmd.Flags(), &config.Engine.Events, log)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, finishAudit()) }()
	server, err := daemon.Open(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()

	defer serveMonitor(l.monitor, server.Monitor(), log)()
	log.Info("listening", append(l.addresses, "version", cli.Version)...)
	if err := notifyReady(); err != nil {
		log.Warn("could not tell systemd that the daemon is ready", "error", err)
	}
	// A worker takes requests for as long as it has a sandbox.
	serving, stop := context.WithCancel(context.WithoutCancel(cmd.Context()))
	defer stop()
	defer context.AfterFunc(cmd.Context(), func() {
		defer stop()
		if err := server.Leave(serving); err != nil {
			log.Error("the worker leaves with sandboxes on it", "error", err)
		}
	})()
	err = server.Serve(serving, l.api...)
	if server.HostIsGoingDown() {
		err = errors.Join(err, server.Drain(context.Background()))
	}
	return err
}
