package envd

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
)

const (
	maxAccounts = 1 << 20 // bytes of /etc/passwd or /etc/group
	maxEntries  = 100_000
	maxListing  = 64 << 20 // bytes of paths and link targets
	// lastSecond ends the year 9999. JSON's timestamps go no further.
	lastSecond = 253402300799
)

// files is a sandbox's files as one request sees them.
type files struct {
	*bulkhead.FS
	user, dir string
	accounts  map[string]accounts // by file, once read
}

func (g *Guest) files(ctx context.Context, r *http.Request) *files {
	info := g.box.Info()
	user := cmp.Or(requestUser(r), info.User)
	return &files{g.box.FS().WithContext(ctx).WithOwner(user), user, info.Dir, map[string]accounts{}}
}

// accounts holds the fields of each line of /etc/passwd or /etc/group, by name and by number.
type accounts map[string][]string

func parseAccounts(text string) accounts {
	all := accounts{}
	for line := range strings.SplitSeq(text, "\n") {
		if fields := strings.Split(line, ":"); len(fields) > 2 && len(line) <= 4096 {
			for _, key := range []string{fields[0], fields[2]} {
				if all[key] == nil {
					all[key] = fields
				}
			}
		}
	}
	return all
}

// account returns nil for a name that is not listed. An image need not have the file.
func (f *files) account(file, key string) []string {
	if f.accounts[file] == nil {
		var text []byte
		if opened, err := f.Open(file); err == nil {
			text, _ = io.ReadAll(io.LimitReader(opened, maxAccounts))
			_ = opened.Close()
		}
		f.accounts[file] = parseAccounts(string(text))
	}
	return f.accounts[file][key]
}

func (f *files) accountName(file string, id uint32) string {
	number := strconv.FormatUint(uint64(id), 10)
	if fields := f.account(file, number); fields != nil && len(fields[0]) <= 64 {
		return fields[0]
	}
	return number
}

// absolute resolves a path as a command's shell would.
func (f *files) absolute(name string) (string, error) {
	if name == "~" || strings.HasPrefix(name, "~/") {
		user, _, _ := strings.Cut(cmp.Or(f.user, "0"), ":")
		fields := f.account("etc/passwd", user)
		if len(fields) < 6 {
			return "", rpc.Errorf(rpc.InvalidArgument, "the user %.100q has no home folder", user)
		}
		return path.Join("/", fields[5], name[1:]), nil
	}
	if path.IsAbs(name) {
		return path.Clean(name), nil
	}
	return path.Join("/", f.dir, name), nil
}

// resolve returns the name that package io/fs has for a path.
func (f *files) resolve(name string) (string, error) {
	absolute, err := f.absolute(name)
	return cmp.Or(strings.TrimPrefix(absolute, "/"), "."), err
}

// resolveGiven is resolve for calls that must not take a missing path for the working folder.
func (f *files) resolveGiven(name string) (string, error) {
	if name == "" {
		return "", rpc.Errorf(rpc.InvalidArgument, "the path is missing")
	}
	return f.resolve(name)
}

func entryType(mode fs.FileMode) string {
	switch mode.Type() {
	case 0:
		return rpc.TypeFile
	case fs.ModeDir:
		return rpc.TypeFolder
	case fs.ModeSymlink:
		return rpc.TypeLink
	}
	return rpc.TypeOther
}

func (f *files) describe(name string, info fs.FileInfo) rpc.Entry {
	owner, _ := info.Sys().(bulkhead.FileOwner)
	entry := rpc.Entry{
		Name: info.Name(), Type: entryType(info.Mode()), Path: path.Join("/", name), Size: info.Size(),
		Mode: uint32(info.Mode().Perm()), Permissions: info.Mode().String(), Modified: info.ModTime().UTC(),
		Owner: f.accountName("etc/passwd", owner.UID), Group: f.accountName("etc/group", owner.GID),
	}
	if seconds := entry.Modified.Unix(); entry.Modified.Year() < 1 || seconds > lastSecond {
		entry.Modified = time.Unix(min(max(seconds, 0), lastSecond), 0).UTC()
	}
	entry.IsLink = entry.Type == rpc.TypeLink
	if entry.IsLink {
		entry.Target, _ = f.ReadLink(name) // it may just have gone
		if target, err := f.Stat(name); err == nil && entryType(target.Mode()) != rpc.TypeOther {
			entry.Type = entryType(target.Mode())
		}
	}
	return entry
}

