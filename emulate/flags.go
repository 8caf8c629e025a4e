package emulate

import (
	"errors"
	"flag"
	"io"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/sys/size"
)

// Usage is the command's help.
const Usage = `Usage: bulkhead-emulate [flags] -- COMMAND [ARG...]

Runs COMMAND as root on an emulated host that has KVM, cgroups v2, tun and
nftables, and no network card. It sees this machine's files; what it writes is
thrown away, except under --share. /scratch is an ext4 disk of 32 GiB.

Flags:
  --cpu NAME          amd (the default), or intel, which is far slower; intel is
                      haswell, and there are sandybridge and broadwell too
  --cpus N            how many Intel CPUs take turns, 1 to 8 (default 1)
  --smt               make them threads, two to a core
  --linux NAME        the host's kernel: Debian's 6.1 or 6.12, or backports for its
                      newest (default the distribution's own)
  --memory SIZE       the host's memory, 512M to 512G (default 4G); Intel's has
                      at most 2G, its default
  --share DIR         let writes under DIR reach this machine; repeatable
  --state-disk FILE   keep /scratch in FILE, which is made if need be
  --tap NAME          give it a network card on this tap, which the command sets up
  --timeout DURATION  end the command after this long, such as 90s or 10m
  --icount            advance the clock 1 ns per instruction, so timings repeat

The exit status is the command's, or 124 if it timed out, 125 if the host
failed, 126 if it cannot run, 127 if it is not found, and 128+N after signal N.
`

// ParseArgs reads a command line, less the program's name. The error is
// flag.ErrHelp if it asks for Usage.
func ParseArgs(args []string) (Options, error) {
	var opts Options
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	for name, into := range map[string]*string{"cpu": &opts.CPU, "linux": &opts.Linux} {
		flags.Func(name, "", func(value string) error {
			*into = strings.ToLower(value)
			return notEmpty(value, "name")
		})
	}
	flags.Func("cpus", "", func(value string) (err error) {
		if opts.CPUs, err = strconv.Atoi(value); err != nil || opts.CPUs < 1 {
			return errors.New("want a number from 1")
		}
		return nil
	})
	flags.Func("memory", "", func(value string) (err error) {
		opts.Memory, err = size.Parse(value)
		return err
	})
	flags.Func("share", "", func(dir string) error {
		opts.Shares = append(opts.Shares, dir)
		return notEmpty(dir, "path")
	})
	flags.Func("state-disk", "", func(path string) error {
		opts.StateDisk = path
		return notEmpty(path, "path")
	})
	flags.Func("tap", "", func(name string) error {
		opts.Tap = name
		return notEmpty(name, "name")
	})
	flags.DurationVar(&opts.Timeout, "timeout", 0, "")
	flags.BoolVar(&opts.SMT, "smt", false, "")
	flags.BoolVar(&opts.ICount, "icount", false, "")
	err := flags.Parse(args)
	opts.Command = flags.Args()
	return opts, err
}

// notEmpty catches an unset shell variable, which must not mean "the default".
func notEmpty(value, kind string) error {
	if value == "" {
		return errors.New("want a " + kind)
	}
	return nil
}
