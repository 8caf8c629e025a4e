package store

import (
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// Linux cannot link a file again once it has lost its last name, so the next
// snapshot would have to copy it. A file that this process has open therefore
// gets an anchor, a name in scratchDir, when a folder that holds it is removed.

type inode struct{ device, number uint64 }

// holds counts the Files that are open on each inode that has had a name.
type holds struct {
	mu     sync.Mutex
	counts map[inode]int
	anchor map[inode]string
	lent   bool // to the next owner
}

// KeepAnchors leaves every anchor in place from now on, for a successor that will
// adopt the files.
func (s *Store) KeepAnchors() {
	s.holds.mu.Lock()
	defer s.holds.mu.Unlock()
	s.holds.lent = true
}

// hold counts f as a user of named, in place of whatever it used before.
func (s *Store) hold(f *File, named *os.File) {
	var stat unix.Stat_t
	_ = unix.Fstat(int(named.Fd()), &stat) // the descriptor is known to be good
	key, h := inode{stat.Dev, stat.Ino}, &s.holds
	if f.letGo != nil {
		f.letGo()
	}
	f.letGo = func() { s.letGo(key) }
	h.mu.Lock()
	defer h.mu.Unlock()
	h.counts[key]++
}

func (s *Store) letGo(key inode) {
	h, anchor := &s.holds, ""
	h.mu.Lock()
	h.counts[key]--
	if h.counts[key] == 0 && !h.lent {
		anchor = h.anchor[key]
		delete(h.counts, key)
		delete(h.anchor, key)
	}
	h.mu.Unlock()
	if anchor != "" {
		defer s.User().Act()()
		s.removeIfLast(anchor)
		_ = unix.Unlink(anchor) // it may be gone already
		s.RemoveUnusedCopies()
	}
}

func (s *Store) anchorIfHeld(path string) {
	var stat unix.Stat_t
	if unix.Lstat(path, &stat) != nil {
		return
	}
	key, h := inode{stat.Dev, stat.Ino}, &s.holds
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.counts[key] > 0 && h.anchor[key] == "" {
		if anchor := s.scratch(); unix.Rename(path, anchor) == nil { // at worst it is copied later
			h.anchor[key] = anchor
		}
	}
}

// removeFolder removes a folder of links, and then the copies that nothing uses.
func (s *Store) removeFolder(dir string) error {
	entries, _ := os.ReadDir(dir) // RemoveAll says if this matters
	for _, e := range entries {
		s.anchorIfHeld(filepath.Join(dir, e.Name()))
		s.removeIfLast(filepath.Join(dir, e.Name()))
	}
	err := os.RemoveAll(dir)
	s.RemoveUnusedCopies()
	return err
}

// RemoveUnusedCopies frees what was remembered for a sandbox or an image that has gone.
func (s *Store) RemoveUnusedCopies() {
	defer s.User().Act()()
	copies, _ := s.names(copiesDir) // the next removal tries again
	for _, name := range copies {
		s.removeIfLast(s.Path(copiesDir, name))
	}
}

func (s *Store) removeIfLast(path string) {
	var stat unix.Stat_t
	if unix.Lstat(path, &stat) == nil && stat.Nlink == 1 {
		_, _ = unix.Unlink(s.memoPath(&stat)), unix.Unlink(path) // another process may be first
	}
}
