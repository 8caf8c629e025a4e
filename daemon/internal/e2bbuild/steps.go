package e2bbuild

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/bulkhead-vm/bulkhead/guest/e2b"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
)

func shell(script string, args ...string) []string {
	return append([]string{"/bin/sh", "-c", script, "sh"}, args...)
}

// Commands returns the arguments of a template's start and ready commands. With no ready
// command, E2B gives the other 20 seconds.
func Commands(start, ready string) (startArgs, readyArgs []string) {
	if start != "" {
		startArgs = e2b.LoginCommand(start)
	}
	return startArgs, e2b.LoginCommand(cmp.Or(ready, "sleep 20"))
}

// argument is empty for one that the step lacks.
func (s *Step) argument(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

func (b *Build) run(ctx context.Context, step *Step) (bool, error) {
	script := step.Args[0]
	args, dir := e2b.LoginCommand(script), b.state.Config.WorkingDir
	if dir == "" {
		args, dir = shell(`cd 2>/dev/null; exec "$@"`, args...), "/"
	}
	user := cmp.Or(step.argument(1), b.state.Config.User)
	cached, err := b.apply(b.Builder.Run(ctx, b.state, build.Run{
		Description: describe(step), Args: args, User: user, Dir: dir, Stdout: b.Log, Stderr: b.Log, NoCache: b.Force,
	}))
	// Programs look for E2B's words.
	what := fmt.Sprintf("failed to run command '%.1000s'", script)
	if errors.Is(err, build.ErrNoUser) {
		return false, &Error{fmt.Sprintf("%s: command failed: unauthenticated: invalid username: '%.100s'", what, user)}
	}
	return cached, blame(err, what)
}

// sourceOf returns the folders that come before a pattern's first wildcard, or all of a plain path.
// The SDK has matched the rest, and uploaded only that.
func sourceOf(pattern string) string {
	var plain []byte
	for i := 0; i < len(pattern); i++ {
		if strings.IndexByte("*?[{", pattern[i]) >= 0 {
			return path.Dir(string(plain))
		}
		if pattern[i] == '\\' && i+1 < len(pattern) {
			i++
		}
		plain = append(plain, pattern[i])
	}
	return path.Clean(string(plain))
}

func (b *Build) copy(ctx context.Context, step *Step) (cached bool, err error) {
	target := step.Args[1]
	if !path.IsAbs(target) {
		folder, err := b.folder(ctx)
		if err != nil {
			return false, err
		}
		target = strings.TrimSuffix(folder, "/") + "/" + target
	}
	open := func(context.Context) (io.ReadCloser, error) {
		archive, err := b.Upload(step.Files)
		if err != nil {
			return nil, err
		}
		return os.Open(archive)
	}
	return b.apply(b.Builder.Copy(ctx, b.state, build.Copy{
		Description: describe(step), From: build.Source{Open: open, Digest: "e2b:" + step.Files},
		Paths: []string{sourceOf(step.Args[0])}, Literal: true, KeepLinks: true, Dest: target,
		Chown: cmp.Or(step.argument(2), b.state.Config.User), Chmod: step.argument(3), NoCache: b.Force,
	}))
}

func (b *Build) setFolder(ctx context.Context, step *Step) (bool, error) {
	folder := path.Join("/", step.Args[0])
	if !path.IsAbs(step.Args[0]) {
		folder = path.Join("/", b.state.Config.WorkingDir, step.Args[0])
	}
	cached, err := b.apply(b.Builder.MakeDir(ctx, b.state, build.MakeDir{
		Description: describe(step), Path: folder, User: b.state.Config.User, NoCache: b.Force,
	}))
	b.state.Config.WorkingDir = folder
	return cached, err
}

const addUser = `id -u -- "$1" >/dev/null 2>&1 && exit
if command -v useradd >/dev/null; then exec useradd --create-home --shell /bin/bash -- "$1"; fi
exec adduser -D -- "$1"`

// homes has the accounts that every template has.
var homes = map[string]string{"root": "/root", e2b.User: e2b.Home}

// setUser makes an account for a name that has none.
func (b *Build) setUser(ctx context.Context, step *Step) (cached bool, err error) {
	name, _, _ := strings.Cut(step.Args[0], ":")
	if homes[name] == "" && strings.Trim(name, "0123456789") != "" {
		cached, err = b.asRoot(ctx, describe(step), shell(addUser, name)...)
	}
	b.state.Config.User = step.Args[0]
	return cached, err
}

// folder returns where a relative path starts. Only the guest knows most homes.
func (b *Build) folder(ctx context.Context) (string, error) {
	config := &b.state.Config
	if known := cmp.Or(config.WorkingDir, homes[config.User]); known != "" {
		return known, nil
	}
	var home firstBytes
	_, _, err := b.Builder.Run(ctx, b.state, build.Run{Args: shell("cd 2>/dev/null; pwd"), Dir: "/", Stdout: &home, NoCache: true, NoNetwork: true})
	return path.Join("/", strings.TrimSuffix(home.kept.String(), "\n")), blame(err, "failed to find the user's home")
}

// firstBytes keeps as much as a path can have.
type firstBytes struct{ kept bytes.Buffer }

func (f *firstBytes) Write(data []byte) (int, error) {
	f.kept.Write(data[:min(len(data), engine.MaxPath-f.kept.Len())])
	return len(data), nil
}
