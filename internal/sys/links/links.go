// Package links decides where a copy out of a guest goes, and which of its symbolic links
// may arrive. It does not trust a link's name or target.
package links

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
)

// Destination returns the folder that takes the content of the guest's folder source.
//
// The guest chooses whether a path is a file or a folder. So where a file would go inside
// the destination under its own name, a folder does too, and cannot merge over what is there.
func Destination(source, destination string) (string, error) {
	name := path.Base(source)
	last := filepath.Base(destination)
	inside := last == "." || last == ".." || os.IsPathSeparator(destination[len(destination)-1])
	if !inside || name == "." || name == ".." || name == "/" {
		return destination, nil
	}
	destination += string(filepath.Separator) + name
	if info, err := os.Lstat(destination); err == nil && !info.IsDir() {
		return "", fmt.Errorf("the guest has a folder, and %q is none: %w", destination, fs.ErrExist)
	}
	return destination, nil
}

// Link is a symbolic link of a copy. Name is a slash-separated path from the copy's top.
type Link struct {
	Name, Target string
	Make         func() error
}

// Copy is a copy whose files and folders have all arrived.
type Copy struct {
	Root *os.Root
	// IsFolder reports whether the copy has a true folder of that name.
	IsFolder func(name string) bool
	// LeftOut hears of each link that does not arrive.
	LeftOut func(name, target string)
}

// Place makes the links that stay inside the copy.
func (c Copy) Place(links []Link) error {
	var made []Link
	var err error
	for _, link := range links {
		if place, ok := c.follow(link); !ok || !c.holds(place) {
			c.LeftOut(link.Name, link.Target)
		} else if err = link.Make(); err != nil {
			break
		} else {
			made = append(made, link)
		}
	}
	// One may lead through a later one, to a link that was in the destination already.
	for _, link := range made {
		if !c.holds(link.Name) {
			err = errors.Join(err, c.Root.Remove(filepath.FromSlash(link.Name)))
			c.LeftOut(link.Name, link.Target)
		}
	}
	return err
}

// follow returns the name that a link stands for. It takes ".." only out of a true folder,
// since after a link it would lead somewhere other than it seems to.
func (c Copy) follow(link Link) (place string, ok bool) {
	if path.IsAbs(link.Target) || filepath.IsAbs(link.Target) {
		return "", false
	}
	place = path.Dir(link.Name)
	for step := range strings.SplitSeq(filepath.ToSlash(link.Target), "/") {
		if step == ".." && (place == "." || !c.IsFolder(place)) {
			return "", false
		}
		place = path.Join(place, step)
	}
	return place, true
}

// holds reports whether a name leads to something inside the root, or to nothing.
func (c Copy) holds(name string) bool {
	_, err := c.Root.Stat(filepath.FromSlash(name))
	return err == nil || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}
