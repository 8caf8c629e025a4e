package files

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/moby/patternmatcher"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
)

// A selection is a tar in which each name starts with its role, and goes on from the destination.
const (
	// roleLone is a source that is no folder. It takes the destination's place, unless that is a folder.
	roleLone = "lone/"
	// roleContent is a source that is a folder, and what it holds.
	roleContent = "content/"
	// roleParent is a folder that is only on the way to a chosen file, and changes none that exists.
	roleParent = "parent/"
	// roleUnpacked comes from an archive, and replaces whatever is in its way.
	roleUnpacked = "unpacked/"
)

const wildcards = "*?["

type selector struct {
	job.Selection
	root             string
	out              *archive
	include, exclude *patternmatcher.PatternMatcher // include is nil for all
	// parents are the folders above the one being walked that have yet to be written.
	parents []parent
}

type parent struct {
	name string
	*entry
}

// Select writes the chosen files of the tree at root, for [Placement.Place].
func Select(w io.Writer, root string, choice job.Selection) (err error) {
	s := &selector{Selection: choice, root: root, out: newArchive(w)}
	if s.exclude, err = patternmatcher.New(choice.Exclude); err != nil {
		return fmt.Errorf("the patterns to exclude: %w", err)
	}
	for _, name := range choice.Paths {
		if err := s.addPath(name); err != nil {
			return err
		}
	}
	return s.out.Close()
}

func (s *selector) isPattern(name string) bool {
	return !s.Literal && strings.ContainsAny(name, wildcards)
}

func (s *selector) addPath(name string) (err error) {
	top := name
	if !s.isPattern(name) {
		if e, err := s.find(name, !s.Parents && !s.KeepLinks); err != nil {
			return err
		} else if e == nil {
			return fmt.Errorf("%q is not in the source", path.Join("/", name))
		}
	}
	s.include = nil
	if s.Parents {
		var below string
		var pivots bool
		if top, below, pivots = strings.Cut(name, "/./"); !pivots {
			top, below = "/", name
		}
		if s.include, err = s.matcherOf(below); err != nil {
			return fmt.Errorf("the pattern %q: %w", name, err)
		}
	}
	matches, err := s.expand(top)
	for i := 0; err == nil && i < len(matches); i++ {
		err = s.addSource(matches[i])
	}
	return err
}

