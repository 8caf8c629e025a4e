package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestImageProgressOffATerminalIsALinePerLayer(t *testing.T) {
	var out strings.Builder
	report, done := imageProgress(&out)
	for i := range 200 {
		report(bulkhead.ImageProgress{Layer: 1 + i/100, Layers: 2, Done: int64(i), Total: 200})
	}
	done()
	require.Equal(t, "bulkhead: image: layer 1 of 2\nbulkhead: image: layer 2 of 2\n", out.String())
}

func TestTheImageBarFitsItsTerminalAndIsErased(t *testing.T) {
	const line = "layer 1 of 2  [===============               ]  1.5 MiB of 3.0 MiB"
	for columns, want := range map[int]string{80: line, 20: line[:19]} {
		var out strings.Builder
		view := &progressView{w: &out, columns: func() int { return columns }}
		view.done()
		view.report(bulkhead.ImageProgress{Layer: 1, Layers: 2, Done: 3 << 19, Total: 3 << 20})
		view.done()
		view.done()
		require.Equal(t, eraseLine+want+eraseLine, out.String())
	}
}
