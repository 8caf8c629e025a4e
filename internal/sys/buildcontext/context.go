// Package buildcontext holds the files that a Dockerfile may copy: a folder less what its
// .dockerignore lists, or the tar stream that a client made of one.
//
// It trusts neither. A link is only ever read as text, and resolved as if the context were
// the root. Nothing from a stream is made as a file on the host. The client uses this
// package, so it builds for macOS and Windows too.
package buildcontext

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/moby/patternmatcher"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Limits on what is read of a context.
const (
	MaxBytes   = 64 << 30
	MaxEntries = 1_000_000
	// maxNames bounds the bytes of names and link targets, which are held in memory.
	maxNames = 128 << 20
	maxPath  = 4096
)

// Context is a tree of files, folders and links. It is for one goroutine at a time.
type Context struct {
	root    *node
	storage storage
	// These count what has been listed.
	entries, names int64
}

// storage is where the files are.
type storage interface {
	// list fills in a folder's children.
	list(ctx context.Context, c *Context, folder *node) error
	open(file *node) (io.ReadCloser, error)
	Close() error
}

type node struct {
	parent *node
	name   string
	mode   fs.FileMode
	// children is nil until a folder has been listed.
	children map[string]*node
	size     int64
	modified time.Time
	target   string
	// sum is a file's SHA-256, once that is known.
	sum []byte

	offset  int64                    // in a spool
	ignored patternmatcher.MatchInfo // of a folder on the host
}

func newContext(s storage) *Context {
	return &Context{root: &node{mode: fs.ModeDir | 0o755}, storage: s}
}

// Close releases the folder or the spool.
func (c *Context) Close() error { return c.storage.Close() }

// path is relative to the context, whose own is ".".
func (n *node) path() string {
	if n.parent == nil {
		return "."
	}
	var names []string
	for ; n.parent != nil; n = n.parent {
		names = append(names, n.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

func (n *node) isLink() bool { return n.mode&fs.ModeSymlink != 0 }

// children returns what a folder holds, and nothing for any other node.
func (c *Context) children(ctx context.Context, n *node) (map[string]*node, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if n.children == nil && n.mode.IsDir() {
		if err := c.storage.list(ctx, c, n); err != nil {
			n.children = nil
			return nil, err
		}
	}
	return n.children, nil
}

func inOrder(children map[string]*node) []*node {
	return slices.SortedFunc(maps.Values(children), func(a, b *node) int { return strings.Compare(a.name, b.name) })
}

// add puts a node in its parent.
func (c *Context) add(n *node) error {
	c.entries++
	c.names += int64(len(n.name) + len(n.target))
	switch {
	case c.entries > MaxEntries:
		return tooLarge(MaxEntries, "files")
	case c.names > maxNames:
		return tooLarge(maxNames, "bytes of names")
	}
	n.parent.children[n.name] = n
	return nil
}

func tooLarge(limit int64, what string) error {
	return fmt.Errorf("the context has more than %d %s, which is %w; list what the build does not need in .dockerignore", limit, what, api.ErrImageLimit)
}
