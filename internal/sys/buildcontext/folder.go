package buildcontext

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/patternmatcher"

	"github.com/bulkhead-vm/bulkhead/api"
)

// keptModes are the bits of a mode that reach an image.
const keptModes = fs.ModeDir | fs.ModeSymlink | fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky

// folder is a context on the host. It is listed only as far as a build looks.
type folder struct {
	*os.Root
	ignore *patternmatcher.PatternMatcher
}

func (f *folder) list(ctx context.Context, c *Context, parent *node) error {
	parent.children = map[string]*node{}
	name := parent.path()
	if len(name) > maxPath {
		return fmt.Errorf("the path %.100q... has more than %d bytes: %w", name, maxPath, api.ErrImageLimit)
	}
	doubtful, err := f.read(c, parent, name)
	if err != nil {
		return err
	}
	// An ignored folder shows only if an exception keeps something in it.
	for _, n := range doubtful {
		kept, err := c.children(ctx, n)
		if err != nil && !errors.Is(err, fs.ErrPermission) {
			return err
		}
		if len(kept) == 0 {
			delete(parent.children, n.name)
			c.entries--
		}
	}
	return nil
}

// read adds a folder's entries, and returns those that are ignored folders.
func (f *folder) read(c *Context, parent *node, name string) (doubtful []*node, _ error) {
	dir, err := f.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	listing, err := dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer listing.Close()
	for {
		names, err := listing.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return doubtful, nil
		} else if err != nil {
			return nil, err
		}
		for _, base := range names {
			child := path.Join(name, base)
			ignored, matched, err := f.ignore.MatchesUsingParentResults(child, parent.ignored)
			if err != nil {
				return nil, err
			}
			if ignored && !f.mayExcept(child) {
				continue
			}
			n, err := describe(dir, base)
			if err != nil {
				return nil, err
			}
			if n == nil || ignored && !n.mode.IsDir() {
				continue
			}
			n.parent = parent
			if n.mode.IsDir() {
				n.ignored = matched
			}
			if ignored {
				doubtful = append(doubtful, n)
			}
			if err := c.add(n); err != nil {
				return nil, err
			}
		}
	}
}

// mayExcept reports whether a pattern with "!" could match something below name.
func (f *folder) mayExcept(name string) bool {
	return slices.ContainsFunc(f.ignore.Patterns(), func(p *patternmatcher.Pattern) bool {
		if !p.Exclusion() {
			return false
		}
		pattern := filepath.ToSlash(p.String())
		if wild := strings.IndexAny(pattern, `*?[\`); wild >= 0 {
			pattern = pattern[:wild]
			if strings.HasPrefix(name+"/", pattern) {
				return true
			}
		}
		return strings.HasPrefix(pattern, name+"/")
	})
}

// describe returns nil for what has gone, and for a device, a socket or a FIFO.
func describe(dir *os.Root, name string) (_ *node, err error) {
	info, err := dir.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Mode().Type()&^keptModes != 0 {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	n := &node{name: name, mode: info.Mode() & keptModes, modified: info.ModTime()}
	if runtime.GOOS == "windows" {
		n.mode = n.mode&^0o022 | 0o111 // it cannot say what is executable, so Docker takes everything to be
	}
	switch {
	case n.isLink():
		n.mode = fs.ModeSymlink | fs.ModePerm
		n.target, err = dir.Readlink(name)
		n.target = filepath.ToSlash(n.target)
	case n.mode.IsRegular():
		n.size = info.Size()
	}
	return n, err
}

func (f *folder) open(file *node) (io.ReadCloser, error) { return openRegular(f.Root, file.path()) }

// openRegular does not wait for a FIFO that has just taken a file's place.
func openRegular(root *os.Root, name string) (*os.File, error) {
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%q is not a regular file", name)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
