package store

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// link gives f the name path, durably, and returns its checksum. It copies f if
// it is foreign, has lost its last name, or lies where links cannot be made.
func (s *Store) link(f *File, path string) (_ string, err error) {
	if f.unsealed {
		return "", errors.New("a layer that is not sealed cannot be stored")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.Foreign != "" && f.twin == nil {
		f.twin, f.sum = s.findCopy(f.Foreign)
	}
	source, copied, err := s.place(f, path)
	if err != nil {
		return "", err
	}
	if f.sum == "" {
		if f.sum, err = s.checksum(source); err != nil {
			return "", err
		}
	}
	if err := source.Sync(); err != nil {
		return "", err
	}
	if copied && f.Foreign != "" {
		_ = os.Link(path, s.Path(copiesDir, f.Foreign+"."+f.sum)) // at worst it is copied again
	}
	return f.sum, nil
}

// place gives f, or else a copy of it, the name path. The caller holds f.mu.
func (s *Store) place(f *File, path string) (source *os.File, copied bool, err error) {
	source = f.twin
	if source == nil && f.Foreign == "" {
		source = f.file
	}
	copied = source == nil
	if !copied {
		err := unix.Linkat(unix.AT_FDCWD, procPath(source), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
			return nil, false, &os.PathError{Op: "link", Path: path, Err: err}
		}
		copied = err != nil
	}
	if copied {
		if source, err = s.copyTo(f, path); err != nil {
			return nil, false, err
		}
		_ = f.twin.Close()
		f.twin, f.synced = source, true
	}
	if copied || f.letGo == nil {
		s.hold(f, source)
	}
	return source, copied, nil
}

// findCopy opens the copy of a foreign file, if there is one and it is whole.
func (s *Store) findCopy(version string) (_ *os.File, sum string) {
	names, _ := s.names(copiesDir) // at worst it is copied again
	for _, name := range names {
		want, ok := strings.CutPrefix(name, version+".")
		if !ok {
			continue
		}
		if f, err := os.Open(s.Path(copiesDir, name)); err == nil {
			if sum, _ := s.checksum(f); sum == want {
				return f, sum
			}
			_, _ = f.Close(), os.Remove(f.Name())
		}
	}
	return nil, ""
}

func (s *Store) copyTo(f *File, path string) (*os.File, error) {
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(layer.CopySparse(out, f.file), out.Sync(), out.Close()); err != nil {
		return nil, err
	}
	if f.Foreign != "" {
		if path, changed := f.Changed(); changed {
			return nil, fmt.Errorf("%s has changed since the sandbox was created", path)
		}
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
	err := layer.EachBlock(f, func(offset int64, block []byte) error {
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
