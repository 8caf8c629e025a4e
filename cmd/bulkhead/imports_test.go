package main

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These two start once for each sandbox, and pay for every package's init.
func TestPerSandboxProgramsImportLittle(t *testing.T) {
	const module = "github.com/bulkhead-vm/bulkhead/"
	// Package bpf assembles the seccomp filter. Whatever ours import is held to the same rule.
	light := regexp.MustCompile(`^(true |false golang\.org/x/(sys/|net/bpf$)|false ` + regexp.QuoteMeta(module) + `)`)
	heavy := regexp.MustCompile(`^true (net|crypto/tls|regexp|text/template|log/slog|runtime/cgo|testing)$`)
	for _, program := range []string{"cmd/bulkhead-vmm", "cmd/bulkhead-guest"} {
		out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{.Standard}} {{.ImportPath}}", module+program).Output()
		require.NoError(t, err)
		require.Contains(t, string(out), "golang.org/x/sys/unix")
		for line := range strings.SplitSeq(strings.TrimSpace(string(out)), "\n") {
			assert.True(t, light.MatchString(line) && !heavy.MatchString(line), "%s imports %s", program, strings.Fields(line)[1])
		}
	}
}
