package cli

import (
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	// maxOutputLine is where a line of a step's is broken, so that one with no end takes no memory.
	maxOutputLine = 4096
	// quietLines is how much of a quiet build is shown if it fails.
	quietLines = 50
)

// buildView shows a build as plain lines. A step's output comes behind a bar and with no
// control characters, so that it can neither steer a terminal nor pass for a line of Bulkhead's.
type buildView struct {
	w     io.Writer
	quiet bool
	// held is the last lines of a quiet build, and partial a line of output that has yet to end.
	held    []string
	partial []byte

	pulling    string
	reportPull func(api.ImageProgress)
	endPull    func()
}

func newBuildView(w io.Writer, quiet bool) *buildView {
	return &buildView{w: w, quiet: quiet, endPull: func() {}}
}

func (v *buildView) show(p api.BuildProgress) {
	if p.Kind == api.BuildOutput {
		v.output(p.Output)
		return
	}
	if p.Kind == api.BuildPull {
		v.pull(p)
		return
	}
	v.endPull()
	v.flush()
	switch {
	case p.Kind == api.BuildStart:
		v.line(fmt.Sprintf("[%s] %s", strings.TrimSpace(fmt.Sprintf("%d/%d %s", p.Step, p.Steps, p.Stage)), strings.Join(strings.Fields(p.Text), " ")))
	case p.Kind == api.BuildWarning:
		v.line("bulkhead: " + p.Text)
	case p.Cached:
		v.line("  cached")
	case p.Took > 0:
		v.line(fmt.Sprintf("  done in %.1fs", p.Took.Round(time.Millisecond).Seconds()))
	}
}

func (v *buildView) pull(p api.BuildProgress) {
	if v.quiet {
		return
	}
	if p.Text != v.pulling || v.reportPull == nil {
		v.endPull()
		v.line("pulling " + p.Text)
		v.pulling = p.Text
		v.reportPull, v.endPull = imageProgress(v.w)
	}
	v.reportPull(p.Image)
}

func (v *buildView) output(data []byte) {
	for _, b := range data {
		ends := b == '\n' || b == '\r'
		// A character is not broken in two, unless it is no character.
		if ends || len(v.partial) >= maxOutputLine && utf8.RuneStart(b) || len(v.partial) >= maxOutputLine+utf8.UTFMax {
			v.flush()
		}
		if !ends {
			v.partial = append(v.partial, b)
		}
	}
}

func (v *buildView) flush() {
	if text := withoutStyles(string(v.partial)); text != "" {
		v.line("  | " + strings.ReplaceAll(text, "\t", "    "))
	}
	v.partial = v.partial[:0]
}

// withoutStyles drops the sequences for colours and the cursor, which would be noise once escaped.
func withoutStyles(text string) string {
	pieces := strings.Split(text, "\x1b[")
	for i, piece := range pieces[1:] {
		if rest := strings.TrimLeft(piece, "0123456789;?"); rest != "" && rest[0] >= '@' && rest[0] <= '~' {
			pieces[i+1] = rest[1:]
		}
	}
	return strings.Join(pieces, "")
}

func (v *buildView) line(text string) {
	text = protocol.Printable(text)
	if v.quiet {
		v.held = append(v.held[max(len(v.held)+1-quietLines, 0):], text)
	} else {
		fmt.Fprintln(v.w, text)
	}
}

func (v *buildView) finish(failed bool) {
	v.endPull()
	v.flush()
	if failed {
		for _, text := range v.held {
			fmt.Fprintln(v.w, text)
		}
	}
}
