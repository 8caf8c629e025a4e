package build

import (
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// maxPaths bounds the sources of one copy, and its patterns to exclude.
const maxPaths = 4096

// Source is a tree of files. Set State, or else Open and Digest.
type Source struct {
	State *State
	// Open returns a tar of the tree, which may be compressed. A cached step does not call it.
	Open func(ctx context.Context) (io.ReadCloser, error)
	// Digest changes whenever that tar's content does.
	Digest string
}

func (s Source) check() error {
	if (s.State == nil) == (s.Open == nil) || (s.Open == nil) != (s.Digest == "") {
		return fmt.Errorf("%w source: give a state, or else a tar and its digest", api.ErrInvalid)
	}
	return nil
}

func (k key) addSource(s Source) key {
	if s.State != nil {
		return k.add("state", s.State.id())
	}
	return k.add("tar", s.Digest)
}

// read returns the input of a job that takes some of a source, and the data for it.
func (b *Builder) read(from Source, choice job.Selection) (job.Input, producer) {
	if from.State != nil {
		return job.Input{}, func(ctx context.Context, w io.Writer) error {
			return b.inSandbox(ctx, *from.State, func(box *engine.Sandbox) error { return do(ctx, box, job.Job{Select: &choice}, nil, w) })
		}
	}
	choice.Disown = true
	return job.Input{Selection: &choice}, func(ctx context.Context, w io.Writer) error {
		archive, err := from.Open(ctx)
		if err != nil {
			return err
		}
		// Closing it ends a read that would wait for ever.
		stop := context.AfterFunc(ctx, func() { _ = archive.Close() })
		_, err = io.Copy(w, archive)
		if stop() {
			_ = archive.Close() // nothing was written
		}
		return err
	}
}

// Copy is a Dockerfile's COPY or ADD.
type Copy struct {
	// Description goes in the history, and not in the cache's key.
	Description string
	From        Source
	// Paths are in the source, and their links resolve inside it. A folder stands for its content.
	// A wildcard may match nothing, and any other path must be there.
	Paths []string
	// Literal turns wildcards off. KeepLinks copies a path that is a symbolic link as the link.
	Literal, KeepLinks bool
	// Dest is below the working folder unless it is absolute. It is a folder if it ends in a slash or a dot.
	Dest string
	// Chown is USER or USER:GROUP, with the target's names. Without it, root owns what comes from a
	// tar, and what comes from a State or is unpacked keeps its owner.
	Chown string
	// Chmod is octal or symbolic. It does not apply to what is unpacked.
	Chmod string
	// Parents keeps each path's folders, from its "/./" if it has one.
	Parents bool
	// Exclude has patterns as in .dockerignore, relative to each source.
	Exclude []string
	// Unpack takes the content of a source that is a tar: plain, gzip, bzip2, xz or zstd.
	Unpack  bool
	NoCache bool
}

// Copy returns s with the files added, and whether the cache had that.
func (b *Builder) Copy(ctx context.Context, s State, c Copy) (_ State, cached bool, err error) {
	if len(c.Paths) > maxPaths || len(c.Exclude) > maxPaths {
		return State{}, false, fmt.Errorf("%w copy: it may have %d sources, and as many patterns to exclude", api.ErrInvalid, maxPaths)
	}
	dest := absolute(s.Config.WorkingDir, c.Dest)
	if last := c.Dest[strings.LastIndexByte(c.Dest, '/')+1:]; last == "" || last == "." || last == ".." {
		dest = strings.TrimSuffix(dest, "/") + "/"
	}
	if err := checkPaths(slices.Concat(c.Paths, c.Exclude, []string{dest, c.Chown, c.Chmod})...); err != nil {
		return State{}, false, err
	}
	if err := c.From.check(); err != nil {
		return State{}, false, err
	}
	input, data := b.read(c.From, job.Selection{
		Paths: c.Paths, Exclude: c.Exclude, Literal: c.Literal, KeepLinks: c.KeepLinks, Parents: c.Parents, Unpack: c.Unpack,
	})
	k := key{}.add("copy", dest, c.Chown, c.Chmod, c.Literal, c.KeepLinks, c.Parents, c.Unpack).addList(c.Paths).addList(c.Exclude).addSource(c.From)
	order := job.Job{Copy: &job.Copy{Input: input, Dest: dest, Chown: c.Chown, Chmod: c.Chmod}}
	return b.take(ctx, s, step{c.Description, k, c.NoCache, b.layerOf(s, order, data)})
}

// MakeDir is the files' part of a Dockerfile's WORKDIR.
type MakeDir struct {
	Description string
	// Path is below the working folder unless it is absolute.
	Path string
	// User owns the folders that are made. Root does if it is empty, or has no account.
	User    string
	NoCache bool
}

// MakeDir returns s with the folder there, and whether the cache had that. It leaves the Config alone.
func (b *Builder) MakeDir(ctx context.Context, s State, m MakeDir) (_ State, cached bool, err error) {
	folder := absolute(s.Config.WorkingDir, m.Path)
	if err := checkPaths(folder, m.User); err != nil {
		return State{}, false, err
	}
	order := job.Job{MakeDir: &job.MakeDir{Path: folder, User: m.User}}
	return b.take(ctx, s, step{m.Description, key{}.add("folder", folder, m.User), m.NoCache, b.layerOf(s, order, nil)})
}

func (b *Builder) layerOf(s State, j job.Job, data producer) producer {
	return func(ctx context.Context, layer io.Writer) error {
		return b.inSandbox(ctx, s, func(box *engine.Sandbox) error { return do(ctx, box, j, data, layer) })
	}
}

func absolute(dir, name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", dir, name)
}

// checkPaths takes any text of a job, whose JSON would change what is not UTF-8.
func checkPaths(texts ...string) error {
	for _, text := range texts {
		if err := engine.CheckText("argument", text, engine.MaxPath); err != nil {
			return err
		}
		if !utf8.ValidString(text) {
			return fmt.Errorf("%w argument %.200q: it is not UTF-8; match such a name with a wildcard", api.ErrInvalid, text)
		}
	}
	return nil
}
