package buildcontext

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

const (
	// DefaultFile is the usual name of a Dockerfile.
	DefaultFile = "Dockerfile"
	ignoreFile  = ".dockerignore"

	maxIgnoreBytes    = 256 << 10
	maxIgnorePatterns = 4096
)

// Open opens b's context. It reads the Dockerfile into b, unless that has one, and checks b.
func Open(b *api.Build) (_ *Context, err error) {
	var f files
	if b.Context != "" {
		if f.root, err = os.OpenRoot(b.Context); err != nil {
			return nil, fmt.Errorf("%w context: it must be a folder: %w", api.ErrInvalid, err)
		}
		defer func() {
			if err != nil {
				_ = f.root.Close() // it was only read
			}
		}()
	}
	ignoreFiles := []string{filepath.Join(b.Context, ignoreFile)}
	if b.Dockerfile == nil {
		if b.File, b.Dockerfile, err = f.dockerfile(b); err != nil {
			return nil, err
		}
		ignoreFiles = []string{b.File + ignoreFile, ignoreFiles[0]}
	}
	b.File = cmp.Or(b.File, DefaultFile)
	if err := b.Check(); err != nil {
		return nil, err
	}
	if f.root == nil {
		return newSpool(nil), nil
	}
	ignore, err := f.ignored(ignoreFiles)
	if err != nil {
		return nil, err
	}
	return newContext(&folder{f.root, ignore}), nil
}

// files reads the files that describe a build.
type files struct{ root *os.Root }

// read follows no link out of the context, if that is where name is.
func (f files) read(name string, limit int) ([]byte, error) {
	file, err := f.open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("%s is over %d bytes", name, limit)
	}
	return data, err
}

func (f files) open(name string) (*os.File, error) {
	if f.root == nil {
		return os.Open(name)
	}
	top, badTop := filepath.Abs(f.root.Name())
	whole, badName := filepath.Abs(name)
	if err := errors.Join(badTop, badName); err != nil {
		return nil, err
	}
	if inside, err := filepath.Rel(top, whole); err == nil && filepath.IsLocal(inside) {
		return openRegular(f.root, inside)
	}
	return os.Open(name)
}

// first reads the first of names that exists.
func (f files) first(names []string, limit int) (name string, data []byte, err error) {
	for _, name = range names {
		if data, err = f.read(name, limit); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return name, data, err
}

func (f files) dockerfile(b *api.Build) (name string, data []byte, err error) {
	if b.File == "" && b.Context == "" {
		return "", nil, fmt.Errorf("%w build: it needs a context or a Dockerfile", api.ErrInvalid)
	}
	names := []string{cmp.Or(b.File, filepath.Join(b.Context, DefaultFile))}
	if filepath.Base(names[0]) == DefaultFile {
		names = append(names, filepath.Join(filepath.Dir(names[0]), strings.ToLower(DefaultFile)))
	}
	name, data, err = f.first(names, api.MaxDockerfile)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = fmt.Errorf("%w build: %s: %w; name the Dockerfile with -f", api.ErrInvalid, names[0], fs.ErrNotExist)
	case err != nil:
		err = fmt.Errorf("%w Dockerfile: %w", api.ErrInvalid, err)
	}
	return name, data, err
}

func (f files) ignored(names []string) (*patternmatcher.PatternMatcher, error) {
	name, data, err := f.first(names, maxIgnoreBytes)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w %s: %w", api.ErrInvalid, name, err)
	}
	matcher, err := parseIgnored(text.Decode(data))
	if err != nil {
		return nil, fmt.Errorf("%w %s: %w", api.ErrInvalid, name, err)
	}
	return matcher, nil
}

func parseIgnored(lines string) (*patternmatcher.PatternMatcher, error) {
	// Its patterns would match nothing, and so let through what they were meant to keep out.
	if strings.Contains(lines, "\x00") {
		return nil, errors.New("there is a NUL byte; save the file as UTF-8")
	}
	patterns, err := ignorefile.ReadAll(strings.NewReader(strings.ReplaceAll(lines, "\r", "\n")))
	if err != nil {
		return nil, err
	}
	if len(patterns) > maxIgnorePatterns {
		return nil, fmt.Errorf("it has more than %d patterns", maxIgnorePatterns)
	}
	for _, pattern := range patterns {
		// Some faults show only at a pattern's first use, and an exception is tried only after a match.
		if _, err := patternmatcher.MatchesOrParentMatches("name", []string{"**", pattern}); err != nil {
			return nil, fmt.Errorf("the pattern %.100q: %w", pattern, err)
		}
		if _, err := patternmatcher.MatchesOrParentMatches("name", []string{pattern}); err != nil {
			return nil, fmt.Errorf("the pattern %.100q: %w", pattern, err)
		}
	}
	return patternmatcher.New(patterns)
}
