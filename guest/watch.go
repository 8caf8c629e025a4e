package guest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

var eventKinds = []struct {
	mask uint32
	kind string
}{
	{unix.IN_CREATE | unix.IN_MOVED_TO, "create"},
	{unix.IN_MODIFY, "write"},
	{unix.IN_DELETE, "remove"},
	{unix.IN_MOVED_FROM, "rename"},
	{unix.IN_ATTRIB, "chmod"},
}

type watcher struct {
	conn      *protocol.Conn
	inotify   *os.File
	root      string
	recursive bool
	folders   map[int32]string
	marks     atomic.Int64 // that the host waits for
}

// watch reports changes in a folder until the connection ends.
func watch(conn *protocol.Conn, root string, recursive bool) error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init", err)
	}
	w := &watcher{conn: conn, inotify: os.NewFile(uintptr(fd), "inotify"), root: root, recursive: recursive, folders: map[int32]string{}}
	defer w.inotify.Close()
	if err := w.add(".", false); err != nil {
		return err
	}
	if err := conn.Send(protocol.Reply{}); err != nil {
		return err
	}
	go w.listen()
	buf := make([]byte, 4096)
	for {
		_, err := w.report(buf)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = w.mark(buf)
		}
		if err != nil {
			return err
		}
	}
}

// listen interrupts the wait for changes whenever the host asks for a mark.
func (w *watcher) listen() {
	defer w.inotify.Close()
	for {
		if kind, _, err := w.conn.Next(); err != nil || kind != protocol.End {
			return
		}
		w.marks.Add(1)
		_ = w.inotify.SetReadDeadline(time.Unix(1, 0)) // if it is closed, the watch has ended
	}
}

// report waits for changes and sends them. It returns the bytes that it read.
func (w *watcher) report(buf []byte) (int, error) {
	n, err := w.inotify.Read(buf)
	for events := buf[:n]; err == nil && len(events) > 0; {
		// struct inotify_event, from linux/inotify.h.
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
		err = w.handle(int32(binary.NativeEndian.Uint32(events)), binary.NativeEndian.Uint32(events[4:]),
			unix.ByteSliceToString(events[unix.SizeofInotifyEvent:end]))
		events = events[end:]
	}
	return n, err
}

// mark sends the changes that are queued now, and then the marks that are owed.
func (w *watcher) mark(buf []byte) error {
	if err := w.inotify.SetReadDeadline(time.Time{}); err != nil {
		return err
	}
	owed := w.marks.Swap(0)
	var queued int
	err := control(w.inotify, func(fd int) (err error) {
		queued, err = unix.IoctlGetInt(fd, unix.TIOCINQ) // which is FIONREAD
		return err
	})
	for err == nil && queued > 0 {
		var n int
		n, err = w.report(buf)
		queued -= n
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		w.marks.Add(owed) // another has been asked for, and the next round answers all
		return nil
	}
	for ; err == nil && owed > 0; owed-- {
		err = w.send(".", protocol.EventMark)
	}
	return err
}

// add watches a folder. What a new one holds already may have been missed, so
// that is announced.
func (w *watcher) add(folder string, announce bool) error {
	mask := uint32(unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK | unix.IN_DONT_FOLLOW)
	if folder == "." {
		mask = mask&^unix.IN_DONT_FOLLOW | unix.IN_MOVE_SELF
	}
	for _, k := range eventKinds {
		mask |= k.mask
	}
	path := filepath.Join(w.root, folder)
	err := control(w.inotify, func(fd int) error {
		wd, err := unix.InotifyAddWatch(fd, path, mask)
		if err == nil {
			w.folders[int32(wd)] = folder
		}
		return err
	})
	var children []fs.DirEntry
	if err == nil && w.recursive {
		children, err = os.ReadDir(path)
	}
	if folder != "." && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("watch %s: %w", path, err)
	}
	for _, child := range children {
		name := filepath.Join(folder, child.Name())
		if announce {
			err = w.send(name, "create")
		}
		if err == nil && child.IsDir() {
			err = w.add(name, announce)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *watcher) handle(wd int32, mask uint32, name string) error {
	folder, known := w.folders[wd]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return fmt.Errorf("changes came faster than they were read: %w", unix.EOVERFLOW)
	case !known:
		return nil
	case mask&(unix.IN_IGNORED|unix.IN_MOVE_SELF) != 0 && folder == ".":
		return fmt.Errorf("the watched folder is gone: %w", unix.ENOENT)
	case mask&unix.IN_IGNORED != 0:
		delete(w.folders, wd)
	case mask&unix.IN_MOVED_FROM != 0 && mask&unix.IN_ISDIR != 0:
		w.forget(filepath.Join(folder, name))
	}
	for _, k := range eventKinds {
		if mask&k.mask == 0 || name == "" {
			continue
		}
		name = filepath.Join(folder, name)
		if err := w.send(name, k.kind); err != nil || !w.recursive || k.kind != "create" || mask&unix.IN_ISDIR == 0 {
			return err
		}
		return w.add(name, true)
	}
	return nil
}

// forget stops watching a folder that has moved, perhaps out of sight.
func (w *watcher) forget(moved string) {
	for wd, folder := range w.folders {
		if folder == moved || strings.HasPrefix(folder, moved+"/") {
			delete(w.folders, wd)
			// It fails only if the watch has ended already.
			_ = control(w.inotify, func(fd int) error { _, err := unix.InotifyRmWatch(fd, uint32(wd)); return err })
		}
	}
}

func (w *watcher) send(name, kind string) error {
	return w.conn.Send(protocol.Reply{Event: &protocol.Event{Name: protocol.Text(name), Kind: kind}})
}
