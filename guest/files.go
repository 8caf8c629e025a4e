package guest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/guest/e2b"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/tree"
)

const allModes = fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky

// serveFiles does all of a request about files but its last reply.
func serveFiles(conn *protocol.Conn, r *protocol.Request) (*protocol.Entry, error) {
	path := string(r.Path)
	switch r.Op {
	case protocol.OpStat:
		return describe(path, os.Stat, r)
	case protocol.OpLstat:
		return describe(path, os.Lstat, r)
	case protocol.OpList:
		return nil, list(conn, path, r)
	case protocol.OpRead:
		return nil, read(conn, path, r.Offset)
	case protocol.OpRename:
		return nil, os.NewSyscallError("rename", syscall.Rename(path, string(r.To)))
	case protocol.OpRemove:
		if r.All {
			return nil, os.RemoveAll(path)
		}
		return nil, os.Remove(path)
	case protocol.OpWatch:
		return nil, watch(conn, path, r.All)
	case protocol.OpPack:
		return nil, tree.Pack(conn, path)
	case protocol.OpPrepare:
		return nil, e2b.Own().Prepare()
	}

	u, err := lookUpUser(string(r.User))
	if err != nil {
		return nil, err
	}
	switch r.Op {
	case protocol.OpWrite:
		if r.Options.InPlace {
			return nil, writeInPlace(path, conn.Body(), r, u)
		}
		return nil, write(path, conn.Body(), r.Mode, u)
	case protocol.OpMkdir:
		return nil, mkdir(path, r.Mode, r.All, u)
	case protocol.OpUnpack:
		return nil, tree.Unpack(conn, path, string(r.To), tree.Options{
			MaxBytes: math.MaxInt64, MaxEntries: math.MaxInt64, Modes: allModes, UID: int(u.Uid), GID: int(u.Gid),
		})
	}
	return nil, fmt.Errorf("request %q: %w", r.Op, syscall.ENOSYS)
}

func describe(path string, stat func(string) (fs.FileInfo, error), r *protocol.Request) (*protocol.Entry, error) {
	info, err := stat(path)
	if err != nil {
		return nil, err
	}
	entry, err := tree.Describe(info.Name(), path, info)
	if prefix := r.Options.AttributePrefix; err == nil && prefix != "" {
		addDetails(entry, path, prefix)
	}
	return entry, err
}

func list(conn *protocol.Conn, path string, r *protocol.Request) error {
	folder, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	for {
		names, err := folder.Readdirnames(256)
		if errors.Is(err, io.EOF) {
			return nil
		}
		for i := 0; err == nil && i < len(names); i++ {
			var entry *protocol.Entry
			if entry, err = describe(path+"/"+names[i], os.Lstat, r); err == nil {
				err = conn.Send(protocol.Reply{Entry: entry})
			} else if errors.Is(err, fs.ErrNotExist) {
				err = nil
			}
		}
		if err != nil {
			return err
		}
	}
}

func read(conn *protocol.Conn, path string, offset int64) error {
	f, info, err := openRegular(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if offset != 0 {
		if _, err := f.Seek(offset, io.SeekStart); err != nil {
			return err
		}
	}
	entry, err := tree.Describe(info.Name(), path, info)
	if err != nil {
		return err
	}
	if err := conn.Send(protocol.Reply{Entry: entry}); err != nil {
		return err
	}
	return errors.Join(conn.SendAll(f))
}

func write(path string, content io.Reader, mode fs.FileMode, u user) error {
	// As any write would, this goes to the file that a link names.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	// The rename would replace a device or a FIFO.
	if err := checkWritable(path); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".bulkhead-")
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	if err = errors.Join(err, f.Chown(int(u.Uid), int(u.Gid)), f.Chmod(mode&allModes), f.Close()); err == nil {
		err = os.NewSyscallError("rename", syscall.Rename(f.Name(), path))
	}
	if err != nil {
		_ = os.Remove(f.Name()) // the first failure is the one to report
	}
	return err
}

func mkdir(path string, mode fs.FileMode, parents bool, u user) error {
	if parents {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			return nil
		}
		if parent := filepath.Dir(path); parent != path {
			if err := mkdir(parent, mode, true, u); err != nil {
				return err
			}
		}
	}
	if err := os.Mkdir(path, mode&allModes); err != nil {
		if info, _ := os.Stat(path); parents && info != nil && info.IsDir() {
			return nil
		}
		return err
	}
	return errors.Join(os.Chown(path, int(u.Uid), int(u.Gid)), os.Chmod(path, mode&allModes))
}
