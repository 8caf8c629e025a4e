package tree

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/links"
)

// What a copy out of a guest may bring by default.
const (
	defaultBytes   = 16 << 30
	defaultEntries = 1_000_000
)

// Download is a copy out of a guest, as the library and the daemon's client both make it.
type Download struct {
	GuestPath, HostPath string
	// Limits must have a LeftOut.
	Limits api.CopyLimits
}

// Check refuses a copy before the guest is asked.
func (d *Download) Check() error {
	if d.HostPath == "" || d.Limits.Bytes < 0 || d.Limits.Entries < 0 {
		return fmt.Errorf("%w copy: it needs a destination, and limits that are not negative", api.ErrInvalid)
	}
	// A file would be renamed over it, which for /dev/null or /dev/stdout is a disaster.
	if info, err := os.Lstat(d.HostPath); err == nil && !info.Mode().IsRegular() {
		if info, err = os.Stat(d.HostPath); err != nil || !info.IsDir() {
			return fmt.Errorf("%w destination %q: it is neither a regular file nor a folder", api.ErrInvalid, d.HostPath)
		}
	}
	return nil
}

// Receive writes the tree. A lone file that goes into a folder gets name.
func (d *Download) Receive(conn *protocol.Conn, name string) error {
	o := Options{
		MaxBytes: cmp.Or(d.Limits.Bytes, defaultBytes), MaxEntries: cmp.Or(d.Limits.Entries, defaultEntries), Modes: fs.ModePerm, UID: -1, GID: -1,
		Folder: func() (string, error) { return links.Destination(d.GuestPath, d.HostPath) },
	}
	if !d.Limits.KeepLinks {
		o.LeftOut = d.Limits.LeftOut
	}
	return Unpack(conn, d.HostPath, name, o)
}

// Relay passes one tree on, and holds no more of it than a frame. After a failure of from,
// to is between two frames.
func Relay(to, from *protocol.Conn) (readErr, sendErr error) {
	for {
		var reply protocol.Reply
		if err := from.Receive(&reply); err != nil {
			return err, nil
		}
		if reply.Error != nil {
			return reply.Error, nil
		}
		e := reply.Entry
		if err := to.Send(protocol.Reply{Entry: e}); err != nil || e == nil {
			return nil, err
		}
		if !e.Mode.IsRegular() || e.Target != "" {
			continue
		}
		if readErr, sendErr = to.SendAll(from.Body()); readErr != nil || sendErr != nil {
			return readErr, sendErr
		}
	}
}
