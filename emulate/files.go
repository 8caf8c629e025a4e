package emulate

import (
	"cmp"
	"errors"
	"io/fs"
	"math/bits"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/hugelgupf/p9/fsimpl/templatefs"
	"github.com/hugelgupf/p9/p9"
	"golang.org/x/sys/unix"
)

// servedFile shows one of this machine's files over 9P, for an emulator that has no
// server of its own. The library's localfs drops names from long folders, and has no chmod.
type servedFile struct {
	p9.DefaultWalkGetAttr
	templatefs.NotImplementedFile

	path     string
	writable bool
	file     *os.File      // once open
	entries  []fs.DirEntry // as they were when the listing began
}

// serveFiles returns when conn is closed.
func serveFiles(conn *os.File, dir string, writable bool) {
	_ = p9.NewServer(&servedFile{path: dir, writable: writable}).Handle(conn, conn) // the host has ended
}

func (f *servedFile) at(names ...string) *servedFile {
	return &servedFile{path: filepath.Join(f.path, filepath.Join(names...)), writable: f.writable}
}

func (f *servedFile) Attach() (p9.File, error) { return f.at(), nil }

func (f *servedFile) Walk(names []string) ([]p9.QID, p9.File, error) {
	qids := make([]p9.QID, len(names))
	for i := range names {
		var err error
		if qids[i], err = f.at(names[:i+1]...).qid(); err != nil {
			return nil, nil, err
		}
	}
	return qids, f.at(names...), nil
}

func (f *servedFile) qid() (p9.QID, error) {
	qid, _, _, err := f.GetAttr(p9.AttrMask{})
	return qid, err
}

func (f *servedFile) GetAttr(asked p9.AttrMask) (qid p9.QID, _ p9.AttrMask, attr p9.Attr, err error) {
	var s unix.Stat_t
	if f.file != nil {
		err = unix.Fstat(int(f.file.Fd()), &s)
	} else {
		err = unix.Lstat(f.path, &s)
	}
	attr = p9.Attr{
		Mode: p9.FileMode(s.Mode), UID: p9.UID(s.Uid), GID: p9.GID(s.Gid), NLink: p9.NLink(s.Nlink), RDev: p9.Dev(s.Rdev),
		Size: uint64(s.Size), BlockSize: uint64(s.Blksize), Blocks: uint64(s.Blocks),
		ATimeSeconds: uint64(s.Atim.Sec), ATimeNanoSeconds: uint64(s.Atim.Nsec),
		MTimeSeconds: uint64(s.Mtim.Sec), MTimeNanoSeconds: uint64(s.Mtim.Nsec),
		CTimeSeconds: uint64(s.Ctim.Sec), CTimeNanoSeconds: uint64(s.Ctim.Nsec),
	}
	// Inodes count up from the low bits, and devices down from the high ones.
	return p9.QID{Type: attr.Mode.QIDType(), Path: s.Ino ^ bits.Reverse64(s.Dev)>>1}, asked, attr, err
}

func (f *servedFile) StatFS() (p9.FSStat, error) {
	var s unix.Statfs_t
	err := unix.Statfs(f.path, &s)
	return p9.FSStat{
		Type: unix.V9FS_MAGIC, BlockSize: uint32(s.Bsize), Blocks: s.Blocks, BlocksFree: s.Bfree, BlocksAvailable: s.Bavail,
		Files: s.Files, FilesFree: s.Ffree, NameLength: uint32(s.Namelen),
	}, err
}

func (f *servedFile) Open(flags p9.OpenFlags) (_ p9.QID, _ uint32, err error) {
	if !f.writable && flags.Mode() != p9.ReadOnly {
		return p9.QID{}, 0, syscall.EROFS
	}
	if f.file, err = os.OpenFile(f.path, int(flags.Mode()), 0); err != nil {
		return p9.QID{}, 0, err
	}
	qid, err := f.qid()
	return qid, 0, err
}

