package trust

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxWatched bounds the folders with a store that are watched at once.
	maxWatched = 4096
	// A folder is looked at again, after pauses that double, if it was in the middle of a change.
	firstPause = time.Millisecond
	lastPause  = 8 * time.Second
)

// watcher hears from fanotify of each new folder, and from inotify of the files in those that
// are for a store. It runs only when they report something.
//
// An overlay cannot be marked as a whole, so fanotify watches the file system of its upper layer.
// Everything else goes through the overlay.
type watcher struct {
	root           root
	upper          int
	folders, files *os.File
	inotify        int // the descriptor of files

	// These are under changing.
	watched map[int32]place
	waiting map[place]*time.Timer
	closed  bool
}

// place names a folder by the file handle of its parent in the upper layer. That stays true when
// an installer moves the tree that it has unpacked.
type place struct {
	handleType   int32
	handle, name string
}

// Watch adds the installed CA to the stores of the runtimes that arrive from now on, for as long
// as the process lives. The process's root must be an overlay, with its upper layer at the path
// upper from the open folder disk. It needs /proc, and a kernel with fanotify.
func Watch(disk int, upper string) error {
	_, err := watch("/", disk, upper)
	return err
}

func watch(top string, disk int, upper string) (_ *watcher, err error) {
	changing.Lock()
	defer changing.Unlock()
	w := &watcher{root: root{fd: -1}, upper: -1, watched: map[int32]place{}, waiting: map[place]*time.Timer{}}
	defer func() {
		if err != nil {
			w.closeLocked()
		}
	}()
	if w.upper, err = unix.Openat(disk, upper, unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		return nil, fmt.Errorf("open the root's upper layer: %w", err)
	}
	if w.folders, err = reportNewFolders(w.upper); err != nil {
		return nil, err
	}
	if w.inotify, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("inotify_init", err)
	}
	w.files = os.NewFile(uintptr(w.inotify), "inotify")
	r, err := openRoot(top)
	if err != nil {
		return nil, err
	}
	w.root = r
	if in, _ := load(r); in != nil {
		w.watchStoresLocked(in.record.Stores)
	}
	go w.read(w.folders, w.folderEventLocked)
	go w.read(w.files, w.fileEventLocked)
	return w, nil
}

func (w *watcher) closeLocked() {
	w.closed = true
	_, _, _ = w.folders.Close(), w.files.Close(), unix.Close(w.upper)
	w.root.close()
}

func reportNewFolders(filesystem int) (*os.File, error) {
	fd, err := unix.FanotifyInit(unix.FAN_REPORT_DFID_NAME|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY)
	if err != nil {
		return nil, os.NewSyscallError("fanotify_init", err)
	}
	// An overlay moves a folder into place where one was removed, and so does dpkg.
	const arrivals, mark = unix.FAN_CREATE | unix.FAN_MOVED_TO, unix.FAN_MARK_ADD | unix.FAN_MARK_FILESYSTEM
	// Without FAN_ONDIR, this ignores all but folders.
	err = unix.FanotifyMark(fd, mark|unix.FAN_MARK_IGNORE_SURV, arrivals, filesystem, "")
	if err == nil {
		err = unix.FanotifyMark(fd, mark, arrivals|unix.FAN_ONDIR, filesystem, "")
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("fanotify_mark", err)
	}
	return os.NewFile(uintptr(fd), "fanotify"), nil
}

// read hands on each event. handle returns the length of the first of those that it is given.
func (w *watcher) read(from *os.File, handleLocked func(events []byte) int) {
	buffer := make([]byte, 4096)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		changing.Lock()
		for events := buffer[:n]; len(events) > 0 && !w.closed; {
			events = events[handleLocked(events):]
		}
		changing.Unlock()
	}
}

// folderEventLocked takes a struct fanotify_event_metadata and its fanotify_event_info_fid,
// from linux/fanotify.h.
func (w *watcher) folderEventLocked(events []byte) int {
	const handleAt = 12 // past the record's header and the file system's ID
	event := events[:binary.NativeEndian.Uint32(events)]
	if binary.NativeEndian.Uint64(event[8:])&unix.FAN_Q_OVERFLOW != 0 {
		w.catchUpLocked()
		return len(event)
	}
	info := event[binary.NativeEndian.Uint16(event[6:]):]
	if len(info) < handleAt+8 {
		return len(event)
	}
	size, kind := binary.NativeEndian.Uint32(info[handleAt:]), binary.NativeEndian.Uint32(info[handleAt+4:])
	handle, name := info[handleAt+8:][:size], info[handleAt+8:][size:]
	name = name[:slices.Index(name, 0)]
	if string(name) == certifiFolder || string(name) == javaFolder {
		w.lookLocked(place{int32(kind), string(handle), string(name)}, firstPause)
	}
	return len(event)
}

