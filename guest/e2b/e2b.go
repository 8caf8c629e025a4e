// Package e2b gives a root what programs that were written for E2B's sandboxes expect of it: the
// account "user", its home, and login shells that keep their PATH. It runs in a guest, as root,
// and needs no program of the root's. The root's files are the workload's, so none may hold it up.
package e2b

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

const (
	// User is the account.
	User = "user"
	// Home is its folder.
	Home = "/home/user"
	// PathVariable holds the PATH that a login shell is to keep.
	PathVariable = "BULKHEAD_PATH"
	// Job is the argument that has the agent's program call [Root.PrepareTemplate].
	Job = "prepare-e2b"
)

// TemplateCommand returns a command, to run as root, that prepares any guest's root as a template.
func TemplateCommand() []string { return []string{"/dev/.bulkhead/agent/init", Job} }

// LoginCommand returns a command that runs script as the SDKs would, in a prepared root: under a
// login bash that keeps its PATH, or under /bin/sh if there is no bash.
func LoginCommand(script string) []string {
	const start = `USER=${USER:-$(id -un 2>/dev/null)}
export USER LOGNAME="${LOGNAME:-$USER}" ` + PathVariable + `="$PATH"
[ -x /bin/bash ] && exec /bin/bash -l -c "$1"
exec /bin/sh -c "$1"`
	return []string{"/bin/sh", "-c", start, "sh", script}
}

// keepPath runs first of a profile's scripts, so that the others can add to the PATH.
const keepPath = `# /etc/profile has replaced the PATH that this shell was given. That one goes in front again.
if [ -n "${` + PathVariable + `-}" ]; then
	bulkhead_rest=$PATH:
	PATH=$` + PathVariable + `
	while [ -n "$bulkhead_rest" ]; do
		case :$PATH: in
		*:"${bulkhead_rest%%:*}":*) ;;
		*) PATH=$PATH:${bulkhead_rest%%:*} ;;
		esac
		bulkhead_rest=${bulkhead_rest#*:}
	done
	unset bulkhead_rest
fi
`

// Root is a tree of files to prepare.
type Root struct {
	Dir    string
	Lchown func(name string, uid, gid int) error
}

// Own is the caller's own root.
func Own() Root { return Root{"/", os.Lchown} }

func (r Root) path(name string) string { return filepath.Join(r.Dir, name) }

// Prepare adds what is missing, and is quick if nothing is. An account that the root has
// already gains no rights.
func (r Root) Prepare() error {
	_, err := r.prepare()
	return err
}

func (r Root) prepare() (owner, error) {
	if _, err := os.Stat(r.path("etc/profile")); err == nil {
		if err := r.create("etc/profile.d/00-bulkhead-path.sh", keepPath, 0o644); err != nil {
			return owner{}, err
		}
	}
	who, isNew, err := r.addAccount()
	if err != nil {
		return who, fmt.Errorf("add the account %q: %w", User, err)
	}
	if err := r.makeHome(who, isNew); err != nil {
		return who, fmt.Errorf("make %s: %w", Home, err)
	}
	return who, nil
}

// PrepareTemplate is Prepare, for a root whose commands will run as User. That then owns all of
// its home, may use sudo, and may add to /code and /usr/local.
func (r Root) PrepareTemplate() error {
	who, err := r.prepare()
	if err != nil {
		return err
	}
	if err := r.allowSudo(); err != nil {
		return err
	}
	if err := r.giveTree(Home, who); err != nil {
		return err
	}
	if err := r.openFolders("code"); err != nil {
		return err
	}
	return r.openFolders("usr/local")
}

// allowSudo also serves a sudo that is installed later.
func (r Root) allowSudo() error {
	return r.create("etc/sudoers.d/"+User, User+" ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
}

// create leaves a file that exists as it is.
func (r Root) create(name, content string, mode fs.FileMode) error {
	if _, err := os.Lstat(r.path(name)); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(r.path(name)), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(r.path(name), []byte(content), mode); err != nil {
		_ = os.Remove(r.path(name)) // or a part would be taken for the whole
		return err
	}
	return nil
}

func (r Root) makeHome(who owner, isNew bool) error {
	home := r.path(Home)
	if info, err := os.Stat(home); err == nil && info.IsDir() {
		if !isNew {
			return nil
		}
		return r.Lchown(home, who.uid, who.gid)
	}
	if err := os.MkdirAll(home, 0o755); err != nil {
		return err
	}
	if skeleton := r.path("etc/skel"); isFolder(skeleton) {
		_ = os.CopyFS(home, os.DirFS(skeleton)) // a home can do without
	}
	return r.giveTree(Home, who)
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// giveTree passes over what is who's already, since a change would copy it into the top layer.
func (r Root) giveTree(name string, who owner) error {
	return filepath.WalkDir(r.path(name), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) == who.uid {
			return nil
		}
		return r.Lchown(path, who.uid, who.gid)
	})
}

// openFolders lets anyone add and replace files. The files stay as they are, and so in their layers.
func (r Root) openFolders(name string) error {
	if err := os.MkdirAll(r.path(name), 0o755); err != nil && !errors.Is(err, syscall.ENOTDIR) {
		return err
	}
	return filepath.WalkDir(r.path(name), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if info, err := entry.Info(); err != nil || info.Mode().Perm() == fs.ModePerm {
			return err
		}
		return os.Chmod(path, fs.ModePerm)
	})
}
