package tree

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// ErrLimit means that a tree has too many entries or bytes.
var ErrLimit = errors.New("over the limit")

const maxPath = 4096

// Options says what a tree may do where it is unpacked.
type Options struct {
	// MaxBytes bounds the content and the names, and MaxEntries their number.
	MaxBytes, MaxEntries int64
	// Modes holds the bits of a mode that are kept.
	Modes fs.FileMode
	// UID and GID own what is made, unless they are -1.
	UID, GID int
}

// Unpack receives a tree and writes it at destination, and nowhere else.
//
// A folder is merged into the folder destination, which is made if need be. A
// lone file becomes destination, or goes into it as name if it is a folder or
// ends in a slash. Each file appears whole or not at all.
func Unpack(conn *protocol.Conn, destination, name string, o Options) error {
	u := &unpacker{Options: o, conn: conn, made: map[string]fs.FileMode{}}
	first, err := u.next()
	if err != nil {
		return err
	}
	if first == nil || first.Name != "." || first.Target != "" || first.Mode.Type()&^fs.ModeDir != 0 {
		return fmt.Errorf("%w: a tree must start with a file or a folder", protocol.ErrMalformed)
	}
	info, err := os.Stat(destination)
	existed := err == nil && info.IsDir()
	if !first.Mode.IsDir() && !existed && !strings.HasSuffix(destination, "/") {
		destination, name = filepath.Dir(destination), filepath.Base(destination)
	}
	if err := os.MkdirAll(destination, 0o755); err != nil {
		return err
	}
	if u.root, err = os.OpenRoot(destination); err != nil {
		return err
	}
	defer u.root.Close()

	if !first.Mode.IsDir() {
		first.Name = protocol.Text(name)
		err = u.file(first)
	} else if u.made["."] = fs.ModeDir; !existed {
		u.folders = append(u.folders, first)
	}
	for err == nil {
		var e *protocol.Entry
		if e, err = u.next(); e == nil {
			break
		}
		err = u.add(e)
	}
	// Folders get their modes and times last, and the deepest first.
	for _, e := range slices.Backward(u.folders) {
		err = errors.Join(err, u.finish(string(e.Name), e))
	}
	return err
}

type unpacker struct {
	Options
	conn    *protocol.Conn
	root    *os.Root
	made    map[string]fs.FileMode // the type of each entry so far
	folders []*protocol.Entry
	bytes   int64
	entries int64
}

func (u *unpacker) next() (*protocol.Entry, error) {
	var reply protocol.Reply
	if err := u.conn.Receive(&reply); err != nil {
		return nil, err
	}
	if reply.Error != nil {
		return nil, reply.Error
	}
	e := reply.Entry
	if e == nil {
		return nil, nil
	}
	if u.entries++; u.entries > u.MaxEntries {
		return nil, fmt.Errorf("the tree has more than %d entries: %w", u.MaxEntries, ErrLimit)
	}
	if len(e.Name) > maxPath || len(e.Target) > maxPath {
		return nil, fmt.Errorf("a path has more than %d bytes: %w", maxPath, ErrLimit)
	}
	if err := u.charge(int64(len(e.Name) + len(e.Target))); err != nil {
		return nil, err
	}
	return e, nil
}

func (u *unpacker) charge(n int64) error {
	if u.bytes += n; u.bytes > u.MaxBytes {
		return fmt.Errorf("the tree has more than %d bytes: %w", u.MaxBytes, ErrLimit)
	}
	return nil
}

func (u *unpacker) add(e *protocol.Entry) (err error) {
	name := string(e.Name)
	// An entry lies in a folder that this tree has made or checked, so no path
	// passes through a link. The root would hold even if one did.
	if _, again := u.made[name]; again || name != path.Clean(name) || !filepath.IsLocal(name) || u.made[path.Dir(name)] != fs.ModeDir {
		return fmt.Errorf("%w: the entry %q is out of place", protocol.ErrMalformed, name)
	}
	switch kind, linked := u.made[string(e.Target)]; {
	case e.Mode.Type() == fs.ModeDir:
		err = u.folder(e)
	case e.Mode.Type() == fs.ModeSymlink:
		err = u.replace(name, func(temporary string) error {
			if err := u.root.Symlink(string(e.Target), temporary); err != nil {
				return err
			}
			return u.finish(temporary, e)
		})
	case e.Mode.Type() == 0 && e.Target == "":
		err = u.file(e)
	case e.Mode.Type() == 0 && linked && kind == 0:
		err = u.replace(name, func(temporary string) error { return u.root.Link(string(e.Target), temporary) })
	default:
		return fmt.Errorf("%w: the entry %q is of a kind that is not copied", protocol.ErrMalformed, name)
	}
	u.made[name] = e.Mode.Type()
	// The error would show the name as it is.
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	} else if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		err = linkErr.Err
	}
	if err != nil {
		return fmt.Errorf("%q: %w", name, err)
	}
	return nil
}

func (u *unpacker) folder(e *protocol.Entry) error {
	err := u.root.Mkdir(string(e.Name), 0o700)
	if info, _ := u.root.Lstat(string(e.Name)); err != nil && (info == nil || !info.IsDir()) {
		return err
	}
	u.folders = append(u.folders, e)
	return nil
}

func (u *unpacker) file(e *protocol.Entry) error {
	return u.replace(string(e.Name), func(temporary string) error {
		f, err := u.root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		room := u.MaxBytes - u.bytes
		body := u.conn.Body()
		n, err := io.Copy(f, io.LimitReader(body, room))
		if err == nil && n == room {
			extra, _ := io.CopyN(io.Discard, body, 1)
			n += extra
		}
		if err := errors.Join(err, f.Close(), u.charge(n)); err != nil {
			return err
		}
		return u.finish(temporary, e)
	})
}

// replace has create make a file beside name, and renames it into place.
func (u *unpacker) replace(name string, create func(temporary string) error) error {
	temporary := path.Join(path.Dir(name), ".bulkhead-"+strconv.FormatUint(rand.Uint64(), 36))
	err := create(temporary)
	if err == nil {
		err = u.root.Rename(temporary, name)
	}
	if err != nil {
		_ = u.root.Remove(temporary) // it may not have been made
	}
	return err
}

func (u *unpacker) finish(name string, e *protocol.Entry) error {
	if u.UID >= 0 {
		if err := u.root.Lchown(name, u.UID, u.GID); err != nil {
			return err
		}
	}
	modified := time.Unix(e.Seconds, min(max(e.Nano, 0), 999_999_999))
	if e.Mode.Type() != fs.ModeSymlink {
		return errors.Join(u.root.Chtimes(name, time.Time{}, modified), u.root.Chmod(name, e.Mode&u.Modes))
	}
	folder, err := u.root.Open(path.Dir(name))
	if err != nil {
		return err
	}
	defer folder.Close()
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: modified.Unix(), Nsec: int64(modified.Nanosecond())}}
	return unix.UtimesNanoAt(int(folder.Fd()), path.Base(name), times, unix.AT_SYMLINK_NOFOLLOW)
}
