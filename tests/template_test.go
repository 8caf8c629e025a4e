//go:build host

package tests

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestTemplatesStartReady(t *testing.T) {
	state, recipe := t.TempDir(), filepath.Join(t.TempDir(), "Web")
	require.NoError(t, os.Mkdir(recipe, 0o755))
	for name, content := range map[string]string{
		"Dockerfile": "ARG BASE\nFROM $BASE\nENV PLACE=/dev/shm/started\n",
		"template.json": "\ufeff" + `{"memory": "128m", "ready": "cat $PLACE",` + "\r\n" +
			`"start": "cat /proc/sys/kernel/random/uuid >$PLACE.new; busybox mv $PLACE.new $PLACE; exec busybox sleep 1000"}` + "\r\n",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(recipe, name), []byte(content), 0o644))
	}
	cli := func(args ...string) result {
		return finish(t, command(t, append([]string{"--state", state}, args...)...))
	}
	base := imageServed(t, "app")
	built := cli("template", "build", "--build-arg", "BASE="+base, recipe+"/")
	require.Zero(t, built.status, built.stderr)
	assert.Regexp(t, `\nweb +\S+ +1 +128.0 MiB .* template\n$`, cli("template", "ls").stdout)

	engine := open(t, bulkhead.Config{StateDir: state})
	const look = "cat $PLACE; id -un; busybox pidof sleep busybox >/dev/null && echo serving"
	first := sh(t, create(t, engine, bulkhead.Spec{Snapshot: "web"}), look)
	assert.True(t, strings.HasSuffix(first, "\napp\nserving"), first)
	assert.Equal(t, first, sh(t, create(t, engine, bulkhead.Spec{Snapshot: "web"}), look), "the start command ran once")

	restarted := create(t, engine, bulkhead.Spec{Snapshot: "web", User: "0"})
	require.NoError(t, restarted.Suspend(t.Context()))
	require.NoError(t, restarted.Restart(t.Context()))
	assert.NotEqual(t, first[:8], sh(t, restarted, look)[:8], "the start command ran again")
	assert.Equal(t, "app", sh(t, restarted, "busybox stat -c %U $PLACE"))

	_, err := engine.CreateVolume(bulkhead.Volume{Name: "data", Size: 16 * mib})
	require.NoError(t, err)
	booted := create(t, engine, bulkhead.Spec{Snapshot: "web", Volumes: []bulkhead.Mount{{Volume: "data", Path: "/data"}}})
	own := sh(t, booted, look)
	assert.NotEqual(t, first, own)
	assert.True(t, strings.HasSuffix(own, "\napp\nserving"), own)

	failed := cli("template", "create", "web", "--image", base, "--memory=128M", "--start", "echo no port; exit 3", "--ready", "exit 1")
	assert.Contains(t, failed.stderr, "start command: exit status 3; the last output was no port")
	assert.Equal(t, first, sh(t, create(t, engine, bulkhead.Spec{Snapshot: "web"}), look))
	require.Zero(t, cli("template", "rm", "web").status)
	assert.Equal(t, own, sh(t, booted, look))
	_, err = engine.Create(t.Context(), bulkhead.Spec{Snapshot: "web"})
	require.ErrorIs(t, err, bulkhead.ErrNotFound)
}

func runTemplateSuite(t *testing.T, args ...string) {
	d := serveAlone(t)
	suite := exec.CommandContext(t.Context(), args[0], args[1:]...)
	suite.Env = []string{
		"E2B_API_URL=" + d.url, "E2B_SANDBOX_URL=" + d.url, "E2B_API_KEY=" + d.cli("key", "create", "ci"),
		"PYTHONPATH=" + fixture("e2b/python"), "NODE_PATH=" + fixture("e2b/node_modules"), "HOME=" + t.TempDir(), "NO_UPDATE_NOTIFIER=1",
	}
	suite.Stdout, suite.Stderr = os.Stdout, os.Stdout
	require.NoError(t, suite.Run())
	require.Empty(t, d.cli("ls", "-q"))
}

func TestE2BBuildsTemplatesFromPython(t *testing.T) {
	runTemplateSuite(t, fixture("e2b/bin/python"), "-B", "testdata/e2b/templates.py")
}

func TestE2BBuildsTemplatesFromJavaScriptAndItsCommand(t *testing.T) {
	runTemplateSuite(t, fixture("e2b/bin/node"), "testdata/e2b/templates.cjs")
}
