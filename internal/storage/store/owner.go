package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
)

// Each process that uses the store holds a lock on a file in ownersDir. One that
// can be locked is what a crash has left. Its lines are the notes.

// passing starts the names of owners that anyone may reclaim.
const passing = "p"

func (s *Store) claim() error {
	named := s.Owner != ""
	for {
		if !named {
			s.Owner = passing + NewID()
		}
		f, err := os.OpenFile(s.Path(ownersDir, s.Owner), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
		if err != nil {
			return err
		}
		err = lock(f, unix.LOCK_EX)
		if err == nil && isLinked(f) {
			s.owner = f
			return nil
		}
		_ = f.Close()
		if err != nil && (named || !errors.Is(err, ErrBusy)) {
			return fmt.Errorf("the state folder %s: %w", s.Name(), err)
		}
		// Another process took the new file for a dead owner's.
	}
}

func isLinked(f *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(f.Fd()), &stat) == nil && stat.Nlink > 0
}

// Note records a line for whoever reclaims this owner after a crash.
func (s *Store) Note(line string) error {
	if notes, err := s.Notes(); err != nil || slices.Contains(notes, line) {
		return err
	}
	_, err := s.owner.WriteString(line + "\n")
	return err
}

// Notes returns this owner's notes, which for a named one include earlier ones.
func (s *Store) Notes() ([]string, error) { return readNotes(s.owner) }

func readNotes(f *os.File) ([]string, error) {
	text, err := io.ReadAll(io.NewSectionReader(f, 0, 1<<20))
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' }), err
}

// Reclaim removes what dead owners left in the store, once outside has removed
// what they left elsewhere. Call it before any other use of s. What a named owner's
// predecessor left waits for Settle.
func (s *Store) Reclaim(outside func(owner string, notes []string) error) error {
	defer s.User().Act()()
	owners, err := s.names(ownersDir)
	if !strings.HasPrefix(s.Owner, passing) {
		var failure error
		s.inherited, failure = s.scratchOf(s.Owner)
		err = errors.Join(err, failure)
	}
	for _, owner := range owners {
		if owner != s.Owner && strings.HasPrefix(owner, passing) {
			err = errors.Join(err, s.reclaim(owner, outside))
		}
	}
	return err
}

func (s *Store) reclaim(owner string, outside func(string, []string) error) error {
	f, err := os.OpenFile(s.Path(ownersDir, owner), os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer f.Close()
	if lock(f, unix.LOCK_EX) != nil || !isLinked(f) {
		return nil
	}
	notes, err := readNotes(f)
	left, unlisted := s.scratchOf(owner)
	done := account.Root.Act()
	err = errors.Join(err, unlisted, outside(owner, notes))
	done()
	if err := errors.Join(err, s.removeScratch(left)); err != nil {
		return err
	}
	return os.Remove(f.Name())
}

// Settle removes what a named owner's predecessor left, apart from the last names of
// the files that have been adopted since.
func (s *Store) Settle() error {
	defer s.User().Act()()
	return s.removeScratch(s.inherited)
}

func (s *Store) scratchOf(owner string) ([]string, error) {
	names, err := s.names(scratchDir)
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, owner+"-") }), err
}

func (s *Store) removeScratch(names []string) (err error) {
	for _, name := range names {
		path := s.Path(scratchDir, name)
		s.anchorIfHeld(path)
		err = errors.Join(err, s.removeFolder(path))
	}
	return err
}

// Close gives up the store. With clean set, this owner has left nothing behind.
func (s *Store) Close(clean bool) (err error) {
	defer s.User().Act()()
	if clean {
		err = os.Remove(s.owner.Name())
	}
	return errors.Join(err, Unlock(s.owner), s.folder.Close())
}