// fileEventLocked takes a struct inotify_event, from linux/inotify.h.
func (w *watcher) fileEventLocked(events []byte) int {
	event := events[:unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(events[12:])]
	descriptor, mask := int32(binary.NativeEndian.Uint32(event)), binary.NativeEndian.Uint32(event[4:])
	name := unix.ByteSliceToString(event[unix.SizeofInotifyEvent:])
	folder, known := w.watched[descriptor]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		w.catchUpLocked()
	case mask&unix.IN_IGNORED != 0:
		delete(w.watched, descriptor)
	case known && (name == certifiFile || name == javaFile):
		w.lookLocked(folder, firstPause)
	}
	return len(event)
}

// catchUpLocked makes up for events that were lost.
func (w *watcher) catchUpLocked() {
	unlock, err := w.root.lockInstallation(unix.LOCK_EX | unix.LOCK_NB)
	if err != nil {
		return // the CA is gone, or going
	}
	defer unlock()
	in, _ := load(w.root)
	if in == nil {
		return
	}
	// Nobody waits for the result, and a store that cannot be changed harms no other.
	_ = in.addToRuntimes()
	_ = in.save()
	w.watchStoresLocked(in.record.Stores)
}

// watchStoresLocked watches stores that have the CA, which an upgrade may replace.
func (w *watcher) watchStoresLocked(stores []string) {
	for _, store := range stores {
		folder := path.Dir(store)
		// A folder that is not in the upper layer yet is reported when it is copied there.
		if handle, err := w.handleOf(path.Dir(folder)); err == nil {
			_ = w.watchFolderLocked(folder, place{handle.Type(), string(handle.Bytes()), path.Base(folder)})
		}
	}
}

func (w *watcher) handleOf(folder string) (unix.FileHandle, error) {
	fd, err := root{fd: w.upper}.open(folder, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return unix.FileHandle{}, err
	}
	defer unix.Close(fd)
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	return handle, err
}

func descriptorPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func (w *watcher) watchFolderLocked(folder string, p place) error {
	fd, err := w.root.open(folder, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if len(w.watched) >= maxWatched {
		return nil
	}
	// A hard link is only created, and never written.
	descriptor, err := unix.InotifyAddWatch(w.inotify, descriptorPath(fd), unix.IN_CREATE|unix.IN_CLOSE_WRITE|unix.IN_MOVED_TO)
	if err == nil {
		w.watched[int32(descriptor)] = p
	}
	return err
}

// locate returns where a folder is in the root now, or "" if it is gone or outside the upper layer.
func (w *watcher) locate(p place) string {
	parent, err := unix.OpenByHandleAt(w.upper, unix.NewFileHandle(p.handleType, []byte(p.handle)), unix.O_PATH|unix.O_CLOEXEC)
	if err != nil {
		return ""
	}
	defer unix.Close(parent)
	var info unix.Stat_t
	if unix.Fstatat(parent, p.name, &info, unix.AT_SYMLINK_NOFOLLOW) != nil || info.Mode&unix.S_IFMT != unix.S_IFDIR {
		return ""
	}
	top, _ := os.Readlink(descriptorPath(w.upper))
	whole, _ := os.Readlink(descriptorPath(parent))
	inside, ok := strings.CutPrefix(whole, top+"/")
	if !ok || top == "" {
		return ""
	}
	return "/" + inside + "/" + p.name
}

// lookLocked watches a folder and amends its store. An event can come before the change that
// it reports shows in the overlay, or before a writer has quite let go, so it may try again.
func (w *watcher) lookLocked(p place, pause time.Duration) {
	if timer := w.waiting[p]; timer != nil {
		timer.Stop()
		delete(w.waiting, p)
	}
	folder := w.locate(p)
	store := storeIn(folder)
	if store == "" {
		return
	}
	err := w.watchFolderLocked(folder, p)
	again := errors.Is(err, unix.ENOENT)
	if !again {
		err = w.amendLocked(store)
		again = errors.Is(err, errBusy) || w.locate(p) != folder
	}
	if again && pause <= lastPause && len(w.waiting) < maxWatched {
		w.waiting[p] = time.AfterFunc(pause, func() {
			changing.Lock()
			defer changing.Unlock()
			if !w.closed {
				w.lookLocked(p, 2*pause)
			}
		})
	}
}

func (w *watcher) amendLocked(store string) error {
	if !w.root.exists(store) {
		return nil
	}
	unlock, err := w.root.lockInstallation(unix.LOCK_EX | unix.LOCK_NB)
	if err != nil {
		return unlessAbsent(err)
	}
	defer unlock()
	in, err := load(w.root)
	if in == nil {
		return err
	}
	if err := in.addToRuntime(store); err != nil {
		return err
	}
	return in.save()
}
