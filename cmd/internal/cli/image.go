package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/bulkhead-vm/bulkhead"
)

func newImageCommand() *cobra.Command {
	return group("image", "Pull, push, import, export, name, list and remove images",
		withStore(&cobra.Command{
			Use: "pull REF", Short: "Fetch an image from its registry, and print its digest", Args: cobra.ExactArgs(1),
			Example: "  bulkhead image pull registry.example.com/team/app:1.2",
		}, pullImage),
		withStore(&cobra.Command{
			Use: "import FILE_OR_DIR NAME", Short: "Store an OCI layout, a docker save archive or a plain root, and print its digest", Args: cobra.ExactArgs(2),
			Example: "  bulkhead image import ./rootfs base:1\n" +
				"  docker save app:1 | bulkhead image import - app:1",
		}, importImage),
		newPushCommand(), newExportCommand(),
		withStore(&cobra.Command{Use: "tag NAME NEW_NAME", Short: "Give an image another name", Args: cobra.ExactArgs(2)}, tagImage),
		withStore(WithJSONFlag(&cobra.Command{Use: "ls", Short: "List the stored images", Args: cobra.NoArgs}), listImages),
		withStore(&cobra.Command{Use: "rm NAME...", Short: "Remove images that no sandbox runs", Args: cobra.MinimumNArgs(1)}, removeImages))
}

func pullImage(cmd *cobra.Command, s store, args []string) error {
	report, done := imageProgress(cmd.ErrOrStderr())
	info, err := s.PullImage(cmd.Context(), args[0], report)
	done()
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), info.Digest)
	}
	return err
}

func importImage(cmd *cobra.Command, s store, args []string) error {
	path := args[0]
	if path == "-" {
		path = "/dev/stdin"
	}
	report, done := imageProgress(cmd.ErrOrStderr())
	info, err := s.ImportImage(cmd.Context(), path, args[1], report)
	done()
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), info.Digest)
	}
	return err
}

func tagImage(cmd *cobra.Command, s store, args []string) error {
	_, err := s.TagImage(cmd.Context(), args[0], args[1])
	return err
}

func listImages(cmd *cobra.Command, s store, _ []string) error {
	infos, err := s.Images()
	return errors.Join(err, printList(cmd, infos, "NAME\tDIGEST\tSIZE\tADDED", func(i bulkhead.ImageInfo) string {
		return fmt.Sprintf("%s\t%.19s\t%s\t%s", i.Name, i.Digest, imageSize(i.Size), i.Added.Local().Format(time.DateTime))
	}))
}

func removeImages(_ *cobra.Command, s store, names []string) (err error) {
	for _, name := range names {
		err = errors.Join(err, s.RemoveImage(name))
	}
	return err
}

// imageProgress shows a pull, a push or an import on w: a bar on a terminal, and otherwise
// a line for each layer. It writes nothing until report is called. done erases
// the bar, and may be called twice.
func imageProgress(w io.Writer) (report func(bulkhead.ImageProgress), done func()) {
	view := &progressView{w: w}
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		view.columns = func() int {
			if columns, _, err := term.GetSize(int(f.Fd())); err == nil && columns > 0 {
				return columns
			}
			return 80
		}
	}
	return view.report, view.done
}

const (
	progressInterval = 100 * time.Millisecond
	progressBarWidth = 30
	eraseLine        = "\r\x1b[K"
)

type progressView struct {
	w       io.Writer
	columns func() int // nil unless w is a terminal
	stage   string
	drawn   time.Time // zero while no bar shows
}

func (v *progressView) report(p bulkhead.ImageProgress) {
	stage := "reading"
	if p.Waiting {
		stage = "waiting for another pull of the same layers"
	} else if p.Layers > 0 {
		stage = fmt.Sprintf("layer %d of %d", p.Layer, p.Layers)
	}
	changed := stage != v.stage
	v.stage = stage
	switch {
	case v.columns == nil && changed:
		fmt.Fprintf(v.w, "bulkhead: image: %s\n", stage)
	case v.columns != nil && (changed || time.Since(v.drawn) >= progressInterval):
		// A line that wraps could not be erased.
		fmt.Fprintf(v.w, "%s%.*s", eraseLine, v.columns()-1, stage+progressBar(p))
		v.drawn = time.Now()
	}
}

func (v *progressView) done() {
	if !v.drawn.IsZero() {
		fmt.Fprint(v.w, eraseLine)
		v.drawn = time.Time{}
	}
}

func progressBar(p bulkhead.ImageProgress) string {
	switch {
	case p.Waiting:
		return ""
	case p.Total <= 0:
		return "  " + imageSize(p.Done)
	}
	filled := int(min(float64(p.Done)/float64(p.Total), 1) * progressBarWidth)
	return fmt.Sprintf("  [%-*s]  %s of %s", progressBarWidth, strings.Repeat("=", filled), imageSize(p.Done), imageSize(p.Total))
}
