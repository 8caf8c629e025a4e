package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/url"
	"path/filepath"
	"strconv"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/tree"
	"github.com/bulkhead-vm/bulkhead/internal/sys/ignore"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func filePath(id, route string, query url.Values) string {
	return sandboxPath(id) + route + "?" + query.Encode()
}

// Open streams a guest's regular file. A relative name starts from the sandbox's working folder.
func (c *Client) Open(ctx context.Context, id, name string) (io.ReadCloser, error) {
	response, err := c.send(ctx, http.MethodGet, filePath(id, "/files", url.Values{"path": {name}}), nil, nil)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// WriteFile makes or replaces a guest's file, which appears whole or not at all. It makes its folders.
func (c *Client) WriteFile(ctx context.Context, id, name string, content io.Reader, mode fs.FileMode) error {
	return c.writeFile(ctx, id, name, content, strconv.FormatUint(uint64(mode.Perm()), 8))
}

// ReplaceFile is WriteFile with the mode that the file has, or 0o644 for a new one.
func (c *Client) ReplaceFile(ctx context.Context, id, name string, content io.Reader) error {
	return c.writeFile(ctx, id, name, content, "keep")
}

func (c *Client) writeFile(ctx context.Context, id, name string, content io.Reader, mode string) error {
	query := url.Values{"path": {name}, "mode": {mode}}
	return c.upload(ctx, filePath(id, "/files", query), "application/octet-stream", nil, func(w io.Writer) error {
		_, err := io.Copy(w, content)
		return err
	})
}

// CopyIn streams a local file or folder into a guest, in one request, with its modes,
// times and links. Devices, sockets and FIFOs are left out.
//
// A folder's content goes into the folder guestPath, which is made if need be. A
// file becomes guestPath, or goes into it if it is a folder or ends in a slash.
func (c *Client) CopyIn(ctx context.Context, id, localPath, guestPath string) error {
	return c.CopyInWith(ctx, id, localPath, guestPath, CopyOptions{})
}

// CopyInWith is CopyIn with filters and progress.
func (c *Client) CopyInWith(ctx context.Context, id, localPath, guestPath string, options CopyOptions) error {
	filter, err := ignore.New(localPath, options)
	if err == nil {
		query := url.Values{"path": {guestPath}, "name": {filepath.Base(localPath)}}
		err = c.upload(ctx, filePath(id, "/tree", query), wire.StreamType, nil, func(w io.Writer) error {
			return tree.Upload{Root: localPath, Skips: filter.Skips, Progress: options.Progress}.Send(wire.Frames(nil, w))
		})
	}
	if err != nil {
		return fmt.Errorf("copy %q to the guest's %q: %w", localPath, guestPath, err)
	}
	return nil
}

// CopyOut is CopyIn the other way. It writes nothing outside localPath, and makes
// no device, no setuid, setgid or sticky bit, and no link that leads out of the copy.
// If localPath is "." or ends in a slash, a folder goes inside it under its own name,
// unless guestPath ends in "/.". After an error, the files that did arrive are whole.
func (c *Client) CopyOut(ctx context.Context, id, guestPath, localPath string, limits CopyLimits) error {
	out := &tree.Download{GuestPath: guestPath, HostPath: localPath, Limits: limits}
	if limits.LeftOut == nil {
		out.Limits.LeftOut = func(name, target string) {
			slog.Warn("left out a link that leads out of the copy", "sandbox", id, "name", name, "target", target)
		}
	}
	if err := out.Check(); err != nil {
		return err
	}
	if err := c.download(ctx, id, out); err != nil {
		return fmt.Errorf("copy the guest's %q to %q: %w", guestPath, localPath, err)
	}
	return nil
}

func (c *Client) download(ctx context.Context, id string, out *tree.Download) error {
	response, err := c.send(ctx, http.MethodGet, filePath(id, "/tree", url.Values{"path": {out.GuestPath}}), nil, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	name, err := url.PathUnescape(response.Header.Get(wire.HeaderName))
	if err != nil {
		return err
	}
	err = out.Receive(wire.Frames(response.Body, nil), name)
	if relayed, ok := errors.AsType[*protocol.Error](err); ok {
		return &api.Failure{Message: err.Error(), Causes: relayed.Causes, Errno: relayed.Errno}
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	drain(response.Body)
	return nil
}

// drain reads past the last frame, so that the connection is used again.
func drain(body io.Reader) { _, _ = io.CopyN(io.Discard, body, 1) }
