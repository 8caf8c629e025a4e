package envd

import (
	"cmp"
	"context"
	"errors"
	"path"
	"strings"

	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/guest/e2b"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// prepare has the agent add E2B's account at a guest's first call, so that no create waits for
// that. It reports whether the guest has the account and its home.
func (g *Guest) prepare(ctx context.Context) bool {
	select {
	case g.preparing <- struct{}{}:
		defer func() { <-g.preparing }()
	case <-ctx.Done():
		return false
	}
	if known := g.prepared.Load(); known != nil {
		return *known
	}
	box := (*engine.Sandbox)(g.box)
	if !box.TakesOptions() {
		return false
	}
	call, err := box.Open(ctx, &protocol.Request{Op: protocol.OpPrepare})
	if err != nil {
		return false // the call itself will say why
	}
	defer call.Close()
	_, err = call.Reply()
	refused := errors.As(err, new(*protocol.Error))
	if refused {
		g.Log.Add(loggerFiles, "The account user was not added", nil, err)
	}
	if err == nil || refused {
		g.prepared.Store(new(err == nil))
	}
	return err == nil
}

// home returns the home of whom the request acts as, or "" if the root lists none.
func (f *files) home() string {
	user, _, _ := strings.Cut(cmp.Or(f.user, "0"), ":")
	if user == e2b.User && f.prepared {
		return e2b.Home
	}
	if fields := f.account("etc/passwd", user); len(fields) >= 6 {
		return path.Join("/", fields[5])
	}
	return ""
}

// folder returns where commands start. An image that names none has them start at home, and
// its root stands in for E2B's account unless the request asks for root.
func (f *files) folder() string {
	switch {
	case !f.prepared || f.dir != "/" && f.dir != e2b.Home:
		return f.dir
	case !f.named && (f.dir == e2b.Home || isRoot(f.user)):
		return e2b.Home
	}
	home := f.home()
	if home == e2b.Home {
		return home
	}
	if info, err := f.Stat(fsName(home)); home == "" || err != nil || !info.IsDir() {
		return f.dir
	}
	return home
}

func isRoot(user string) bool {
	name, _, _ := strings.Cut(user, ":")
	return name == "" || name == "0" || name == "root"
}

// absolute resolves a path as envd does, from the user's home. That of an image's own user
// starts in the working folder, as a command's would.
func (f *files) absolute(name string) (string, error) {
	switch {
	case name == "":
		return f.folder(), nil
	case path.IsAbs(name):
		return path.Clean(name), nil
	case name == "~" || strings.HasPrefix(name, "~/"):
		home := f.home()
		if home == "" {
			return "", rpc.Errorf(rpc.InvalidArgument, "the user %.100q has no home folder", f.user)
		}
		return path.Join(home, name[1:]), nil
	case f.prepared && (f.named || f.user == e2b.User):
		return path.Join(cmp.Or(f.home(), f.dir), name), nil
	}
	return path.Join(f.folder(), name), nil
}

// fsName returns the name that package io/fs has for an absolute path.
func fsName(absolute string) string { return cmp.Or(strings.TrimPrefix(absolute, "/"), ".") }

// resolve is absolute, and then fsName.
func (f *files) resolve(name string) (string, error) {
	absolute, err := f.absolute(name)
	return fsName(absolute), err
}

// resolveGiven is resolve for calls that must not take a missing path for the working folder.
func (f *files) resolveGiven(name string) (string, error) {
	if name == "" {
		return "", rpc.Errorf(rpc.InvalidArgument, "the path is missing")
	}
	return f.resolve(name)
}
