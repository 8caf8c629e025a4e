package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/size"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

const socketName = "bulkhead.sock"

type serveFlags struct {
	config                  daemon.Config
	socket, listen, monitor string
	remoteKey               string
	certificate, key        string
	noTLS                   bool
	ceiling                 networkFlags
	templates               []string
	spares                  int
	socketGroup             string
	// engine has the fields that only serve sets.
	engine bulkhead.Config
	remote string
}

func newServeCommand() *cobra.Command {
	f := &serveFlags{}
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the daemon, whose API the E2B SDKs speak",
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
	flags, c := cmd.Flags(), &f.config
	flags.SortFlags = false
	flags.StringVar(&f.socket, "socket", "", "the Unix socket's `path` (default "+socketName+" in the state folder)")
	flags.StringVar(&f.socketGroup, "socket-group", "", "let this `group` open the socket, and so act as the operator")
	flags.StringVar(&c.User, "user", fmt.Sprint(account.Daemon.UID), "run as this `user`, by name or number; a number needs no account")
	flags.StringVar(&f.listen, "listen", "", "listen on this TCP `address` too")
	flags.StringVar(&f.certificate, "tls-cert", "", "serve TLS there, with the certificates in this PEM `file`")
	flags.StringVar(&f.key, "tls-key", "", "and the private key in this `file`")
	flags.BoolVar(&f.noTLS, "no-tls", false, "listen beyond loopback without TLS, as behind a proxy that has it")
	flags.StringVar(&f.monitor, "monitor", "", "serve metrics and health checks to anyone, on this TCP `address`")
	flags.StringVar(&c.Domain, "domain", "", "pass requests for PORT-ID.`domain` to that port of that sandbox")
	flags.StringArrayVar(&f.templates, "template", nil, "let anyone name a root, as `NAME=KIND:WHAT[,cpus=N][,cpu-model=MODEL][,memory=SIZE][,disk=SIZE]`; KIND is image, rootfs or snapshot")
	flags.StringArrayVar(&c.Registries, "registry", nil, "let keys pull from and push to this `host`, or with \""+daemon.DefaultRegistry+"\" that of names with no host")
	flags.StringArrayVar(&f.ceiling.allow, "allow", nil, "let keys' sandboxes reach what `rule` names, such as public")
	flags.StringArrayVar(&f.ceiling.deny, "deny", nil, "refuse them what `rule` names, whatever is allowed")
	flags.StringArrayVar(&f.ceiling.files, "policy", nil, "read those rules from this `file`")
	flags.Int64Var(&f.engine.MaxSandboxes, "max-sandboxes", 1024, "the `number` of sandboxes that may be running or paused")
	flags.Var(sizeFlag{&f.engine.MaxMemory}, "max-memory", "their guests' memory in all (default twice the host's)")
	flags.DurationVar(&f.engine.Idle, "idle", 15*time.Minute, "suspend a sandbox that goes unused for this long, or with 0 never")
	flags.StringVar(&f.remote, "remote", "", "suspend to this `store`: a folder, or s3://BUCKET/PREFIX?endpoint=URL&region=R")
	flags.StringVar(&f.remoteKey, "remote-key", "", "the `file` with the key that the store's hosts share (default remote.key in the state folder)")
	flags.IntVar(&f.spares, "spares", 2, "the `number` of empty jails to keep ready")
	registerAuditFlag(flags)
	return cmd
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
			spec.Memory, failure = size.Parse(value)
		case "disk":
			spec.Disk, failure = size.Parse(value)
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
	logging, err := logOptions(cmd, slog.LevelInfo)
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
	case (f.certificate == "") != (f.key == "") || f.certificate != "" && (f.listen == "" || f.noTLS):
		return config, errors.New("--tls-cert and --tls-key go together, with --listen and without --no-tls")
	}
	if config.Engine, err = engineConfig(cmd); err != nil {
		return config, err
	}
	e := &config.Engine
	e.Logger = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), logging))
	e.Idle, e.MaxSandboxes, e.MaxMemory = f.engine.Idle, f.engine.MaxSandboxes, f.engine.MaxMemory
	e.Spares, e.Remote, e.RemoteKeyFile = cmp.Or(f.spares, -1), f.remote, f.remoteKey
	if strings.HasPrefix(f.remote, "s3://") {
		e.RemoteCredentials = bulkhead.RemoteCredentials{
			AccessKey: os.Getenv("AWS_ACCESS_KEY_ID"), SecretKey: os.Getenv("AWS_SECRET_ACCESS_KEY"), SessionToken: os.Getenv("AWS_SESSION_TOKEN"),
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
	ceiling, err := f.ceiling.policy()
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
	log := config.Engine.Logger
	finishAudit, err := openAudit(cmd.Flags(), &config.Engine.Events, log)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, finishAudit()) }()
	server, err := daemon.Open(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()

	if l.monitor != nil {
		monitor := &http.Server{Handler: server.Monitor(), ReadTimeout: time.Minute, WriteTimeout: time.Minute}
		defer monitor.Close()
		go func() {
			if err := monitor.Serve(l.monitor); !errors.Is(err, http.ErrServerClosed) {
				log.Error("the metrics are no longer served", "error", err)
			}
		}()
	}
	log.Info("listening", append(l.addresses, "version", version)...)
	if err := notifyReady(); err != nil {
		log.Warn("could not tell systemd that the daemon is ready", "error", err)
	}
	err = server.Serve(cmd.Context(), l.api...)
	if server.HostIsGoingDown() {
		err = errors.Join(err, server.Drain(context.Background()))
	}
	return err
}