// matcherOf returns nil for the whole tree.
func (s *selector) matcherOf(pattern string) (*patternmatcher.PatternMatcher, error) {
	pattern = path.Join("/", pattern)[1:]
	if pattern == "" {
		return nil, nil
	}
	if s.Literal {
		pattern = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(pattern)
	}
	if pattern[0] == '!' {
		pattern = `\` + pattern // it would make an exception
	}
	return patternmatcher.New([]string{pattern})
}

// find returns nil if there is nothing at name.
func (s *selector) find(name string, follow bool) (*entry, error) {
	resolve := resolveParent
	if follow {
		resolve = Resolve
	}
	name, err := resolve(s.root, path.Join("/", name))
	if err != nil {
		return nil, err
	}
	return lookUp(s.root + name)
}

// expand returns the paths that a pattern matches, in order.
func (s *selector) expand(pattern string) ([]string, error) {
	pattern = path.Join("/", pattern)
	if !s.isPattern(pattern) {
		return []string{pattern}, nil
	}
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, fmt.Errorf("the pattern %q: %w", pattern, err)
	}
	folders, err := s.expand(path.Dir(pattern))
	if err != nil {
		return nil, err
	}
	var matches []string
	for _, folder := range folders {
		e, err := s.find(folder, true)
		if err != nil {
			return nil, err
		}
		if !e.isFolder() {
			continue
		}
		names, err := list(e.path)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			if ok, _ := path.Match(path.Base(pattern), name); ok {
				matches = append(matches, path.Join(folder, name))
			}
		}
	}
	return matches, nil
}

func (s *selector) addSource(name string) error {
	e, err := s.find(name, s.Parents || !s.KeepLinks)
	if err != nil {
		return err
	}
	if e == nil {
		return fmt.Errorf("%q is a link to nothing in the source", name)
	}
	// A later source may replace a file that a link of this one would name.
	clear(s.out.names)
	if e.isFolder() {
		if err := s.write(roleContent, e); err != nil {
			return err
		}
		return s.walk(e, "")
	}
	base := path.Base(name)
	if excluded, err := s.exclude.MatchesOrParentMatches(base); err != nil || excluded {
		return err
	}
	if s.Unpack && e.is(unix.S_IFREG) {
		unpacked, err := s.unpack(e)
		if err != nil {
			return fmt.Errorf("unpack %q: %w", name, err)
		}
		if unpacked {
			return nil
		}
	}
	return s.write(roleLone+base, e)
}

// walk writes what is chosen in a folder, whose path in the source is below.
func (s *selector) walk(folder *entry, below string) error {
	names, err := list(folder.path)
	for i := 0; err == nil && i < len(names); i++ {
		err = s.visit(path.Join(folder.path, names[i]), path.Join(below, names[i]))
	}
	return err
}

func (s *selector) visit(file, name string) error {
	excluded, err := s.exclude.MatchesOrParentMatches(name)
	if err != nil || excluded && !s.exclude.Exclusions() {
		return err
	}
	included := true
	if s.include != nil {
		if included, err = s.include.MatchesOrParentMatches(name); err != nil {
			return err
		}
	}
	e, err := lookUp(file)
	if err != nil || e == nil {
		return err
	}
	if included && !excluded {
		for _, p := range s.parents {
			if err := s.write(roleParent+p.name, p.entry); err != nil {
				return err
			}
		}
		s.parents = nil
		if err := s.write(roleContent+name, e); err != nil || !e.isFolder() {
			return err
		}
		return s.walk(e, name)
	}
	if !e.isFolder() || !included && !s.mayHoldMatch(name) {
		return nil
	}
	s.parents = append(s.parents, parent{name, e})
	err = s.walk(e, name)
	s.parents = s.parents[:max(len(s.parents)-1, 0)]
	return err
}

// mayHoldMatch spares a walk of the whole source for a pattern that starts with plain names.
func (s *selector) mayHoldMatch(folder string) bool {
	plain := s.include.Patterns()[0].String()
	if i := strings.IndexAny(plain, wildcards+`\`); i >= 0 {
		plain = plain[:i]
	}
	return strings.HasPrefix(plain, folder+"/") || strings.HasPrefix(folder, plain)
}

func (s *selector) write(name string, e *entry) error {
	if e.is(unix.S_IFSOCK) {
		return nil
	}
	h, err := e.header()
	if err != nil {
		return err
	}
	if s.Disown {
		h.Uid, h.Gid = 0, 0
	}
	return s.out.add(name, e, h)
}

// unpack reports whether e is an archive. Only its content says so, and never its name.
func (s *selector) unpack(e *entry) (bool, error) {
	f, err := os.Open(e.path)
	if err != nil {
		return false, err
	}
	defer f.Close()
	plain, err := decompress(f)
	if err != nil {
		return false, nil
	}
	defer plain.Close()
	in := tar.NewReader(plain)
	h, err := next(in)
	if err != nil {
		return false, nil
	}
	for ; err == nil; h, err = next(in) {
		if err := s.out.WriteHeader(asUnpacked(h)); err != nil {
			return true, err
		}
		if _, err := io.CopyBuffer(s.out.Writer, in, s.out.buffer); err != nil {
			return true, err
		}
	}
	if !errors.Is(err, io.EOF) {
		return true, err
	}
	return true, nil
}

// next returns an archive's next file, with its names clean and relative.
func next(in *tar.Reader) (*tar.Header, error) {
	for {
		h, err := in.Next()
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return nil, err
		}
		switch h.Typeflag {
		case tar.TypeXGlobalHeader:
			continue
		case tar.TypeLink:
			h.Linkname = path.Join("/", h.Linkname)[1:]
		case tar.TypeCont, tar.TypeGNUSparse:
			h.Typeflag = tar.TypeReg
		}
		h.Name = path.Join("/", h.Name)[1:]
		return h, nil
	}
}

func asUnpacked(h *tar.Header) *tar.Header {
	out := &tar.Header{
		Format: tar.FormatPAX, Typeflag: h.Typeflag, Name: roleUnpacked + h.Name, Linkname: h.Linkname, Mode: h.Mode & 0o7777,
		Uid: h.Uid, Gid: h.Gid, ModTime: h.ModTime, Devmajor: h.Devmajor, Devminor: h.Devminor, PAXRecords: map[string]string{},
	}
	switch h.Typeflag {
	case tar.TypeReg:
		out.Size = h.Size
	case tar.TypeLink:
		out.Linkname = roleUnpacked + h.Linkname
	}
	for key, value := range h.PAXRecords {
		if strings.HasPrefix(key, xattrPrefix) {
			out.PAXRecords[key] = value
		}
	}
	return out
}
