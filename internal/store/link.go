package store

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// link gives f the name path, durably, and returns its checksum. It copies f if
// it is foreign, has lost its last name, or lies where links cannot be made.
func (s *Store) link(f *File, path string) (_ string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.Foreign != "" && f.twin == nil {
		f.twin, _ = os.Open(s.Path(copiesDir, f.Foreign)) // there may be none yet
	}
	source := f.twin
	if source == nil && f.Foreign == "" {
		source = f.file
	}
	if source == nil || unix.Linkat(unix.AT_FDCWD, procPath(source), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW) != nil {
		if source, err = s.copyTo(f, path); err != nil {
			return "", err
		}
		_ = f.twin.Close()
		f.twin = source
	}
	if f.sum == "" {
		if f.sum, err = s.checksum(source); err != nil {
			return "", err
		}
	}
	return f.sum, source.Sync()
}

func (s *Store) copyTo(f *File, path string) (*os.File, error) {
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(copySparse(out, f.file), out.Sync(), out.Close()); err != nil {
		return nil, err
	}
	if f.Foreign != "" {
		// A file that was renamed over has only lost its name.
		if now := version(f.FD()); now != f.Foreign && (isLinked(f.file) || withoutCtime(now) != withoutCtime(f.Foreign)) {
			return nil, fmt.Errorf("%s has changed since the sandbox was created", f.file.Name())
		}
		_ = os.Link(path, s.Path(copiesDir, f.Foreign)) // at worst it is copied again
	}
	return os.Open(path)
}

func withoutCtime(version string) string {
	for i := len(version) - 1; i > 0; i-- {
		if version[i] == '-' {
			return version[:i]
		}
	}
	return version
}

// checksum is the SHA-256 of each block that is not all zeros, after its offset,
// and then of the length. So it does not depend on where the holes are. It is
// remembered until the file is written or the host restarts.
func (s *Store) checksum(f *os.File) (string, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &stat); err != nil {
		return "", os.NewSyscallError("fstat", err)
	}
	memo := s.memoPath(&stat)
	if sum, err := os.Readlink(memo); err == nil {
		return sum, nil
	}
	hash := sha256.New()
	var number [8]byte
	err := eachBlock(f, func(offset int64, block []byte) error {
		hash.Write(binary.LittleEndian.AppendUint64(number[:0], uint64(offset)))
		hash.Write(block)
		return nil
	})
	if err != nil {
		return "", err
	}
	hash.Write(binary.LittleEndian.AppendUint64(number[:0], uint64(stat.Size)))
	sum := hex.EncodeToString(hash.Sum(nil))

	// A write in the same tick of the clock as the last would not show.
	if time.Since(time.Unix(stat.Mtim.Unix())) > 20*time.Millisecond && errors.Is(os.Symlink(sum, memo), fs.ErrNotExist) {
		s.startMemos()
		_ = os.Symlink(sum, memo) // at worst it is computed again
	}
	return sum, nil
}

func (s *Store) memoPath(stat *unix.Stat_t) string {
	return s.Path(sumsDir, s.bootID, fmt.Sprintf("%x-%x-%x-%x", stat.Dev, stat.Ino, stat.Size, stat.Mtim.Nano()))
}

// startMemos makes this boot's folder, and removes earlier boots'. They only save time.
func (s *Store) startMemos() {
	boots, _ := s.names(sumsDir)
	for _, boot := range boots {
		if boot != s.bootID {
			_ = os.RemoveAll(s.Path(sumsDir, boot))
		}
	}
	_ = os.Mkdir(s.Path(sumsDir, s.bootID), 0o700)
}

// removeFolder removes a folder of links, and then the copies that nothing uses.
func (s *Store) removeFolder(dir string) error {
	entries, _ := os.ReadDir(dir) // RemoveAll says if this matters
	for _, e := range entries {
		s.removeIfLast(filepath.Join(dir, e.Name()))
	}
	err := os.RemoveAll(dir)
	copies, _ := s.names(copiesDir)
	for _, name := range copies {
		s.removeIfLast(s.Path(copiesDir, name))
	}
	return err
}

func (s *Store) removeIfLast(path string) {
	var stat unix.Stat_t
	if unix.Lstat(path, &stat) == nil && stat.Nlink == 1 {
		_, _ = unix.Unlink(s.memoPath(&stat)), unix.Unlink(path) // another process may be first
	}
}
