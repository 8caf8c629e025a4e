package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

// statusBuildFailed is for a fault of a Dockerfile's, or of one of its steps.
const statusBuildFailed = 1

// builder is the part of a [store] that builds.
type builder interface {
	Build(context.Context, api.Build) (api.ImageInfo, error)
	PruneBuilds(context.Context) (int64, error)
}

func (d daemonStore) Build(ctx context.Context, b api.Build) (api.ImageInfo, error) {
	return d.client.Build(ctx, b)
}

func (d daemonStore) PruneBuilds(ctx context.Context) (int64, error) {
	return d.client.PruneBuilds(ctx)
}

func buildCommands() []*cobra.Command {
	return []*cobra.Command{
		newBuildCommand(),
		WithDaemon(&cobra.Command{
			Use: "commit ID NAME", Short: "Store a sandbox's files as an image, and print its digest", Args: cobra.ExactArgs(2), ValidArgsFunction: completeSandboxes(true),
		}, commit),
		group("builder", "Manage the cache of builds",
			withStore(&cobra.Command{Use: "prune", Short: "Remove the cached steps and cache mounts", Args: cobra.NoArgs}, pruneBuilds)),
	}
}

func commit(cmd *cobra.Command, c *client.Client, args []string) error {
	info, err := c.Commit(cmd.Context(), args[0], args[1])
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), info.Digest)
	}
	return err
}

func pruneBuilds(cmd *cobra.Command, s store, _ []string) error {
	freed, err := s.(builder).PruneBuilds(cmd.Context())
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "freed", imageSize(freed))
	}
	return err
}

func newBuildCommand() *cobra.Command {
	var f buildFlags
	var b api.Build
	var labels []string
	var platform string
	cmd := withStore(&cobra.Command{
		Use:   "build -t NAME [flags] CONTEXT",
		Short: "Make an image from a Dockerfile, and print its digest",
		Long: `Make an image from a Dockerfile, and print its digest.

Each step runs in a sandbox, which has no network unless you allow some. CONTEXT
is the folder that COPY reads, or - for no folder and a Dockerfile on standard
input. The exit status is 1 if a line is refused or fails.`,
		Example: "  bulkhead build -t app:1 --allow mirror.example.com .\n" +
			"  bulkhead build -t app:test -f docker/Dockerfile --target test --build-arg VERSION=1.2 .",
		Args: cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, s store, args []string) (err error) {
		for _, name := range []string{"file", "target"} {
			if flag := cmd.Flags().Lookup(name); flag.Changed && flag.Value.String() == "" {
				return fmt.Errorf("--%s cannot be empty", name)
			}
		}
		switch {
		case len(b.Names) == 0:
			return errors.New("name the image, as in -t app:1")
		case args[0] == "":
			return errors.New("the context is a folder, such as . for this one")
		case platform != "linux/"+runtime.GOARCH:
			return fmt.Errorf("--platform %q: this host builds only for linux/%s", platform, runtime.GOARCH)
		}
		b.Context, b.Labels = args[0], namedValues(labels)
		if err := readDockerfile(cmd.InOrStdin(), &b); err != nil {
			return err
		}
		info, err := f.build(cmd, s, b)
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), info.Digest)
		}
		return err
	})
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringArrayVarP(&b.Names, "tag", "t", nil, "store the image under this `name`; repeat it for more")
	flags.StringVarP(&b.File, "file", "f", "", "the Dockerfile's `path`, or - for standard input (default CONTEXT/Dockerfile)")
	flags.StringVar(&b.Target, "target", "", "build this `stage` (default the last)")
	flags.StringArrayVar(&labels, "label", nil, "label the image, as `NAME=VALUE`")
	flags.StringVar(&platform, "platform", "linux/"+runtime.GOARCH, "the `platform` to build for, which must be the host's")
	f.register(flags)
	f.registerSize(flags)
	RegisterAuditFlag(flags)
	return cmd
}

// readDockerfile reads standard input, if the file or the context is "-".
func readDockerfile(stdin io.Reader, b *api.Build) (err error) {
	if b.Context == "-" {
		b.Context, b.File = "", cmp.Or(b.File, "-")
	}
	if b.File == "-" {
		b.File = "stdin"
		b.Dockerfile, err = io.ReadAll(io.LimitReader(stdin, api.MaxDockerfile+1))
	}
	return err
}

func namedValues(pairs []string) map[string]string {
	values := map[string]string{}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	return values
}

// buildFlags say how the steps of any build run.
type buildFlags struct {
	args, secretFiles    []string
	noCache, pull, quiet bool
	network              NetworkFlags
	size                 SpecFlags
}

func (f *buildFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.args, "build-arg", nil, "give an ARG its value, as `NAME=VALUE`, or pass on $NAME")
	flags.BoolVar(&f.noCache, "no-cache", false, "run every step again")
	flags.BoolVar(&f.pull, "pull", false, "ask the registry for base images, even if the store has them")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "show no progress, unless the build fails")
	flags.StringArrayVar(&f.secretFiles, "mount-secret", nil, "give RUN --mount=type=secret a file, as `id=ID,src=FILE` or id=ID,env=NAME")
	f.network.register(flags)
}

