//go:build host

package tests

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestE2BSDKs(t *testing.T) {
	d := serve(t, "--template=base=rootfs:"+fixture("debian.img")+",memory=256M", "--template=small=,memory=128M", "--allow=*.example.com")
	for name, args := range map[string][]string{
		"Python":     {fixture("e2b/bin/python"), "-B", "testdata/e2b/suite.py"},
		"JavaScript": {fixture("e2b/bin/node"), "testdata/e2b/suite.cjs"},
	} {
		t.Run(name, func(t *testing.T) {
			suite := exec.CommandContext(t.Context(), args[0], args[1:]...)
			suite.Env = []string{
				"E2B_API_URL=" + d.url, "E2B_SANDBOX_URL=" + d.url, "E2B_API_KEY=" + d.cli("key", "create", strings.ToLower(name)),
				"PYTHONPATH=" + fixture("e2b/python"), "NODE_PATH=" + fixture("e2b/node_modules"),
			}
			suite.Stdout, suite.Stderr = os.Stdout, os.Stdout
			require.NoError(t, suite.Run())
			require.Empty(t, d.cli("ls", "-q"))
		})
	}
}

// These ask for the internet on every create, and the default ceiling allows none.
func TestE2BCLIAndOldestSDKUnderTheDefaultCeiling(t *testing.T) {
	d := serve(t, "--template=base=,memory=128M")
	env := []string{
		"E2B_API_URL=" + d.url, "E2B_SANDBOX_URL=" + d.url, "E2B_API_KEY=" + d.cli("key", "create", "team"),
		"HOME=" + t.TempDir(), "PYTHONPATH=" + fixture("interpreter/agents"),
	}
	output := func(program string, args ...string) string {
		cmd := exec.CommandContext(t.Context(), fixture(program), args...)
		cmd.Env, cmd.Stderr = env, os.Stdout
		out, err := cmd.Output()
		require.NoError(t, err, "%q: %s", args, out)
		return string(out)
	}
	cli := func(args ...string) string {
		return output("e2b/bin/node", append([]string{fixture("e2b/node_modules/.bin/e2b"), "sandbox"}, args...)...)
	}

	id := strings.TrimSpace(cli("create", "--detach", "--timeout=3600"))
	require.Equal(t, "user /home/user\n", cli("exec", "--user=user", id, "--", "echo $USER $PWD"))
	require.Contains(t, cli("list"), id)
	require.Contains(t, cli("info", id), "running")
	require.Contains(t, cli("logs", id), "exit status 0")
	require.Contains(t, cli("metrics", id), "Memory")
	cli("kill", id)

	require.Equal(t, "2.31.0 text\n", output("e2b/bin/python", "-B", "-c", `
import e2b, importlib.metadata
with e2b.Sandbox.create(request_timeout=300) as box:
    box.files.write("a", "text")
    print(importlib.metadata.version("e2b"), box.commands.run("cat /home/user/a").stdout)`))
	require.Empty(t, d.cli("ls", "-q"))
}
