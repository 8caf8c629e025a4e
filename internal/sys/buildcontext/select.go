package buildcontext

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"

	"github.com/bulkhead-vm/bulkhead/api"
)

// maxLinks is how many links one path may pass through, as in Linux.
const maxLinks = 40

// Query names some of a context, as a COPY does.
type Query struct {
	Paths []string
	// Literal means that Paths have no wildcards. With Parents, ** stands for any number of folders.
	Literal, Parents bool
	// Exclude is matched against paths from the top of each folder that Paths names.
	Exclude []string
}

// Selection is what a query matched, with the folders and links that lead to it. So the same
// query finds the same files in its tar stream, and no other file counts for its digest.
type Selection struct {
	context *Context
	chosen  map[*node]bool
}

type selector struct {
	Selection
	Query
	ctx     context.Context
	exclude *patternmatcher.PatternMatcher
	// whole holds the folders that have been taken with their content.
	whole map[*node]bool
}

// Select fails with [fs.ErrNotExist] if a path that has no wildcard names nothing.
func (c *Context) Select(ctx context.Context, q Query) (*Selection, error) {
	s, err := c.newSelector(ctx, q)
	if err != nil {
		return nil, err
	}
	err = s.eachMatch(func(n *node) error { return s.take(n, "", patternmatcher.MatchInfo{}) })
	return &s.Selection, err
}

// Check fails as Select would for a missing path, and looks into no folder that a path names.
func (c *Context) Check(ctx context.Context, q Query) error {
	s, err := c.newSelector(ctx, q)
	if err != nil {
		return err
	}
	return s.eachMatch(func(*node) error { return nil })
}

func (c *Context) newSelector(ctx context.Context, q Query) (_ *selector, err error) {
	s := &selector{Selection: Selection{c, map[*node]bool{}}, Query: q, ctx: ctx, whole: map[*node]bool{}}
	// Choosing too much costs only a miss of the cache, so the harder cases are left to the copy.
	if q.Parents || slices.ContainsFunc(q.Exclude, func(pattern string) bool { return strings.Contains(pattern, "!") }) {
		q.Exclude = nil
	}
	s.exclude, err = patternmatcher.New(q.Exclude)
	return s, err
}

func (s *selector) isWild(text string) bool { return !s.Literal && strings.ContainsAny(text, `*?[`) }

func (s *selector) eachMatch(use func(*node) error) error {
	for _, name := range s.Paths {
		found, err := s.match(name)
		if err != nil {
			return err
		}
		if len(found) == 0 && !s.isWild(name) {
			return fmt.Errorf("%w source %.200q: %w in the context, or .dockerignore lists it", api.ErrInvalid, name, fs.ErrNotExist)
		}
		for _, n := range found {
			if err := use(n); err != nil {
				return err
			}
		}
	}
	return nil
}

// match returns the files and folders that a path leads to.
func (s *selector) match(name string) ([]*node, error) {
	found := []*node{s.context.root}
	for part := range strings.SplitSeq(path.Join("/", name)[1:], "/") {
		if s.Parents && strings.Contains(part, "**") && part != "**" {
			break // it may match at any depth
		}
		var next []*node
		seen := map[*node]bool{}
		add := func(n *node) bool {
			fresh := n != nil && !seen[n]
			if fresh {
				seen[n], next = true, append(next, n)
			}
			return fresh
		}
		for _, at := range found {
			if err := s.step(at, part, add); err != nil {
				return nil, err
			}
		}
		found = next
	}
	return found, nil
}

// step gives add what one part of a path leads to from at. add reports whether that is new.
func (s *selector) step(at *node, part string, add func(*node) bool) error {
	if !s.isWild(part) {
		n, err := s.follow(at, part, new(int))
		add(n)
		return err
	}
	children, err := s.context.children(s.ctx, at)
	if err != nil {
		return err
	}
	anyDepth := s.Parents && part == "**"
	if anyDepth && !add(at) {
		return nil
	}
	for name, child := range children {
		matches, err := path.Match(part, name)
		switch {
		case err != nil:
			return fmt.Errorf("%w pattern %.200q: %w", api.ErrInvalid, part, err)
		case anyDepth && child.mode.IsDir():
			err = s.step(child, part, add)
		case matches && !anyDepth:
			child, err = s.follow(at, name, new(int))
			add(child)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// follow resolves name from at, and chooses the links on the way. It returns nil if nothing is there.
func (s *selector) follow(at *node, name string, links *int) (*node, error) {
	if path.IsAbs(name) {
		at = s.context.root
	}
	for part := range strings.SplitSeq(name, "/") {
		children, err := s.context.children(s.ctx, at)
		if err != nil {
			return nil, err
		}
		switch next := children[part]; {
		case part == "" || part == ".":
		case part == "..":
			s.choose(at) // or the way back would not be there
			at = cmp.Or(at.parent, at)
		case next == nil:
			return nil, nil
		case !next.isLink():
			at = next
		case *links == maxLinks:
			return nil, fmt.Errorf("%w context: %.200q leads through more than %d links", api.ErrInvalid, next.path(), maxLinks)
		default:
			*links++
			s.choose(next)
			if at, err = s.follow(at, next.target, links); at == nil {
				return nil, err
			}
		}
	}
	return at, nil
}

func (s *selector) choose(n *node) {
	for ; n != nil && !s.chosen[n]; n = n.parent {
		s.chosen[n] = true
	}
}

// take chooses n and what it holds. name is its path from the top of the copy.
func (s *selector) take(n *node, name string, above patternmatcher.MatchInfo) error {
	excluding := len(s.exclude.Patterns()) > 0
	if excluding && name != "" {
		excluded, matched, err := s.exclude.MatchesUsingParentResults(name, above)
		if excluded || err != nil {
			return err
		}
		above = matched
	}
	s.choose(n)
	if !n.mode.IsDir() || s.whole[n] {
		return nil
	}
	s.whole[n] = !excluding
	children, err := s.context.children(s.ctx, n)
	for base, child := range children {
		if err := s.take(child, path.Join(name, base), above); err != nil {
			return err
		}
	}
	return err
}