func (f *servedFile) Readdir(offset uint64, count uint32) (list p9.Dirents, err error) {
	if offset == 0 {
		if f.entries, err = os.ReadDir(f.path); err != nil {
			return nil, err
		}
	}
	// The server cuts the list to count bytes, and an entry takes more than this.
	const leastEntry = 24
	for i := offset; i < uint64(len(f.entries)) && len(list) < int(count/leastEntry); i++ {
		name := f.entries[i].Name()
		if qid, _, attr, err := f.at(name).GetAttr(p9.AttrMask{}); err == nil {
			// Linux takes this for a d_type, which is the top of the mode.
			list = append(list, p9.Dirent{QID: qid, Offset: i + 1, Type: p9.QIDType(attr.Mode >> 12), Name: name})
		}
	}
	return list, nil
}

func (f *servedFile) ReadAt(p []byte, offset int64) (int, error)  { return f.file.ReadAt(p, offset) }
func (f *servedFile) WriteAt(p []byte, offset int64) (int, error) { return f.file.WriteAt(p, offset) }
func (f *servedFile) Readlink() (string, error)                   { return os.Readlink(f.path) }
func (f *servedFile) FSync() error                                { return f.file.Sync() }
func (f *servedFile) GetXattr(string) ([]byte, error)             { return nil, syscall.ENODATA }
func (f *servedFile) ListXattrs() ([]string, error)               { return nil, syscall.EOPNOTSUPP }
func (f *servedFile) Renamed(dir p9.File, name string)            { f.path = pathIn(dir, name) }

// Lock leaves locks to the host's kernel, which takes its own first.
func (f *servedFile) Lock(int, p9.LockType, p9.LockFlags, uint64, uint64, string) (p9.LockStatus, error) {
	return p9.LockStatusOK, nil
}

func (f *servedFile) Close() error {
	if f.file == nil {
		return nil
	}
	return f.file.Close()
}

func pathIn(dir p9.File, name string) string { return dir.(*servedFile).at(name).path }

// change is the one way to anything that changes a name or its attributes.
func (f *servedFile) change(do func(path string) error) error {
	if !f.writable {
		return syscall.EROFS
	}
	return do(f.path)
}

func (f *servedFile) create(do func(path string) error) (p9.QID, error) {
	if err := f.change(do); err != nil {
		return p9.QID{}, err
	}
	return f.qid()
}

func (f *servedFile) Create(name string, flags p9.OpenFlags, mode p9.FileMode, _ p9.UID, _ p9.GID) (p9.File, p9.QID, uint32, error) {
	made := f.at(name)
	qid, err := made.create(func(path string) (err error) {
		made.file, err = os.OpenFile(path, int(flags.Mode())|os.O_CREATE|os.O_EXCL, mode.OSMode())
		return err
	})
	return made, qid, 0, err
}

func (f *servedFile) Mkdir(name string, mode p9.FileMode, _ p9.UID, _ p9.GID) (p9.QID, error) {
	return f.at(name).create(func(path string) error { return unix.Mkdir(path, uint32(mode)) })
}

func (f *servedFile) Symlink(target, name string, _ p9.UID, _ p9.GID) (p9.QID, error) {
	return f.at(name).create(func(path string) error { return unix.Symlink(target, path) })
}

func (f *servedFile) Link(target p9.File, name string) error {
	return f.at(name).change(func(path string) error { return unix.Link(pathIn(target, ""), path) })
}

func (f *servedFile) RenameAt(name string, dir p9.File, newName string) error {
	return f.at(name).change(func(path string) error { return unix.Rename(path, pathIn(dir, newName)) })
}

func (f *servedFile) UnlinkAt(name string, _ uint32) error { return f.at(name).change(os.Remove) }

// SetAttr leaves owners alone, since the emulator need not be root.
func (f *servedFile) SetAttr(set p9.SetAttrMask, attr p9.SetAttr) error {
	return f.change(func(path string) (err error) {
		if set.Permissions {
			err = unix.Chmod(path, uint32(attr.Permissions))
		}
		if set.Size {
			err = errors.Join(err, unix.Truncate(path, int64(attr.Size)))
		}
		if set.MTime {
			var given time.Time
			if set.MTimeNotSystemTime {
				given = time.Unix(int64(attr.MTimeSeconds), int64(attr.MTimeNanoSeconds))
			}
			err = errors.Join(err, os.Chtimes(path, time.Time{}, cmp.Or(given, time.Now())))
		}
		return err
	})
}
