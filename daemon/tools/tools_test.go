package tools

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOutputKeepsItsEndsAndSaysWhatWasCut(t *testing.T) {
	for _, size := range []int{0, 1, maxOutput / 2, maxOutput, maxOutput + 1, 2 << 20} {
		for _, piece := range []int{7, maxOutput - 1, 1 << 20} {
			whole := []byte(strings.Repeat("0123456789a", size/11+1)[:size])
			var out answer
			for data := range slices.Chunk(whole, piece) {
				_, _ = out.Write(data)
				require.LessOrEqual(t, len(out.head)+len(out.tail), 2*maxOutput)
			}
			want := string(whole)
			if size > maxOutput {
				want = fmt.Sprintf("%s\n[%d bytes were cut here; send the output to a file, and read that in parts]\n%s", whole[:maxOutput/2], size-maxOutput, whole[size-maxOutput/2:])
			}
			require.Equal(t, want, out.result(nil).Content[0].(*mcp.TextContent).Text)
		}
	}
}

func TestPlotsComeBackAsImagesWithinBounds(t *testing.T) {
	plot := `{"type":"result","text":"<Figure>","png":"` + base64.StdEncoding.EncodeToString([]byte("\x89PNG\r\n\x1a\nrest")) + "\"}\n"
	var out answer
	err := readEvents(strings.NewReader(`{"type":"stdout","text":"said\n"}`+"\n"+strings.Repeat(plot, maxImages+2)+`{"type":"error","name":"E","value":"v","traceback":"where"}`), &out)
	result := out.result(err)
	require.Len(t, result.Content, 1+maxImages)
	assert.True(t, result.IsError)
	assert.Regexp(t, `^said\nwhere\n\[2 images were left out.*\n\[E: v\]$`, result.Content[0].(*mcp.TextContent).Text)
	assert.Equal(t, "image/png", result.Content[1].(*mcp.ImageContent).MIMEType)
	assert.ErrorContains(t, readEvents(strings.NewReader(strings.Repeat("x", maxEvent+1)), &out), "cut")
}

func TestAnEditIsUnambiguousAndKeepsLineEndings(t *testing.T) {
	edited, err := replaceOnce("\uFEFFa\r\nb\r\nc\r\n", "a\nb", "a\nx\nb")
	require.NoError(t, err)
	assert.Equal(t, "\uFEFFa\r\nx\r\nb\r\nc\r\n", edited)
	for old, why := range map[string]string{"": "not in", "b": "not in", "aa": "more than once"} {
		_, err := replaceOnce("aaa", old, "x")
		assert.ErrorContains(t, err, why)
	}
}
