package bulkhead

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/tree"
	"github.com/bulkhead-vm/bulkhead/internal/sys/links"
)

// CopyLimits bounds what [Sandbox.CopyOut] takes from a guest.
type CopyLimits struct {
	// Bytes counts content and names. The default is 16 GiB.
	Bytes int64
	// Entries counts files, folders and links. The default is a million.
	Entries int64
	// KeepLinks lets a link arrive though it leads out of the copy. Whoever then follows
	// it reads or writes a file of the host's that the guest chose.
	KeepLinks bool
	// LeftOut hears of each link that does not arrive. The default logs a warning.
	LeftOut func(name, target string)
}

// CopyIn streams a file or a folder of the host into the guest, with its modes,
// times and links, for the sandbox's user. Devices, sockets and FIFOs are left out.
//
// A folder's content goes into the folder guestPath, which is made if need be. A
// file becomes guestPath, or goes into it if it is a folder or ends in a slash.
// A relative guestPath starts from the sandbox's working folder.
func (s *Sandbox) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	files := s.FS().WithContext(ctx)
	_, err := os.Stat(hostPath)
	if err = cmp.Or(checkText("path", guestPath, maxPath), err); err == nil {
		err = files.upload(&protocol.Request{
			Op: protocol.OpUnpack, Path: protocol.Text(s.current().resolve(guestPath)), To: protocol.Text(filepath.Base(hostPath)), User: files.owner(),
		}, func(conn *protocol.Conn) (_, err error) {
			if err := tree.Pack(conn, hostPath); err != nil {
				return nil, err
			}
			return nil, conn.Send(protocol.Reply{})
		})
	}
	if err != nil {
		return fmt.Errorf("copy %q to the guest's %q: %w", hostPath, guestPath, err)
	}
	return nil
}

// CopyOut is CopyIn the other way. It writes nothing outside hostPath, and makes
// no device, no setuid, setgid or sticky bit, and no link that leads out of the copy.
// If hostPath is "." or ends in a slash, a folder goes inside it under its own name,
// unless guestPath ends in "/.". After an error, the files that did arrive are whole.
func (s *Sandbox) CopyOut(ctx context.Context, guestPath, hostPath string, limits CopyLimits) error {
	if hostPath == "" || limits.Bytes < 0 || limits.Entries < 0 {
		return fmt.Errorf("%w copy: it needs a destination, and limits that are not negative", ErrInvalid)
	}
	if err := checkText("path", guestPath, maxPath); err != nil {
		return err
	}
	// A file would be renamed over it, which for /dev/null or /dev/stdout is a disaster.
	if info, err := os.Lstat(hostPath); err == nil && !info.Mode().IsRegular() {
		if info, err = os.Stat(hostPath); err != nil || !info.IsDir() {
			return fmt.Errorf("%w destination %q: it is neither a regular file nor a folder", ErrInvalid, hostPath)
		}
	}
	source := s.current().resolve(guestPath)
	call, err := s.open(ctx, &protocol.Request{Op: protocol.OpPack, Path: protocol.Text(source)})
	if err == nil {
		defer call.Close()
		options := s.unpackOptions(limits)
		options.Folder = func() (string, error) { return links.Destination(guestPath, hostPath) }
		err = call.Explain(tree.Unpack(call.Conn, hostPath, path.Base(source), options))
	}
	if err != nil {
		return fmt.Errorf("copy the guest's %q to %q: %w", guestPath, hostPath, err)
	}
	return nil
}

func (s *Sandbox) unpackOptions(limits CopyLimits) tree.Options {
	o := tree.Options{MaxBytes: cmp.Or(limits.Bytes, 16<<30), MaxEntries: cmp.Or(limits.Entries, maxListing), Modes: fs.ModePerm, UID: -1, GID: -1}
	switch {
	case limits.KeepLinks:
	case limits.LeftOut != nil:
		o.LeftOut = limits.LeftOut
	default:
		o.LeftOut = func(name, target string) {
			s.engine.config.Logger.Warn("left out a link that leads out of the copy", "sandbox", s.id, "name", name, "target", target)
		}
	}
	return o
}
