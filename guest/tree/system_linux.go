package tree

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func isKernelView(folder *os.File) bool {
	var system unix.Statfs_t
	return unix.Fstatfs(int(folder.Fd()), &system) == nil && (system.Type == unix.PROC_SUPER_MAGIC || system.Type == unix.SYSFS_MAGIC)
}

// setTime does what Root.Chtimes cannot: a link's own time, and one past the year 2262.
func (f *openFolder) setTime(name string, e *protocol.Entry) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: e.Seconds, Nsec: nanoOf(e)}}
	return unix.UtimesNanoAt(int(f.file.Fd()), name, times, unix.AT_SYMLINK_NOFOLLOW)
}
