package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/internal/sys/links"
)

// defaultCopyLimit is the same as for a local copy.
const defaultCopyLimit = 16 << 30

// copyError keeps the names in a failure from steering a terminal.
type copyError struct{ error }

func (e copyError) Error() string { return protocol.Printable(e.error.Error()) }
func (e copyError) Unwrap() error { return e.error }

func printable(err error) error {
	if err == nil {
		return nil
	}
	return copyError{err}
}

// CopyIn copies a local file or folder into a guest, with its modes and links. A
// folder's content goes into the folder guestPath. A file becomes guestPath, or goes
// into it if it is a folder or ends in a slash. Devices, sockets and FIFOs are left out.
func (c *Client) CopyIn(ctx context.Context, id, localPath, guestPath string) error {
	top, err := filepath.EvalSymlinks(localPath)
	if err != nil {
		return err
	}
	return printable(filepath.Walk(top, func(local string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		relative, err := filepath.Rel(top, local)
		name := path.Join(guestPath, filepath.ToSlash(relative))
		switch {
		case err != nil:
			return err
		case info.IsDir():
			err = c.files(ctx, id, "MakeDir", rpc.MakeDir{Path: rpc.NewPath(name), Mode: uint32(info.Mode().Perm())}, nil)
			if hasStatus(err, http.StatusConflict) {
				return nil
			}
			return err
		case info.Mode().Type() == fs.ModeSymlink:
			target, err := os.Readlink(local)
			if err != nil {
				return err
			}
			return atItsRate(ctx, func() error { return c.upload(ctx, id, url.Values{"path": {name}, "link": {target}}, nil) })
		case !info.Mode().IsRegular() && local == top:
			return fmt.Errorf("%s is neither a regular file nor a folder", localPath)
		case !info.Mode().IsRegular():
			return nil
		case local == top:
			var found rpc.EntryReply
			if strings.HasSuffix(guestPath, "/") || c.files(ctx, id, "Stat", rpc.NewPath(name), &found) == nil && found.Entry.Type == rpc.TypeFolder {
				name = path.Join(name, filepath.Base(localPath))
			}
		}
		return atItsRate(ctx, func() error {
			file, err := os.Open(local)
			if err != nil {
				return err
			}
			defer file.Close()
			return c.WriteFile(ctx, id, name, file, info.Mode())
		})
	}))
}

// CopyOptions says what [Client.CopyOut] does with a link that leads out of the copy.
type CopyOptions struct {
	// KeepLinks lets it arrive. Whoever then follows it reads or writes a file that
	// the guest chose.
	KeepLinks bool
	// LeftOut hears of each that does not. The default logs a warning.
	LeftOut func(name, target string)
}

// CopyOut is CopyIn the other way, for up to 100,000 files and limit bytes, by default
// 16 GiB. It writes nothing outside localPath, and each file appears whole or not at
// all. If localPath is "." or ends in a slash, a folder goes inside it under its own
// name, unless guestPath ends in "/.". Of several options, the last counts.
func (c *Client) CopyOut(ctx context.Context, id, guestPath, localPath string, limit int64, options ...CopyOptions) error {
	d := &download{client: c, id: id, left: cmp.Or(limit, defaultCopyLimit)}
	if len(options) > 0 {
		d.CopyOptions = options[len(options)-1]
	}
	if d.LeftOut == nil {
		d.LeftOut = func(name, target string) {
			slog.Warn("left out a link that leads out of the copy", "name", name, "target", target)
		}
	}
	return printable(d.copy(ctx, guestPath, cmp.Or(localPath, ".")))
}

type download struct {
	CopyOptions
	client *Client
	id     string
	root   *os.Root
	left   int64
}

func (d *download) copy(ctx context.Context, guestPath, localPath string) (err error) {
	var top rpc.EntryReply
	if err := d.client.files(ctx, d.id, "Stat", rpc.NewPath(guestPath), &top); err != nil {
		return err
	}
	dir, name := filepath.Split(localPath)
	if top.Entry.Type == rpc.TypeFolder {
		if dir, err = links.Destination(guestPath, localPath); err != nil {
			return err
		}
	} else if info, err := os.Stat(localPath); name == "" || err == nil && info.IsDir() {
		dir, name = localPath, path.Base(guestPath)
	}
	dir = cmp.Or(dir, ".")
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	if d.root, err = os.OpenRoot(dir); err != nil {
		return err
	}
	defer d.root.Close()
	if top.Entry.Type == rpc.TypeFolder {
		return d.folder(ctx, top.Entry.ExactPath())
	}
	if top.Entry.IsLink {
		top.Entry.Mode = 0o644
	}
	return d.file(ctx, &top.Entry, name)
}

func (d *download) folder(ctx context.Context, top string) error {
	var tree rpc.Entries
	if err := d.client.files(ctx, d.id, "ListDir", rpc.ListDir{Path: rpc.NewPath(top), Depth: math.MaxUint32}, &tree); err != nil {
		return err
	}
	folders := map[string]bool{".": true}
	var held []links.Link
	for _, entry := range tree.Entries {
		relative := strings.TrimLeft(strings.TrimPrefix(entry.ExactPath(), top), "/")
		name := filepath.FromSlash(relative)
		var err error
		switch {
		case !folders[path.Dir(relative)] || relative != path.Clean(relative) || !filepath.IsLocal(name):
			err = fmt.Errorf("the guest's entry %q is out of place", relative)
		case entry.IsLink:
			link := links.Link{Name: relative, Target: entry.ExactTarget()}
			link.Make = func() error {
				return d.replace(name, func(temporary string) error { return d.root.Symlink(link.Target, temporary) })
			}
			if d.KeepLinks {
				err = link.Make()
			} else {
				held = append(held, link)
			}
		case entry.Type == rpc.TypeFolder:
			folders[relative] = true
			err = d.root.Mkdir(name, fs.FileMode(entry.Mode).Perm()|0o700)
			if info, missing := d.root.Lstat(name); missing == nil && info.IsDir() {
				err = nil
			}
		case entry.Type == rpc.TypeFile:
			err = d.file(ctx, &entry, name)
		}
		if err != nil {
			return err
		}
	}
	return links.Copy{Root: d.root, IsFolder: func(name string) bool { return folders[name] }, LeftOut: d.LeftOut}.Place(held)
}

func (d *download) replace(name string, write func(temporary string) error) error {
	temporary := filepath.Join(filepath.Dir(name), ".bulkhead-"+rand.Text())
	err := write(temporary)
	if err == nil {
		err = d.root.Rename(temporary, name)
	}
	if err != nil {
		_ = d.root.Remove(temporary) // it may never have been made
	}
	return err
}

func (d *download) file(ctx context.Context, entry *rpc.Entry, name string) error {
	content, err := d.client.Open(ctx, d.id, entry.ExactPath())
	if err != nil {
		return err
	}
	defer content.Close()
	return d.replace(name, func(temporary string) error {
		file, err := d.root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fs.FileMode(entry.Mode).Perm())
		if err != nil {
			return err
		}
		n, err := io.Copy(file, io.LimitReader(content, d.left+1))
		if d.left -= n; d.left < 0 {
			err = fmt.Errorf("%q takes the copy over its limit on size", entry.ExactPath())
		}
		return errors.Join(err, file.Close())
	})
}
