package bulkhead

import (
	"bytes"
	"cmp"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/bulkhead-vm/bulkhead"

// layers lists the top-level names. A package imports only its own layer and those after it.
var layers = [][]string{
	{"cmd", "examples", "tests", "deploy"},
	{"bench", "verify", "emulate"},
	{"daemon"},
	{"client"},
	{"."},
	{"internal/engine", "internal/wire"},
	{"internal/storage", "internal/egress", "internal/monitor"},
	{"vmm", "virtio", "guest", "jailer", "netfilter", "cgroups", "kernel-config"},
	{"internal/sys", "internal/testkit"},
	{"api"},
}

// wingOf returns the name in layers that a package of this module goes by.
func wingOf(path string) (wing string, layer int) {
	path = cmp.Or(strings.TrimPrefix(strings.TrimPrefix(path, module), "/"), ".")
	for i, wings := range layers {
		for _, wing := range wings {
			if path == wing || strings.HasPrefix(path, wing+"/") {
				return wing, i
			}
		}
	}
	return path, -1
}

func goList(t *testing.T, args ...string) []string {
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	out, err := cmd.Output()
	require.NoError(t, err)
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		paths := strings.Fields(line)
		wing, layer := wingOf(paths[0])
		require.NotEqual(t, -1, layer, "%s is in no wing", wing)
		forTests := wing == "internal/testkit" || strings.HasSuffix(paths[0], "/fake")
		for _, imported := range paths[1:] {
			other, below := wingOf(imported)
			if wing == "api" {
				assert.True(t, other == "api" || !strings.Contains(imported, "."), "api imports %s", imported)
			}
			if !strings.HasPrefix(imported, module) || forTests {
				continue
			}
			assert.GreaterOrEqual(t, below, layer, "%s imports %s", paths[0], imported)
			assert.False(t, other == "internal/testkit" || strings.HasSuffix(imported, "/fake"), "%s imports %s", paths[0], imported)
			assert.False(t, other == "emulate" && wing != "emulate" && !regexp.MustCompile(`-emulate$|/cmd/internal/`).MatchString(paths[0]), "%s imports %s", paths[0], imported)
		}
	}
}

func TestTheRootPackageIsAFacade(t *testing.T) {
	lines := 0
	for _, name := range goList(t, "-f", `{{join .GoFiles "\n"}}`, ".") {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		lines += bytes.Count(text, []byte("\n"))
	}
	assert.LessOrEqual(t, lines, 2500)
}

// A program pays for every package's init at each start, and an embedder for every import.
func TestProgramsImportLittle(t *testing.T) {
	// Package bpf assembles the seccomp filter.
	perSandbox := `^(net|crypto/tls|regexp|text/template|log/slog|runtime/cgo|testing|github\.com/[^b].*|golang\.org/x/([^sn]|net/[^b]).*)$`
	for path, heavy := range map[string]string{
		"./cmd/bulkhead-vmm": perSandbox, "./cmd/bulkhead-guest": perSandbox,
		// Nothing that runs as root has a server or a client of the network's.
		"./cmd/bulkhead-helper":     `^net/http$|^archive/|/gateway$`,
		"./cmd/bulkhead-dockerfile": `/internal/storage|/internal/engine$`,
		"./cmd/bulkhead-gateway":    `/internal/(engine|storage)`,
		"./client":                  `/internal/(engine|storage)|/vmm$|netlink|nftables|buildkit`,
		".":                         `/daemon|prometheus|cobra|buildkit|^testing$`,
		"./cmd/bulkhead":            `/emulate$|kin-openapi|buildkit|^testing$|^runtime/cgo$`,
	} {
		imports := goList(t, "-deps", path)
		require.Contains(t, imports, module+"/api")
		for _, imported := range imports {
			assert.NotRegexp(t, heavy, imported, path)
		}
	}
}