// registerSize adds run's flags for the size and the limits of each step's sandbox.
func (f *buildFlags) registerSize(flags *pflag.FlagSet) {
	all := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.size.Register(all)
	all.Lookup("disk").Usage = "the most that one step may write (default 32G)"
	for _, name := range sizeFlagNames {
		flags.AddFlag(all.Lookup(name))
	}
}

var sizeFlagNames = []string{
	"cpus", "memory", "disk", "cpu-limit", "disk-rate", "disk-ops", "network-rate", "network-packets", "host-disk-rate", "host-disk-ops",
}

// build completes b from the flags, and builds it with its progress on standard error. A
// size that b has already holds.
func (f *buildFlags) build(cmd *cobra.Command, s store, b api.Build) (_ api.ImageInfo, err error) {
	if err := f.complete(cmd, &b); err != nil {
		return api.ImageInfo{}, err
	}
	if _, remote := s.(daemonStore); remote && cmd.Flags().Changed("audit") {
		return api.ImageInfo{}, errors.New("--audit cannot go with a daemon, whose own audit log has the build's events")
	}
	finishAudit, err := OpenAudit(cmd.Flags(), &b.Events, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer func() { err = withFailures(err, finishAudit()) }()

	view := newBuildView(cmd.ErrOrStderr(), f.quiet)
	b.Progress = view.show
	info, err := s.(builder).Build(cmd.Context(), b)
	view.finish(err != nil)
	if errors.As(err, new(*api.BuildError)) && cmd.Context().Err() == nil {
		err = &exitStatus{statusBuildFailed, withAdvice(err, &b)}
	}
	return info, err
}

func withAdvice(err error, b *api.Build) error {
	exit, exited := errors.AsType[*api.ExitError](err)
	switch {
	case exited && exit.OutOfMemory:
		return fmt.Errorf("%w; raise --memory", err)
	case exited && b.Policy == nil:
		return fmt.Errorf("%w\nThe build has no network. If the step needs one, add --allow HOST.", err) //nolint:revive,staticcheck // it is only printed
	}
	return err
}

func (f *buildFlags) complete(cmd *cobra.Command, b *api.Build) (err error) {
	for _, name := range append([]string{"cpu-model"}, sizeFlagNames...) {
		if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed && flag.Value.String() == flag.DefValue {
			return fmt.Errorf("--%s cannot be %q", name, flag.DefValue)
		}
	}
	size := f.size.spec
	b.CPUs, b.Memory, b.Disk, b.Limits = cmp.Or(b.CPUs, size.CPUs), cmp.Or(b.Memory, size.Memory), cmp.Or(b.Disk, size.Disk), size.Limits
	b.CPUModel, _ = cmd.Flags().GetString("cpu-model")
	b.Args, b.NoCache, b.Pull = namedValues(passEnv(f.args)), f.noCache, f.pull
	for _, text := range f.network.secrets {
		if strings.HasPrefix(text, "id=") || strings.HasPrefix(text, "type=") {
			return errors.New("--secret takes NAME@HOST, and keeps the value from the step; for RUN --mount=type=secret, use --mount-secret")
		}
	}
	if b.Policy, err = f.network.Policy(); err != nil {
		return err
	}
	b.SecretFiles = map[string][]byte{}
	for _, text := range f.secretFiles {
		id, content, err := readMountSecret(text)
		if err != nil {
			return fmt.Errorf("--mount-secret: %w", err)
		}
		b.SecretFiles[id] = content
	}
	return nil
}

// readMountSecret takes what Docker's --secret does. No error quotes the flag, since someone
// may have put a value in it.
func readMountSecret(text string) (id string, content []byte, err error) {
	usage := errors.New("use id=ID,src=FILE, or id=ID,env=NAME, or id=NAME alone for $NAME")
	fields := map[string]string{}
	for field := range strings.SplitSeq(text, ",") {
		key, value, _ := strings.Cut(field, "=")
		key = strings.Replace(strings.ToLower(strings.TrimSpace(key)), "source", "src", 1)
		if value == "" || fields[key] != "" || !slices.Contains([]string{"id", "src", "env", "type"}, key) {
			return "", nil, usage
		}
		fields[key] = value
	}
	id, file, variable := fields["id"], fields["src"], fields["env"]
	switch kind := fields["type"]; {
	case id == "" || file != "" && variable != "" || kind != "" && kind != "file" && kind != "env":
		return "", nil, usage
	case kind == "file" || kind == "" && file != "":
		content, err = readUpTo(cmp.Or(file, id), api.MaxBuildText)
		return id, content, err
	}
	variable = cmp.Or(variable, file, id)
	value, set := os.LookupEnv(variable)
	if !set {
		return "", nil, fmt.Errorf("$%[1]s is not set here; export it (sudo needs --preserve-env=%[1]s), or use src=FILE", variable)
	}
	return id, []byte(value), nil
}
