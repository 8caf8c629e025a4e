package dockerfile

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
)

// state finds the files of an image or of an earlier stage.
func (j *Job) state(files plan.Files) (build.State, error) {
	if files == (plan.Files{}) {
		return build.Scratch(), nil
	}
	if state, known := j.images[files.Image]; known {
		return state, nil
	}
	if files.Stage < 1 || files.Stage > len(j.stages) {
		return build.State{}, errMalformed
	}
	return j.stages[files.Stage-1], nil
}

// source gives a step no more of the context than query names.
func (j *Job) source(ctx context.Context, files plan.Files, query buildcontext.Query) (build.Source, error) {
	if !files.Context {
		state, err := j.state(files)
		return build.Source{State: &state}, err
	}
	chosen, err := j.files.Select(ctx, query)
	if err != nil {
		return build.Source{}, err
	}
	digest, err := chosen.Digest(ctx)
	return build.Source{Digest: digest, Open: piped(chosen.WriteTar)}, err
}

func document(name, content string) build.Source {
	sum := sha256.Sum256([]byte(content))
	return oneFile(name, 0o644, io.NewSectionReader(strings.NewReader(content), 0, int64(len(content))), sum[:])
}

func oneFile(name string, mode int64, content *io.SectionReader, sum []byte) build.Source {
	write := func(_ context.Context, w io.Writer) error {
		archive := tar.NewWriter(w)
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: content.Size(), ModTime: time.Now().Truncate(time.Second)}); err != nil {
			return err
		}
		if _, err := io.Copy(archive, io.NewSectionReader(content, 0, content.Size())); err != nil {
			return err
		}
		return archive.Close()
	}
	return build.Source{Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%q %o %x", name, mode, sum))), Open: piped(write)}
}

// piped turns a writer of a stream into its opener.
func piped(write func(context.Context, io.Writer) error) func(context.Context) (io.ReadCloser, error) {
	return func(ctx context.Context) (io.ReadCloser, error) {
		reader, writer := io.Pipe()
		p := &pipe{reader, make(chan struct{})}
		go func() {
			defer close(p.written)
			// Without a buffer each header and each padding would be a frame to the guest.
			buffered := bufio.NewWriterSize(writer, 256<<10)
			err := write(ctx, buffered)
			if err == nil {
				err = buffered.Flush()
			}
			_ = writer.CloseWithError(err) // it never fails
		}()
		return p, nil
	}
}

type pipe struct {
	*io.PipeReader
	written chan struct{}
}

// Close waits for the writer, whose context the next step reads.
func (p *pipe) Close() error {
	err := p.PipeReader.Close()
	<-p.written
	return err
}
