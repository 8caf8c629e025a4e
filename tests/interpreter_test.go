//go:build host

package tests

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const recipes = "../templates/"

// serveInterpreterImages starts a daemon with the images of fixture-interpreter.sh, and returns their names' prefix.
func serveInterpreterImages(t *testing.T, args ...string) (d *served, prefix string) {
	registry, err := os.ReadFile(fixture("interpreter/registry"))
	require.NoError(t, err, `run "make software"`)
	// A socket's path is too short for t.TempDir.
	state, err := os.MkdirTemp("", "served")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(state)) })
	require.NoError(t, exec.Command("cp", "-a", fixture("interpreter/images"), state).Run())
	return serveWithNoBase(t, state, args...), strings.TrimSpace(string(registry)) + "/"
}

// runSDKProgram runs a program of testdata/interpreter that knows the daemon by its environment alone.
func runSDKProgram(t *testing.T, d *served, key, packages, name string) {
	args := []string{fixture("e2b/bin/python"), "-B", "testdata/interpreter/" + name}
	if path.Ext(name) == ".cjs" {
		args = []string{fixture("e2b/bin/node"), "testdata/interpreter/" + name}
	}
	program := exec.CommandContext(t.Context(), args[0], args[1:]...)
	program.Env = []string{
		"E2B_API_URL=" + d.url, "E2B_SANDBOX_URL=" + d.url, "E2B_API_KEY=" + key, "OPENAI_AGENTS_DISABLE_TRACING=1",
		"PYTHONPATH=" + fixture(packages), "NODE_PATH=" + fixture("e2b/node_modules"),
	}
	program.Stdout, program.Stderr = os.Stdout, os.Stdout
	require.NoError(t, program.Run())
}

func TestCodeInterpreterServesE2BsPackages(t *testing.T) {
	d, prefix := serveInterpreterImages(t)
	var recipe struct{ Start, Ready string }
	text, err := os.ReadFile(recipes + "code-interpreter-v1/template.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &recipe))
	d.cli("template", "create", "code-interpreter-v1", "--public", "--image", prefix+"interpreter:test", "--memory=512M", "--start", recipe.Start, "--ready", recipe.Ready)

	key := d.cli("key", "create", "sdk")
	for _, name := range []string{"copies.py", "suite.py", "suite.cjs"} {
		t.Run(name, func(t *testing.T) { runSDKProgram(t, d, key, "e2b/python", name) })
	}
}

func TestOpenAIAgentsRunsACommandAndEditsAFile(t *testing.T) {
	d, prefix := serveInterpreterImages(t)
	d.cli("template", "create", "base", "--public", "--image", prefix+"interpreter:test", "--memory=256M")
	runSDKProgram(t, d, d.cli("key", "create", "agent"), "interpreter/agents", "openai_agents.py")
	assert.Empty(t, d.cli("ls", "-q"))
}

// buildRecipe builds a folder of templates/ from mock mirrors, and returns a sandbox of it.
func buildRecipe(l *lab, name string, args ...string) (d *served, id string) {
	l.serveApt()
	l.Handle("pypi.example.com/", http.FileServer(http.Dir(fixture("interpreter/wheels"))))
	ca := filepath.Join(l.t.TempDir(), "ca.pem")
	require.NoError(l.t, os.WriteFile(ca, l.ca, 0o644))
	const mirrors = "--allow=*.example.com internal"
	d, prefix := serveInterpreterImages(l.t, mirrors)

	build := d.command(append([]string{
		"template", "build", mirrors, "--root-ca", ca, "--build-arg", "BASE=" + prefix + "python:test", "--build-arg", "PACKAGES=demo", recipes + name + "/",
	}, args...)...)
	build.Stdout, build.Stderr = os.Stdout, os.Stdout
	require.NoError(l.t, build.Run())

	status, reply := d.request("POST", "/sandboxes", `{"templateID":"`+name+`","timeout":3600}`, "X-API-Key", d.cli("key", "create", "sdk"))
	require.Equal(l.t, http.StatusCreated, status, reply)
	var box struct{ SandboxID string }
	require.NoError(l.t, json.Unmarshal([]byte(reply), &box))
	assert.Equal(l.t, "from apt\nuser\n/home/user\nroot", servedOutput(l.t, d.operator, box.SandboxID, "sh", "-c", "cat /opt/demo; whoami; pwd; sudo whoami"))
	return d, box.SandboxID
}

func TestTheBaseRecipeBuilds(t *testing.T) {
	inLab(t, func(l *lab) { buildRecipe(l, "base") })
}

func TestTheInterpretersRecipeBuilds(t *testing.T) {
	inLab(t, func(l *lab) {
		d, id := buildRecipe(l, "code-interpreter-v1",
			"--build-arg", "PYTHON_PACKAGES=", "--build-arg", "PIP_FLAGS=--no-compile --no-index --find-links https://pypi.example.com/")
		answer := servedOutput(t, d.operator, id, "curl", "-sS", "--json", `{"code":"1+1"}`, "127.0.0.1:49999/execute")
		assert.Contains(t, answer, `"text": "2"`)
	})
}
