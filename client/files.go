package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/rpc"
)

// defaultCopyLimit is the same as for a local copy.
const defaultCopyLimit = 16 << 30

// Open streams a guest's file. A relative name starts from the sandbox's working folder.
func (c *Client) Open(ctx context.Context, id, name string) (io.ReadCloser, error) {
	response, err := c.send(ctx, http.MethodGet, "/files?path="+url.QueryEscape(name), guestHeader(id), nil)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// WriteFile makes or replaces a guest's file, and makes its folders.
func (c *Client) WriteFile(ctx context.Context, id, name string, content io.Reader, mode fs.FileMode) error {
	return c.upload(ctx, id, url.Values{"path": {name}, "mode": {strconv.FormatUint(uint64(mode.Perm()), 8)}}, io.NopCloser(content))
}

func (c *Client) upload(ctx context.Context, id string, query url.Values, content io.Reader) error {
	header := guestHeader(id)
	header.Set("Content-Type", "application/octet-stream")
	response, err := c.send(ctx, http.MethodPost, "/files?"+query.Encode(), header, content)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, response.Body)
	return errors.Join(err, response.Body.Close())
}

func (c *Client) files(ctx context.Context, id, method string, in, out any) error {
	return c.exchange(ctx, http.MethodPost, "/filesystem.Filesystem/"+method, guestHeader(id), in, out)
}

func hasStatus(err error, status int) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && failure.Status == status
}

// CopyIn copies a local file or folder into a guest, with its modes and links. A
// folder's content goes into the folder guestPath. A file becomes guestPath, or goes
// into it if it is a folder or ends in a slash. Devices, sockets and FIFOs are left out.
func (c *Client) CopyIn(ctx context.Context, id, localPath, guestPath string) error {
	top, err := filepath.EvalSymlinks(localPath)
	if err != nil {
		return err
	}
	return filepath.Walk(top, func(local string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		relative, err := filepath.Rel(top, local)
		name := path.Join(guestPath, filepath.ToSlash(relative))
		switch {
		case err != nil:
			return err
		case info.IsDir():
			if err = checkUTF8(name); err == nil {
				err = c.files(ctx, id, "MakeDir", rpc.MakeDir{Path: name, Mode: uint32(info.Mode().Perm())}, nil)
			}
			if hasStatus(err, http.StatusConflict) {
				return nil
			}
			return err
		case info.Mode().Type() == fs.ModeSymlink:
			target, err := os.Readlink(local)
			if err != nil {
				return err
			}
			return c.upload(ctx, id, url.Values{"path": {name}, "link": {target}}, nil)
		case !info.Mode().IsRegular() && local == top:
			return fmt.Errorf("%s is neither a regular file nor a folder", localPath)
		case !info.Mode().IsRegular():
			return nil
		case local == top:
			var found rpc.EntryReply
			if strings.HasSuffix(guestPath, "/") || c.files(ctx, id, "Stat", rpc.Path{Path: name}, &found) == nil && found.Entry.Type == rpc.TypeFolder {
				name = path.Join(name, filepath.Base(localPath))
			}
		}
		file, err := os.Open(local)
		if err != nil {
			return err
		}
		defer file.Close()
		return c.WriteFile(ctx, id, name, file, info.Mode())
	})
}

// CopyOut is CopyIn the other way, for up to 100,000 files and limit bytes, by default
// 16 GiB. It writes nothing outside localPath, and each file appears whole or not at
// all. Links are copied as links, wherever they point.
func (c *Client) CopyOut(ctx context.Context, id, guestPath, localPath string, limit int64) error {
	var top rpc.EntryReply
	if err := cmp.Or(checkUTF8(guestPath), c.files(ctx, id, "Stat", rpc.Path{Path: guestPath}, &top)); err != nil {
		return err
	}
	left := cmp.Or(limit, defaultCopyLimit)
	if top.Entry.Type != rpc.TypeFolder {
		dir, name := filepath.Split(localPath)
		if info, err := os.Stat(localPath); name == "" || err == nil && info.IsDir() {
			dir, name = localPath, path.Base(guestPath)
		}
		root, err := makeRoot(dir)
		if err != nil {
			return err
		}
		defer root.Close()
		if top.Entry.IsLink {
			top.Entry.Mode = 0o644
		}
		return c.download(ctx, id, &top.Entry, root, name, &left)
	}

	var tree rpc.Entries
	if err := c.files(ctx, id, "ListDir", rpc.ListDir{Path: top.Entry.Path, Depth: math.MaxUint32}, &tree); err != nil {
		return err
	}
	root, err := makeRoot(localPath)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, entry := range tree.Entries {
		// The root refuses a name that leads out of it.
		name := filepath.FromSlash(strings.TrimLeft(strings.TrimPrefix(entry.Path, top.Entry.Path), "/"))
		switch {
		case entry.IsLink:
			err = replace(root, name, func(temporary string) error { return root.Symlink(entry.Target, temporary) })
		case entry.Type == rpc.TypeFolder:
			err = root.MkdirAll(name, fs.FileMode(entry.Mode).Perm()|0o700)
		case entry.Type == rpc.TypeFile:
			err = c.download(ctx, id, &entry, root, name, &left)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func makeRoot(dir string) (*os.Root, error) {
	dir = cmp.Or(dir, ".")
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	return os.OpenRoot(dir)
}

func replace(root *os.Root, name string, write func(temporary string) error) error {
	temporary := filepath.Join(filepath.Dir(name), ".bulkhead-"+rand.Text())
	err := write(temporary)
	if err == nil {
		err = root.Rename(temporary, name)
	}
	if err != nil {
		_ = root.Remove(temporary) // it may never have been made
	}
	return err
}

func (c *Client) download(ctx context.Context, id string, entry *rpc.Entry, root *os.Root, name string, left *int64) error {
	content, err := c.Open(ctx, id, entry.Path)
	if err != nil {
		return err
	}
	defer content.Close()
	return replace(root, name, func(temporary string) error {
		file, err := root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fs.FileMode(entry.Mode).Perm())
		if err != nil {
			return err
		}
		n, err := io.Copy(file, io.LimitReader(content, *left+1))
		if *left -= n; *left < 0 {
			err = fmt.Errorf("%q takes the copy over its limit on size", entry.Path)
		}
		return errors.Join(err, file.Close())
	})
}
