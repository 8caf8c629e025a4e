package tools

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	// maxOutput is what a model gets of a command's output, or of a file: about 8,000 tokens.
	maxOutput = 32 << 10
	// maxImage and maxImages are within what models take.
	maxImage, maxImages = 3 << 20, 8
	maxNote             = 2 << 10
)

// answer is a tool's. As a writer it keeps the start and the end of any amount of output.
type answer struct {
	head, tail []byte
	total      int64
	// notes are the tool's own words, which follow.
	notes  []string
	images []mcp.Content
	// skipped counts the images that are not there.
	skipped int
}

func (a *answer) Write(data []byte) (int, error) {
	const half = maxOutput / 2
	a.total += int64(len(data))
	n := min(len(data), half-len(a.head))
	a.head, a.tail = append(a.head, data[:n]...), append(a.tail, data[max(n, len(data)-half):]...)
	if len(a.tail) > maxOutput {
		a.tail = slices.Delete(a.tail, 0, len(a.tail)-half)
	}
	return len(data), nil
}

func (a *answer) note(text string) {
	if len(text) > maxNote {
		text = text[:maxNote] + " [cut]"
	}
	a.notes = append(a.notes, text)
}

func isImage(data []byte) bool {
	return slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}, http.DetectContentType(data))
}

func (a *answer) image(data []byte) {
	if len(data) > maxImage || len(a.images) >= maxImages || !isImage(data) {
		a.skipped++
		return
	}
	a.images = append(a.images, &mcp.ImageContent{Data: data, MIMEType: http.DetectContentType(data)})
}

func (a *answer) result(failure error) *mcp.CallToolResult {
	if a.skipped > 0 {
		a.note(fmt.Sprintf("[%d images were left out: a call returns up to %d, of up to %d MiB each]", a.skipped, maxImages, maxImage>>20))
	}
	if failure != nil {
		a.note(failure.Error())
	}
	text, tail := string(a.head), a.tail[max(0, len(a.tail)-maxOutput/2):]
	if cut := a.total - int64(len(a.head)+len(tail)); cut > 0 {
		text += fmt.Sprintf("\n[%d bytes were cut here; send the output to a file, and read that in parts]\n", cut)
	}
	text += string(tail)
	if text != "" && len(a.notes) > 0 && !strings.HasSuffix(text, "\n") {
		text += "\n"
	}
	result := &mcp.CallToolResult{IsError: failure != nil, Content: a.images}
	if text += strings.Join(a.notes, "\n"); text != "" || len(a.images) == 0 {
		result.Content = slices.Insert(result.Content, 0, mcp.Content(&mcp.TextContent{Text: strings.ToValidUTF8(text, "\uFFFD")}))
	}
	return result
}
