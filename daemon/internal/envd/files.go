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
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

const (
	maxAccounts = 1 << 20 // bytes of /etc/passwd or /etc/group
	maxEntries  = 100_000
	maxListing  = 64 << 20 // bytes of paths, link targets and metadata
	// lastSecond ends the year 9999. JSON's timestamps go no further.
	lastSecond = 253402300799
)

// files is a sandbox's files as one request sees them.
type files struct {
	*bulkhead.FS
	// user is whom it acts as, and named says that the request chose that. dir is the sandbox's folder.
	user, dir string
	named     bool
	prepared  bool                // see [Guest.prepare]
	accounts  map[string]accounts // by file, once read
}

func (g *Guest) files(ctx context.Context, r *http.Request) *files {
	info, named := g.box.Info(), requestUser(r)
	f := &files{user: cmp.Or(named, info.User), dir: info.Dir, named: named != "", prepared: g.prepare(ctx), accounts: map[string]accounts{}}
	f.FS = g.box.FS().WithContext(engine.WithOptions(ctx, protocol.Options{AttributePrefix: metadataPrefix})).WithOwner(f.user)
	return f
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
	if detailed, ok := info.(interface{ Details() *protocol.Details }); ok {
		entry.Metadata, entry.Target = detailed.Details().Attributes, string(detailed.Details().Resolved)
	}
	entry.IsLink = entry.Type == rpc.TypeLink
	if !entry.IsLink {
		return entry
	}
	if entry.Target == "" {
		entry.Target, _ = f.ReadLink(name) // it may just have gone
	}
	if target, err := f.Stat(name); err == nil && entryType(target.Mode()) != rpc.TypeOther {
		entry.Type, entry.Mode = entryType(target.Mode()), uint32(target.Mode().Perm())
	}
	return entry
}

// sizeOf returns about how much memory an entry's text takes.
func sizeOf(entry *rpc.Entry) int {
	details := protocol.Details{Resolved: protocol.Text(entry.Target), Attributes: entry.Metadata}
	return len(entry.Path) + details.Bytes()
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
			size += sizeOf(&entry)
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
