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
