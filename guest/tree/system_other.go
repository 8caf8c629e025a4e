//go:build !linux

package tree

import (
	"io/fs"
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func isKernelView(*os.File) bool { return false }

func (f *openFolder) setTime(name string, e *protocol.Entry) error {
	if e.Mode.Type() == fs.ModeSymlink {
		return nil // it would be its target's
	}
	return f.root.Chtimes(name, time.Time{}, time.Unix(e.Seconds, nanoOf(e)))
}
