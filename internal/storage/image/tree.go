package image

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
)

// tree is an image's file system, in memory but for the files' data and the stored folders
// that nothing has looked into.
type tree struct {
	root   *erofs.Node
	disk   *erofs.Writer
	budget *budget

	// A whiteout hides only what lower layers made, wherever it stands in its
	// own. These two are reset for each layer.
	fresh  map[dirent]struct{}      // what this layer made, and the folders above
	pruned map[*erofs.Node]struct{} // folders that hold nothing older
}

type dirent struct {
	dir  *erofs.Node
	name string
}

// step is one component of a resolved path. Its node is nil if it does not exist.
type step struct {
	name string
	node *erofs.Node
}

func newTree(disk *erofs.Writer, b *budget) *tree {
	return &tree{root: impliedDir(), disk: disk, budget: b}
}

func impliedDir() *erofs.Node { return &erofs.Node{Mode: unix.S_IFDIR | 0o755} }

// resolve follows every link in path as a process confined to the tree would,
// except that it goes on through what is missing. The first step is the root.
func (t *tree) resolve(path string) ([]step, error) {
	steps := append(make([]step, 0, 16), step{node: t.root})
	for links, looked := 0, 0; path != ""; looked++ {
		if looked > maxPathSteps || len(steps) > maxDepth {
			return nil, fmt.Errorf("the path is %w of %d folders deep or %d steps long", ErrLimit, maxDepth, maxPathSteps)
		}
		var name string
		name, path, _ = strings.Cut(path, "/")
		if name == "" || name == "." {
			continue
		}
		if name == ".." {
			steps = steps[:max(len(steps)-1, 1)]
			continue
		}
		node := t.child(last(steps), name)
		if node == nil || !node.IsSymlink() {
			steps = append(steps, step{name, node})
			continue
		}
		links++
		if links > maxSymlinks {
			return nil, errors.New("too many levels of symbolic links")
		}
		if strings.HasPrefix(node.Target, "/") {
			steps = steps[:1]
		}
		path = node.Target + "/" + path
	}
	return steps, nil
}

func last(steps []step) *erofs.Node { return steps[len(steps)-1].node }

func (t *tree) child(dir *erofs.Node, name string) *erofs.Node {
	if dir == nil {
		return nil
	}
	t.disk.Open(dir)
	return dir.Children[name]
}

// makeDirs creates the folders that steps lacks and returns the last.
func (t *tree) makeDirs(steps []step) (*erofs.Node, error) {
	dir := t.root
	for _, s := range steps[1:] {
		if s.node == nil {
			if err := t.budget.addEntry(len(s.name)); err != nil {
				return nil, err
			}
			s.node = impliedDir()
		}
		if !s.node.IsDir() {
			return nil, fmt.Errorf("%q is not a folder", s.name)
		}
		if err := t.link(dir, s.name, s.node); err != nil {
			return nil, err
		}
		dir = s.node
	}
	return dir, nil
}

// link lists node in dir as a part of this layer, in place of what was there.
func (t *tree) link(dir *erofs.Node, name string, node *erofs.Node) error {
	t.disk.Open(dir)
	if _, ok := t.fresh[dirent{dir, name}]; ok && dir.Children[name] == node {
		return nil
	}
	if err := erofs.CheckName(name); err != nil {
		return err
	}
	// name is a slice of a tar header, which can be a megabyte long.
	name = strings.Clone(name)
	if dir.Children == nil {
		dir.Children = map[string]*erofs.Node{}
	}
	dir.Children[name] = node
	t.fresh[dirent{dir, name}] = struct{}{}
	return nil
}

// hide removes what lower layers put at or under name.
func (t *tree) hide(dir *erofs.Node, name string) {
	t.disk.Open(dir)
	if _, ok := t.fresh[dirent{dir, name}]; !ok {
		delete(dir.Children, name)
	} else if node := dir.Children[name]; node.IsDir() {
		t.hideChildren(node)
	}
}

func (t *tree) hideChildren(dir *erofs.Node) {
	// Without this, a layer of repeated whiteouts would take quadratic time.
	if _, ok := t.pruned[dir]; ok {
		return
	}
	t.pruned[dir] = struct{}{}
	t.disk.Open(dir)
	for name := range dir.Children {
		t.hide(dir, name)
	}
}