func (f *files) entry(name string) (rpc.EntryReply, error) {
	info, err := f.Lstat(name)
	if err != nil {
		return rpc.EntryReply{}, err
	}
	return rpc.EntryReply{Entry: f.describe(name, info)}, nil
}

func (g *Guest) stat(ctx context.Context, r *http.Request, in *rpc.Path) (out rpc.EntryReply, err error) {
	f := g.files(ctx, r)
	name, err := f.resolve(in.Text)
	if err != nil {
		return out, err
	}
	return f.entry(name)
}

func (g *Guest) makeDir(ctx context.Context, r *http.Request, in *rpc.MakeDir) (out rpc.EntryReply, err error) {
	f := g.files(ctx, r)
	name, err := f.resolveGiven(in.Text)
	if err != nil {
		return out, err
	}
	if err := f.MkdirAll(path.Dir(name), 0o755); err != nil {
		return out, err
	}
	if err = f.Mkdir(name, fs.FileMode(cmp.Or(in.Mode, 0o755)).Perm()); err == nil {
		return f.entry(name)
	}
	// The SDKs take "already exists" to mean that there is a folder.
	if errors.Is(err, fs.ErrExist) {
		if info, failure := f.Stat(name); failure != nil || !info.IsDir() {
			return out, rpc.Errorf(rpc.InvalidArgument, "%.200q exists, and is not a folder", in.Text)
		}
	}
	return out, err
}

func (g *Guest) move(ctx context.Context, r *http.Request, in *rpc.Move) (out rpc.EntryReply, err error) {
	f := g.files(ctx, r)
	from, badFrom := f.resolveGiven(in.Source)
	to, badTo := f.resolveGiven(in.Destination)
	if err := cmp.Or(badFrom, badTo); err != nil {
		return out, err
	}
	if _, err := f.Lstat(from); err != nil {
		return out, err
	}
	if err := f.MkdirAll(path.Dir(to), 0o755); err != nil {
		return out, err
	}
	if err := f.Rename(from, to); err != nil {
		return out, err
	}
	return f.entry(to)
}

func (g *Guest) remove(ctx context.Context, r *http.Request, in *rpc.Path) (out rpc.Empty, err error) {
	f := g.files(ctx, r)
	name, err := f.resolveGiven(in.Text)
	if err != nil {
		return out, err
	}
	return out, f.RemoveAll(name)
}

func (g *Guest) listDir(ctx context.Context, r *http.Request, in *rpc.ListDir) (out rpc.Entries, err error) {
	f := g.files(ctx, r)
	top, err := f.resolve(in.Text)
	if err != nil {
		return out, err
	}
	size := 0
	var list func(dir string, depth uint32) error
	list = func(dir string, depth uint32) error {
		children, err := f.ReadDir(dir)
		if err != nil && (dir == top || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
		for _, child := range children {
			name := path.Join(dir, child.Name())
			info, err := child.Info()
			if err != nil {
				return err
			}
			entry := f.describe(name, info)
			size += len(entry.Path) + len(entry.Target)
			if size > maxListing || len(out.Entries) == maxEntries {
				return rpc.Errorf(rpc.InvalidArgument, "the listing is over %d entries or %d bytes; list a smaller part", maxEntries, maxListing)
			}
			out.Entries = append(out.Entries, entry)
			if child.IsDir() && depth > 1 {
				if err := list(name, depth-1); err != nil {
					return err
				}
			}
		}
		return nil
	}
	err = list(top, in.Depth)
	return out, err
}
