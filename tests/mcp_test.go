//go:build host

package tests

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// toolsOf starts "bulkhead mcp". Its function takes names and values in turn, and returns the text and the images.
func toolsOf(t *testing.T, d *served, args ...string) (*mcp.ClientSession, func(tool string, fields ...any) (string, []mcp.Content)) {
	cmd := d.command(append([]string{"mcp"}, args...)...)
	cmd.Stderr, cmd.Env = os.Stderr, append(cmd.Env, "TOKEN=a value that no model sees")
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), &mcp.CommandTransport{Command: cmd, TerminateDuration: patience}, nil)
	require.NoError(t, err)
	var id string
	use := func(tool string, fields ...any) (string, []mcp.Content) {
		input := map[string]any{}
		for pair := range slices.Chunk(append(fields, "sandbox", id), 2) {
			if pair[1] != "" {
				input[pair[0].(string)] = pair[1]
			}
		}
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: input})
		require.NoError(t, err)
		if text, ok := result.Content[0].(*mcp.TextContent); ok {
			return text.Text, result.Content[1:]
		}
		return "", result.Content
	}
	id, _ = use("create_sandbox")
	require.Regexp(t, "^[a-z2-7]{20}$", id)
	return session, use
}

func TestAModelWorksInAGuest(t *testing.T) {
	d, project := serve(t), t.TempDir()
	require.NoError(t, os.WriteFile(project+"/job", []byte("#!/bin/sh\necho before\n"), 0o755))
	require.NoError(t, os.WriteFile(project+"/.env", nil, 0o600))
	session, use := toolsOf(t, d, "--copy", project+":/work", "--exclude=.env", "--allow=api.example.com", "--secret=TOKEN@api.example.com")
	text := func(tool string, fields ...any) string {
		said, _ := use(tool, fields...)
		return said
	}
	run := func(script string) string { return text("run_command", "command", script) }

	text("edit_file", "path", "/work/job", "old_text", "before", "new_text", "after")
	text("write_file", "path", "/work/new/file", "content", "é\n")
	assert.Equal(t, "job\nnew\nafter\né\n[exit status 0]", run("cd /work; ls -A; ./job; cat new/file"))
	assert.NotContains(t, run("env"), "no model sees")
	assert.Contains(t, run("wget -q http://other.example.com/"), "[the network denied other.example.com: no rule allows this name")
	assert.Regexp(t, `(?s)^1\n2\n.*\[76126 bytes were cut here.*\n20000\n\[exit status 0\]$`, run("seq 20000 | tee /work/long"))
	assert.Regexp(t, `go on with the offset 32768\]$`, text("read_file", "path", "/work/long"))
	assert.Equal(t, "20000\n", text("read_file", "path", "/work/long", "offset", 108888))
	assert.Equal(t, "[stopped after 1s]", text("run_command", "command", "sleep 1000", "timeout_seconds", 1))
	assert.Contains(t, text("run_code", "code", "1"), "has no interpreter")
	run(`printf '\211PNG\r\n\032\nrest' >/plot.png`)
	_, images := use("read_file", "path", "/plot.png")
	require.Len(t, images, 1)
	assert.Equal(t, "image/png", images[0].(*mcp.ImageContent).MIMEType)

	text("run_command", "command", "exec httpd -f -p 8000 -h /work", "background", true)
	url, _, _ := strings.Cut(text("expose_port", "port", 8000), ",")
	awaitTrue(t, "the port answers", func() bool {
		response, err := http.Get(url + "/new/file")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		page, _ := io.ReadAll(response.Body)
		return string(page) == "é\n"
	})
	text("snapshot_sandbox")
	require.NoError(t, session.Close())
	assert.Empty(t, d.cli("ls", "-q"))
	assert.Equal(t, "[]", d.cli("snapshot", "ls", "--json"))
}

func TestPythonsMCPClientFixesATestInForks(t *testing.T) {
	d := serve(t, "--template=base=rootfs:"+fixture("debian.img")+",memory=256M")
	agent := exec.CommandContext(t.Context(), fixture("e2b/bin/python"), "-B", "testdata/mcp/fix.py", d.url+"/mcp", d.cli("key", "create", "agent"))
	agent.Env, agent.Stderr = append(os.Environ(), "BULKHEAD_STATE="+d.state, "PYTHONPATH="+fixture("interpreter/agents")), os.Stderr
	out, err := agent.Output()
	require.NoError(t, err)
	assert.Equal(t, "stdio: a + b\nhttp: a + b\n", string(out))
	awaitTrue(t, "nothing is left", func() bool { return d.cli("ls", "-q") == "" })
}

func TestAModelGetsPlotsFromTheInterpreter(t *testing.T) {
	d, prefix := serveInterpreterImages(t)
	var recipe struct{ Start, Ready string }
	text, err := os.ReadFile(recipes + "code-interpreter-v1/template.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &recipe))
	d.cli("template", "create", "interpreter", "--image", prefix+"interpreter:test", "--memory=512M", "--start", recipe.Start, "--ready", recipe.Ready)
	session, use := toolsOf(t, d, "--from=interpreter")
	defer session.Close()
	use("run_code", "code", "values = [1, 4, 9]")
	said, images := use("run_code", "code", "import matplotlib.pyplot as plt\nprint(sum(values))\nplt.plot(values)\nplt.show()", "timeout_seconds", 3600)
	assert.Equal(t, "14\n", said)
	require.Len(t, images, 1)
	assert.Equal(t, "image/png", images[0].(*mcp.ImageContent).MIMEType)
}
