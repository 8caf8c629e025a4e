package tree

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/links"
)

// ErrLimit means that a tree has too many entries or bytes.
var ErrLimit = api.ErrLimit

const (
	maxPath = 4096
	// maxNames bounds the bytes of names and link targets, which are held in memory.
	maxNames = 256 << 20
)

// Options says what a tree may do where it is unpacked.
type Options struct {
	// MaxBytes bounds the content and the names, and MaxEntries their number.
	MaxBytes, MaxEntries int64
	// Modes holds the bits of a mode that are kept.
	Modes fs.FileMode
	// UID and GID own what is made, unless they are -1.
	UID, GID int
	// LeftOut, if set, keeps each link that leads out of the tree from arriving, and hears of it.
	LeftOut func(name, target string)
	// Folder, if set, gives the destination of a tree that turns out to be a folder.
	Folder func() (string, error)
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
	if first.Mode.IsDir() && o.Folder != nil {
		if destination, err = o.Folder(); err != nil {
			return err
		}
	}
	info, err := os.Stat(destination)
	existed := err == nil && info.IsDir()
	if !first.Mode.IsDir() && !existed && !strings.HasSuffix(filepath.ToSlash(destination), "/") {
		destination, name = filepath.Dir(destination), filepath.Base(destination)
	}
	if err := u.makeDestination(destination); err != nil {
		return err
	}
	if u.root, err = os.OpenRoot(destination); err != nil {
		return err
	}
	defer u.root.Close()
	defer u.current.close()

	if !first.Mode.IsDir() {
		first.Name = protocol.Text(name)
		err = named(first, u.file(first))
	} else {
		u.made["."] = fs.ModeDir
	}
	if first.Mode.IsDir() && !existed {
		u.folders = append(u.folders, first)
	}
	for err == nil {
		var e *protocol.Entry
		if e, err = u.next(); e == nil {
			break
		}
		err = u.add(e)
	}
	isFolder := func(name string) bool { return u.made[name] == fs.ModeDir }
	if failure := (links.Copy{Root: u.root, IsFolder: isFolder, LeftOut: o.LeftOut}).Place(u.links); err == nil {
		err = failure
	}
	// Folders get their modes and times last, and the deepest first.
	for _, e := range slices.Backward(u.folders) {
		err = cmp.Or(err, named(e, u.finishFolder(e)))
	}
	return err
}

type unpacker struct {
	Options
	conn    *protocol.Conn
	root    *os.Root
	current openFolder
	made    map[string]fs.FileMode // the type of each entry so far
	folders []*protocol.Entry
	links   []links.Link // held back until all else has arrived
	bytes   int64
	names   int64
	entries int64
}

// makeDestination is MkdirAll, and gives what it makes to the tree's owner.
func (u *unpacker) makeDestination(dir string) error {
	err := os.Mkdir(dir, 0o755)
	if parent := filepath.Dir(filepath.Clean(dir)); errors.Is(err, fs.ErrNotExist) && parent != dir {
		if err = u.makeDestination(parent); err == nil {
			err = os.Mkdir(dir, 0o755)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil // opening it shows whether it is a folder
	}
	if err != nil || u.UID < 0 {
		return err
	}
	return os.Lchown(dir, u.UID, u.GID)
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
	u.entries++
	if u.entries > u.MaxEntries {
		return nil, fmt.Errorf("the tree has more than %d entries: %w", u.MaxEntries, ErrLimit)
	}
	if len(e.Name) > maxPath || len(e.Target) > maxPath {
		return nil, fmt.Errorf("a path has more than %d bytes: %w", maxPath, ErrLimit)
	}
	size := int64(len(e.Name) + len(e.Target))
	u.names += size
	if u.names > maxNames {
		return nil, fmt.Errorf("the tree's names have more than %d bytes: %w", maxNames, ErrLimit)
	}
	if err := u.charge(size); err != nil {
		return nil, err
	}
	return e, nil
}

func (u *unpacker) charge(n int64) error {
	u.bytes += n
	if u.bytes > u.MaxBytes {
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
	case e.Mode.Type() == fs.ModeSymlink && u.LeftOut != nil:
		u.links = append(u.links, links.Link{Name: name, Target: string(e.Target), Make: func() error { return named(e, u.symlink(e)) }})
	case e.Mode.Type() == fs.ModeSymlink:
		err = u.symlink(e)
	case e.Mode.Type() == 0 && e.Target == "":
		err = u.file(e)
	case e.Mode.Type() == 0 && linked && kind == 0:
		err = u.replace(name, func(_ *openFolder, temporary string) error {
			return u.root.Link(string(e.Target), path.Join(path.Dir(name), temporary))
		})
	default:
		return fmt.Errorf("%w: the entry %q is of a kind that is not copied", protocol.ErrMalformed, name)
	}
	u.made[name] = e.Mode.Type()
	return named(e, err)
}

// named says which entry err is about. A name is quoted, as it may be meant to
// steer a terminal.
func named(e *protocol.Entry, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	} else if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		err = linkErr.Err
	}
	if err != nil {
		return fmt.Errorf("%q: %w", e.Name, err)
	}
	return nil
}
