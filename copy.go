package bulkhead

import (
	"context"
	"fmt"
	"path"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/tree"
	"github.com/bulkhead-vm/bulkhead/internal/sys/ignore"
)

// CopyIn streams a file or a folder of the host into the guest, with its modes,
// times and links, for the sandbox's user. Devices, sockets and FIFOs are left out.
//
// A folder's content goes into the folder guestPath, which is made if need be. A
// file becomes guestPath, or goes into it if it is a folder or ends in a slash.
// A relative guestPath starts from the sandbox's working folder.
func (s *Sandbox) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	return s.CopyInWith(ctx, hostPath, guestPath, CopyOptions{})
}

// CopyInWith is CopyIn with filters and progress.
func (s *Sandbox) CopyInWith(ctx context.Context, hostPath, guestPath string, options CopyOptions) error {
	filter, err := ignore.New(hostPath, options)
	if err == nil {
		err = s.inner().Unpack(ctx, guestPath, filepath.Base(hostPath), func(conn *protocol.Conn) (_, err error) {
			return nil, tree.Upload{Root: hostPath, Skips: filter.Skips, Progress: options.Progress}.Send(conn)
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
	out := tree.Download{GuestPath: guestPath, HostPath: hostPath, Limits: limits}
	if limits.LeftOut == nil {
		out.Limits.LeftOut = func(name, target string) {
			s.inner().Engine().Logger().Warn("left out a link that leads out of the copy", "sandbox", s.ID(), "name", name, "target", target)
		}
	}
	if err := out.Check(); err != nil {
		return err
	}
	call, source, err := s.inner().OpenPack(ctx, guestPath)
	if err == nil {
		defer call.Close()
		err = call.Explain(out.Receive(call.Conn, path.Base(source)))
	}
	if err != nil {
		return fmt.Errorf("copy the guest's %q to %q: %w", guestPath, hostPath, err)
	}
	return nil
}
