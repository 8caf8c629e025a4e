package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
)

// entries is all that any package keeps at the top of a state folder.
var entries = []string{
	"format", ownersDir, scratchDir, sumsDir, copiesDir, volumesDir, disksDir, string(Snapshots), string(BootCaches), string(Suspended),
	"images", "keys", "gateway", "kept", "remotes", "live.json", "remote.key", "builds", "catalog", "uploads",
}

// HandOver gives the state folder in dir to u, and makes it if need be. It needs root.
//
// A process that has the folder open would go on making files that u cannot read, so the
// first time there must be none.
func HandOver(dir string, u account.User) error {
	s, err := Open(dir, "")
	if errors.Is(err, fs.ErrPermission) {
		// It has a mark and is root's all the same, as after a copy that kept no owners.
		return account.HandOver(dir, u, entries)
	}
	if err != nil {
		return err
	}
	if user := s.User(); user == nil || *user != u {
		err = s.checkAlone(u)
	}
	if err := errors.Join(err, s.Close(true)); err != nil {
		return err
	}
	return account.HandOver(dir, u, entries)
}

func (s *Store) checkAlone(u account.User) error {
	defer s.User().Act()()
	owners, err := s.names(ownersDir)
	for _, owner := range owners {
		f, gone := os.Open(s.Path(ownersDir, owner))
		if gone != nil {
			continue
		}
		busy := owner != s.Owner && errors.Is(lock(f, unix.LOCK_SH), ErrBusy)
		_ = f.Close()
		if busy {
			return fmt.Errorf("the state folder %s is %w, and has yet to be handed to user %d; end the other processes that use it", s.Name(), ErrBusy, u.UID)
		}
	}
	return err
}
