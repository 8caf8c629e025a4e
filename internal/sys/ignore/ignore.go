// Package ignore says which of a folder's files a copy leaves out, by git's rules.
package ignore

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

const maxFile = 1 << 20

// Filter is for one walk, from the top down, that enters no folder which it has left out.
type Filter struct {
	// top is the repository's, or else the copy's, and below leads from it to the copy's.
	top   string
	below []string
	git   bool
	// excluded come from the caller, and win over the files' patterns.
	excluded []pattern
	// levels has the patterns of top, and then of each folder on the way to the latest name.
	levels [][]pattern
}

// New reads the patterns that apply to root itself.
func New(root string, options api.CopyOptions) (f *Filter, err error) {
	f = &Filter{git: options.Gitignore}
	if root, err = filepath.EvalSymlinks(root); err == nil {
		f.top, err = filepath.Abs(root)
	}
	if err != nil {
		return nil, err
	}
	if f.git {
		f.findRepository()
	}
	for _, line := range options.Exclude {
		line = filepath.ToSlash(line)
		if rest, here := strings.CutPrefix(line, "./"); here {
			line = "/" + rest
		}
		if _, err := filepath.Match(line, ""); err != nil || strings.Trim(line, " /") == "" {
			return nil, fmt.Errorf("%w pattern %q: write it as a line of a .gitignore, such as *.log or /build/", api.ErrInvalid, line)
		}
		f.excluded = append(f.excluded, parse(line, len(f.below)))
	}
	for depth := 0; err == nil && depth <= len(f.below); depth++ {
		err = f.enter(f.below[:depth])
	}
	return f, err
}

func (f *Filter) findRepository() {
	var below []string
	for dir := f.top; ; dir = filepath.Dir(dir) {
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			f.top, f.below = dir, below
			return
		}
		if dir == filepath.Dir(dir) {
			return
		}
		below = append([]string{filepath.Base(dir)}, below...)
	}
}

func (f *Filter) enter(folder []string) (err error) {
	var patterns []pattern
	names := []string{".gitignore"}
	if len(folder) == 0 {
		names = []string{".git/info/exclude", ".gitignore"}
	}
	for _, name := range names {
		if f.git && err == nil {
			patterns, err = read(patterns, filepath.Join(f.top, filepath.Join(folder...), name), folder)
		}
	}
	f.levels = append(f.levels[:len(folder)], patterns)
	return err
}

// read takes only a regular file, as git does.
func read(patterns []pattern, path string, folder []string) ([]pattern, error) {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		if !errors.Is(err, fs.ErrPermission) {
			err = nil
		}
		return patterns, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("%s is %w of %d bytes", path, api.ErrLimit, maxFile)
	}
	for _, line := range strings.FieldsFunc(text.Decode(data), func(r rune) bool { return r == '\n' || r == '\r' }) {
		if strings.TrimSpace(line) != "" && line[0] != '#' {
			patterns = append(patterns, parse(line, len(folder)))
		}
	}
	return patterns, err
}

// Skips takes a name from the copy's top, with slashes.
func (f *Filter) Skips(name string, isDir bool) (bool, error) {
	path := append(f.below[:len(f.below):len(f.below)], strings.Split(name, "/")...)
	skips, decided := decide(f.excluded, path, isDir)
	for depth := len(path) - 1; !decided && depth >= 0; depth-- {
		skips, decided = decide(f.levels[depth], path, isDir)
	}
	if skips || !isDir {
		return skips, nil
	}
	return false, f.enter(path)
}
