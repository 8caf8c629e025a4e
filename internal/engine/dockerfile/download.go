package dockerfile

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
)

// fetch downloads an ADD's URL. The source lasts until the caller closes file.
func (j *Job) fetch(ctx context.Context, c *plan.Copy) (_ build.Source, file io.Closer, err error) {
	kept, err := j.NewFile()
	if err != nil {
		return build.Source{}, nil, err
	}
	sum := sha256.New()
	content := &bounded{Writer: io.MultiWriter(kept, sum), most: cmp.Or(j.Spec.Disk, api.DefaultBuildDisk)}
	err = j.Download(ctx, c.URL, content, &j.report)
	if digest := fmt.Sprintf("sha256:%x", sum.Sum(nil)); err == nil && c.Checksum != "" && digest != c.Checksum {
		err = fmt.Errorf("%w: the download is %s", api.ErrImageDigest, digest)
	}
	if err != nil {
		return build.Source{}, nil, errors.Join(err, kept.Close())
	}
	return oneFile(c.Name, 0o600, io.NewSectionReader(kept, 0, content.size), sum.Sum(nil)), kept, nil
}

type bounded struct {
	io.Writer
	size, most int64
}

func (b *bounded) Write(p []byte) (int, error) {
	b.size += int64(len(p))
	if b.size > b.most {
		return 0, fmt.Errorf("the download is %w of %d bytes, which is the build's disk", api.ErrImageLimit, b.most)
	}
	return b.Writer.Write(p)
}

// download runs the default root's wget in a sandbox, so that the build's policy and secrets
// hold for it, and the host never talks to the server.
func download(ctx context.Context, e *engine.Engine, spec api.Spec, url string, content, log io.Writer) (err error) {
	spec.Cold = true // a boot cache of this size might never be used again
	box, err := e.Create(ctx, spec, engine.Extras{Transient: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, box.Close()) }()
	args := protocol.Convert[protocol.Text]([]string{"wget", "-O", "-", "--", url})
	call, err := box.Open(ctx, &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{Args: args}})
	if err != nil {
		return err
	}
	defer call.Close()
	if _, err := call.Reply(); err != nil {
		return err
	}
	if err := call.Release(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = call.Stream.File.Close() })()

	var unwritten error
	exit, err := call.ReceiveOutput(func(kind protocol.Kind, data []byte) error {
		if kind == protocol.Stderr {
			_, unwritten = log.Write(data)
		} else {
			_, unwritten = content.Write(data)
		}
		return unwritten
	})
	switch {
	case unwritten != nil:
		return unwritten
	case err != nil:
		return call.Explain(err)
	case exit.Err() != nil:
		return fmt.Errorf("the download failed: %w", exit.Err())
	}
	return nil
}

// NewFile returns an empty file in the state folder. It has no name, so a crash leaves nothing.
// Each write needs the consent of grow, and room on the disk.
func NewFile(e *engine.Engine, grow func(bytes int64) error) (buildcontext.File, error) {
	file, err := e.Store().NewScratch()
	if err != nil {
		return nil, err
	}
	return &growingFile{file: file, engine: e, grow: grow}, nil
}

// growingFile does not embed its file, whose ReadFrom would go round Write.
type growingFile struct {
	file   *os.File
	engine *engine.Engine
	grow   func(int64) error
}

func (f *growingFile) Write(p []byte) (int, error) {
	if err := f.engine.CheckDisk(); err != nil {
		return 0, err
	}
	if err := f.grow(int64(len(p))); err != nil {
		return 0, err
	}
	return f.file.Write(p)
}

func (f *growingFile) ReadAt(p []byte, offset int64) (int, error) { return f.file.ReadAt(p, offset) }

func (f *growingFile) Close() error { return f.file.Close() }
