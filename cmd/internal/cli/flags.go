package cli

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/sys/size"
)

// sizeFlag is a number of bytes. Its units are powers of 1,024.
type sizeFlag struct{ bytes *int64 }

func (f sizeFlag) Type() string { return "size" }

func (f sizeFlag) String() string {
	if *f.bytes == 0 {
		return ""
	}
	return strconv.FormatInt(*f.bytes, 10)
}

func (f sizeFlag) Set(text string) (err error) {
	*f.bytes, err = size.Parse(text)
	return err
}

func (f sizeFlag) get() int64 { return *f.bytes }

// largeSize is a size of which less than a MiB makes no sense.
type largeSize struct{ sizeFlag }

// LargeSize is a flag for a memory or a disk. It takes a small bare number for a unit that was forgotten.
func LargeSize(bytes *int64) pflag.Value { return largeSize{sizeFlag{bytes}} }

func (f largeSize) Set(text string) (err error) {
	*f.bytes, err = size.ParseLarge(text)
	return err
}

// splitFields splits at colons. A backslash makes the colon after it part of a field.
func splitFields(text string) []string {
	fields := strings.Split(strings.ReplaceAll(text, `\:`, "\x00"), ":")
	for i := range fields {
		fields[i] = strings.ReplaceAll(fields[i], "\x00", ":")
	}
	return fields
}

func parsePairs(flag, form string, values []string) (pairs [][2]string, err error) {
	for _, value := range values {
		fields := splitFields(value)
		if len(fields) != 2 || slices.Contains(fields, "") {
			return nil, fmt.Errorf(`--%s %q: use %s, and \: for a colon in a name`, flag, value, form)
		}
		pairs = append(pairs, [2]string(fields))
	}
	return pairs, nil
}

// passEnv completes each bare NAME with this process's value, as Docker does.
func passEnv(entries []string) (env []string) {
	for _, entry := range entries {
		if strings.Contains(entry, "=") || entry == "" {
			env = append(env, entry)
		} else if value, ok := os.LookupEnv(entry); ok {
			env = append(env, entry+"="+value)
		}
	}
	return env
}

// SpecFlags describe a sandbox.
type SpecFlags struct {
	spec    bulkhead.Spec
	env     envFlags
	volumes []string
	network NetworkFlags
}

// Register adds the flags.
func (f *SpecFlags) Register(flags *pflag.FlagSet) {
	s := &f.spec
	flags.StringVar(&s.Image, "image", "", "use this OCI `image` as the root")
	flags.StringVar(&s.RootFS, "rootfs", "", "use this EROFS, ext4 or SquashFS `file` as the root")
	flags.StringVar(&s.Snapshot, "from", "", "start a copy of this `snapshot` or template")
	flags.BoolVar(&s.Cold, "cold", false, "boot a kernel, in place of restoring the boot cache")
	flags.IntVar(&s.CPUs, "cpus", 0, "the `number` of vCPUs, 1 to 32 (default 1)")
	flags.Var(LargeSize(&s.Memory), "memory", "the guest's memory (default 512M)")
	flags.Var(LargeSize(&s.Disk), "disk", "the writable disk over the root (default 4G)")
	flags.Float64Var(&s.Limits.CPU, "cpu-limit", 0, "processor time in `CPUs`, such as 0.5")
	flags.Var(sizeFlag{&s.Limits.DiskBytes}, "disk-rate", "bytes a second, for each disk")
	flags.Int64Var(&s.Limits.DiskOps, "disk-ops", 0, "`operations` a second, for each disk")
	flags.Var(sizeFlag{&s.Limits.NetworkBytes}, "network-rate", "bytes a second, in each direction")
	flags.Int64Var(&s.Limits.NetworkPackets, "network-packets", 0, "`packets` a second, in each direction")
	flags.Var(sizeFlag{&s.Limits.HostDiskBytes}, "host-disk-rate", "bytes a second that reach the host's disk, in each direction")
	flags.Int64Var(&s.Limits.HostDiskOps, "host-disk-ops", 0, "the same in `operations`")
	f.env.register(flags)
	flags.StringVarP(&s.Dir, "workdir", "w", "", "the working `folder`")
	flags.StringVarP(&s.User, "user", "u", "", "run as `USER[:GROUP]`")
	flags.StringArrayVarP(&f.volumes, "volume", "v", nil, "mount a volume, as `NAME:PATH[:ro]`")
	f.network.register(flags)
}

// Build reads them.
func (f *SpecFlags) Build(cmd *cobra.Command) (spec bulkhead.Spec, err error) {
	// An unset shell variable must not mean "the default".
	for _, name := range []string{"image", "rootfs", "from", "user", "cpus", "cpu-model", "cpu-limit", "disk-ops", "network-packets", "host-disk-ops"} {
		if flag := cmd.Flags().Lookup(name); flag.Changed && flag.Value.String() == flag.DefValue {
			return spec, fmt.Errorf("--%s cannot be %q", name, flag.DefValue)
		}
	}
	spec = f.spec
	spec.CPUModel, _ = cmd.Flags().GetString("cpu-model")
	if spec.Env, err = f.env.build(); err != nil {
		return spec, err
	}
	for _, text := range f.volumes {
		fields := splitFields(text)
		if len(fields) < 2 || len(fields) > 3 || len(fields) == 3 && fields[2] != "ro" && fields[2] != "rw" {
			return spec, fmt.Errorf("--volume %q: use NAME:PATH, or NAME:PATH:ro", text)
		}
		spec.Volumes = append(spec.Volumes, bulkhead.Mount{Volume: fields[0], Path: fields[1], ReadOnly: len(fields) == 3 && fields[2] == "ro"})
	}
	if spec.Policy, err = f.network.Policy(); err != nil {
		return spec, err
	}
	return spec, checkSecretsStayOut(&spec)
}
