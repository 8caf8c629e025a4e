package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestBadRunFlagsAreRefusedByName(t *testing.T) {
	for args, want := range map[string]string{
		"":                              "name a command",
		"--memory=lots true":            "such as 512M",
		"--memory=32M true":             "from 64 MiB",
		"--disk=2T true":                "to 1024 GiB",
		"--cpus=0 true":                 "--cpus cannot be",
		"--cpus=33 true":                "1 to 32",
		"--cpu-limit=NaN true":          "CPU limit",
		"--disk-ops=-1 true":            "rate limit",
		"--host-disk-ops=-1 true":       "rate limit",
		"--user= true":                  "--user cannot be",
		"--image=a --rootfs=b true":     "only one of",
		"--timeout=-1s true":            "cannot be negative",
		"--env==x true":                 "NAME=VALUE",
		"--copy=a true":                 "HOST:GUEST",
		"--volume=a:/b:rx true":         "NAME:PATH",
		"--jail-ids=0:5 true":           "FIRST:COUNT",
		"--jail-ids=5:5x true":          "FIRST:COUNT",
		"--guest-timeout=0 true":        "such as 5m",
		"--image-ratio=0 true":          "at least 1",
		"--state= true":                 "needs a folder",
		"--no-such-flag true":           `see "bulkhead run --help"`,
		"--memory=99999999999999G true": "such as 512M",
	} {
		root := NewRootCommand()
		root.SetArgs(append([]string{"run", "--state", t.TempDir()}, strings.Fields(args)...))
		code, err := outcome(t.Context(), root.ExecuteContext(t.Context()))
		require.ErrorContains(t, err, want, args)
		require.Equal(t, statusFailed, code, args)
	}
}

func TestImageLimitFlagsReachAnImport(t *testing.T) {
	// Root converts in another process.
	t.Setenv("BULKHEAD_ASSETS", t.TempDir())
	t.Setenv("CGO_ENABLED", "0")
	out, err := exec.CommandContext(t.Context(), "go", "build", "-o", os.Getenv("BULKHEAD_ASSETS"), "../../bulkhead-image").CombinedOutput()
	require.NoError(t, err, "%s", out)
	tree := t.TempDir()
	for _, name := range []string{"a", "b", "c"} {
		require.NoError(t, os.WriteFile(filepath.Join(tree, name), make([]byte, 4096), 0o644))
	}
	for flag, want := range map[string]error{"--image-entries=2": bulkhead.ErrImageLimit, "--image-size=8K": bulkhead.ErrImageLimit, "--image-size=1M": nil} {
		root := NewRootCommand()
		root.SetOut(new(strings.Builder))
		root.SetErr(new(strings.Builder))
		root.SetArgs([]string{"image", "import", "--state", t.TempDir(), flag, tree, "small"})
		require.ErrorIs(t, root.ExecuteContext(t.Context()), want, flag)
	}
}

func FuzzAnyTwoPathsCanBePaired(f *testing.F) {
	f.Add(`a:b\c`, `/d\:e`)
	f.Fuzz(func(t *testing.T, host, guest string) {
		escape := strings.NewReplacer(":", `\:`).Replace
		pairs, err := parsePairs("copy", "HOST:GUEST", []string{escape(host) + ":" + escape(guest)})
		if host != "" && guest != "" && !strings.HasSuffix(host, `\`) && !strings.Contains(host+guest, "\x00") {
			require.NoError(t, err)
			require.Equal(t, [][2]string{{host, guest}}, pairs)
		}
	})
}

func TestAFailureToCleanUpIsNeverHidden(t *testing.T) {
	stuck := errors.New("stuck")
	stopped, cancel := context.WithCancelCause(t.Context())
	cancel(interruption(syscall.SIGTERM))
	for _, c := range []struct {
		ctx  context.Context
		err  error
		want int
	}{
		{t.Context(), nil, 125},
		{t.Context(), commandStatus(&bulkhead.ExitError{Code: 3}), 3},
		{t.Context(), commandStatus(&bulkhead.ExitError{Code: 137, OutOfMemory: true}), 137},
		{stopped, fmt.Errorf("boot: %w", context.Cause(stopped)), 143},
	} {
		code, err := outcome(c.ctx, withFailures(c.err, stuck))
		require.Equal(t, c.want, code)
		require.ErrorIs(t, err, stuck)
	}
}

func FuzzParseForward(f *testing.F) {
	for _, text := range []string{"80", "0:80", "[::1]:8080:80"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if address, port, err := parseForward(text); err == nil {
			require.NotZero(t, port)
			require.Contains(t, address, ":")
		}
	})
}
