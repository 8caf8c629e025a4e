package dockerfile

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

func TestThePlannersProcessBoundsAnExpansion(t *testing.T) {
	program := filepath.Join(t.TempDir(), "planner")
	compile := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, "../../../cmd/bulkhead-dockerfile")
	compile.Env = append(os.Environ(), "CGO_ENABLED=0")
	out, err := compile.CombinedOutput()
	require.NoError(t, err, "%s", out)
	inProcess := func(j *Job) {
		j.Plan = func(ctx context.Context, request plan.Request, host plan.Host) (*plan.Plan, error) {
			return planIn(ctx, exec.CommandContext(ctx, program), request, host)
		}
	}

	r := newRig(t)
	require.NoError(t, r.build(api.Build{}, "FROM base\nWORKDIR $PATH", inProcess))
	assert.Equal(t, []string{"mkdir /bin as app"}, r.ran)
	assert.EqualError(t, r.build(api.Build{}, "FROM base\nCOPY --from=absent a b", inProcess), "Dockerfile:2: image not found")
	assert.ErrorContains(t, r.build(api.Build{}, "FROM base\n\nEXPOSE x", inProcess), `Dockerfile:3: "x" is not a port`)

	// This is a GiB, from two lookups of 32 KiB.
	err = r.build(api.Build{}, "FROM base\nENV A="+strings.Repeat("x", 32<<10)+"\nLABEL a=${A//x/$A}", inProcess)
	assert.EqualError(t, err, "Dockerfile:3: reading it takes more than 512 MiB or 60 seconds")
	assert.ErrorIs(t, err, api.ErrInvalid)
}
