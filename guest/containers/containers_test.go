package containers

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/trust"
)

var files = Files{Program: "/agent"}

func amendCall(args []string) error {
	_, err := files.amendCall(args)
	return err
}

func writeSpec(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

type decoded struct {
	Process struct{ Env, Args []string }
	Env     []string
	Hooks   map[string][]hook
	Linux   json.RawMessage
}

func readSpec(t *testing.T, path string) (spec decoded) {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &spec))
	return spec
}

func TestABundleGainsHooksAndVariablesOnce(t *testing.T) {
	path := writeSpec(t, "config.json", `{"root": {"path": "rootfs"}, "process": {"args": ["sh"], "env": ["SSL_CERT_FILE=/own"]},
		"hooks": {"poststop": [{"path": "/theirs"}]}, "linux": {"limit":18446744073709551615}}`)
	bundle := filepath.Dir(path)
	for range 2 {
		require.NoError(t, amendCall([]string{"--root", "/run", "create", "--bundle", bundle, "id"}))
	}
	spec := readSpec(t, path)
	assert.Equal(t, map[string][]hook{
		"createRuntime": {{"/agent", []string{"/agent", "trust"}}},
		"poststop":      {{Path: "/theirs"}, {"/agent", []string{"/agent", "untrust"}}},
	}, spec.Hooks)
	assert.Equal(t, "SSL_CERT_FILE=/own", spec.Process.Env[0])
	assert.Len(t, spec.Process.Env, len(trust.Env()))
	assert.Equal(t, []string{"sh"}, spec.Process.Args)
	assert.Equal(t, `{"limit":18446744073709551615}`, string(spec.Linux))
}

func TestAnExecGainsVariables(t *testing.T) {
	path := writeSpec(t, "process", `{"args": ["sh"]}`)
	require.NoError(t, amendCall([]string{"exec", "--process", path, "id"}))
	assert.Equal(t, trust.Env(), readSpec(t, path).Env)
}

func TestAHookFindsTheRootThroughTheBundle(t *testing.T) {
	for path, want := range map[string]string{"/merged": "/merged", "rootfs": "BUNDLE/rootfs", "": ""} {
		bundle := filepath.Dir(writeSpec(t, "config.json", `{"root": {"path": "`+path+`"}}`))
		root, err := rootOfState(strings.NewReader(`{"ociVersion": "1.0.2", "bundle": "` + bundle + `"}`))
		assert.Equal(t, want == "", err != nil)
		assert.Equal(t, strings.Replace(want, "BUNDLE", bundle, 1), root)
	}
}

func TestMalformedConfigurationsAreNamedAndLeftAlone(t *testing.T) {
	for _, text := range []string{``, `null`, `[]`, `{}`, `{"root": {"path": "r"}}`,
		`{"root": {"path": "r"}, "process": {"env": 1}}`, `{"root": {"path": "r"}, "process": {}, "hooks": []}`} {
		path := writeSpec(t, "config.json", text)
		assert.ErrorContains(t, amendCall([]string{"run", "--bundle", filepath.Dir(path)}), path, text)
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, text, string(after))
	}
}

func TestTheScriptNeverFindsItself(t *testing.T) {
	own, linked, other := t.TempDir(), t.TempDir(), t.TempDir()
	for _, folder := range []string{own, other} {
		require.NoError(t, os.WriteFile(folder+"/runc", nil, 0o755))
	}
	require.NoError(t, os.Symlink(own+"/runc", linked+"/runc"))
	next, err := nextRuntime(own+"/runc", own+":"+linked+":"+other)
	require.NoError(t, err)
	assert.Equal(t, other+"/runc", next)
}

func TestOnlyAnEnginesFilesShowThatItHasStarted(t *testing.T) {
	const run, storage = 1, 2
	event := func(watch uint32, name string) []byte {
		header := make([]byte, unix.SizeofInotifyEvent)
		binary.NativeEndian.PutUint32(header, watch)
		binary.NativeEndian.PutUint32(header[12:], uint32(len(name)+1))
		return append(header, name+"\x00"...)
	}
	assert.False(t, showsEngine(slices.Concat(event(run, "nginx.pid"), event(storage, "")), run))
	assert.True(t, showsEngine(slices.Concat(event(run, "nginx.pid"), event(run, "containerd")), run))
	assert.True(t, showsEngine(event(storage, "tmp"), run))
}
