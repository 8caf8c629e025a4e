//go:build host

package tests

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestExamplesRun(t *testing.T) {
	for _, c := range []struct {
		name string
		args []string
		want string
	}{
		{"embed", nil, "Linux\n42\n"},
		{"fork", nil, "adding 1 passes: false\nadding 2 passes: true\nadding 3 passes: false\n"},
		{"secret", []string{debian().RootFS}, "the sandbox holds the key: false\nthe API got the key: true\n"},
		{"vmm", []string{asset("vmlinux"), asset("root.erofs")}, "Linux\n"},
	} {
		cmd := exec.CommandContext(t.Context(), fixture("examples/"+c.name), c.args...)
		cmd.Env = append(os.Environ(), "BULKHEAD_STATE="+sharedState())
		assert.Equal(t, result{stdout: c.want}, finish(t, cmd), c.name)
	}
}
