package builder

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/builder/files"
	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
)

// stubsFile lists the mount points that were made, each ended by a NUL. A folder's ends in a slash.
const stubsFile = workFolder + "/stubs"

func mountForCommand(m *job.Mount, in io.Reader) (err error) {
	var source string
	switch m.Kind {
	case job.Bind:
		source, err = prepareBind(m, in)
	case job.Cache:
		source, err = prepareCache(m, in)
	case job.Tmpfs:
		source, err = prepareTmpfs(m)
	case job.Secret:
		source, err = prepareSecret(m, in)
	default:
		err = fmt.Errorf("unknown kind of mount %q", m.Kind)
	}
	if err != nil {
		return err
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	target, err := files.Resolve("", m.Target)
	if err != nil {
		return err
	}
	if target == "/" {
		return errors.New("nothing can be mounted on /")
	}
	if err := makeStub(target, info.IsDir()); err != nil {
		return err
	}
	if err := mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	// Otherwise a mount inside this one would show in its source too.
	if err := mount("", target, "", unix.MS_PRIVATE, ""); err != nil || !m.ReadOnly {
		return err
	}
	return mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func prepareBind(m *job.Mount, in io.Reader) (string, error) {
	folder, err := newFolderOnDisk()
	if err != nil {
		return "", err
	}
	return folder + "/source", receive(files.Placement{Root: folder, Dest: "/source", Top: true}, *m.Input, in)
}

// prepareCache makes the cache's folder in a way that a killed build cannot leave half done.
func prepareCache(m *job.Mount, in io.Reader) (string, error) {
	folder, draft := m.Volume+"/cache", m.Volume+"/draft"
	if _, err := os.Lstat(folder); err == nil {
		return folder, nil
	}
	if err := os.RemoveAll(draft); err != nil {
		return "", err
	}
	if err := os.Mkdir(draft, 0o700); err != nil {
		return "", err
	}
	if m.Input != nil {
		if err := receive(files.Placement{Root: draft, Dest: "/"}, *m.Input, in); err != nil {
			return "", err
		}
		unix.Sync()
	}
	if err := giveTo(m, draft); err != nil {
		return "", err
	}
	return folder, os.Rename(draft, folder)
}

func prepareTmpfs(m *job.Mount) (string, error) {
	folder, err := os.MkdirTemp(workFolder, "tmpfs")
	if err != nil {
		return "", err
	}
	options := "mode=1777"
	if m.Size > 0 {
		options += fmt.Sprintf(",size=%d", m.Size)
	}
	return folder, mount("tmpfs", folder, "tmpfs", unix.MS_NOSUID, options)
}

func prepareSecret(m *job.Mount, in io.Reader) (string, error) {
	f, err := os.CreateTemp(workFolder, "secret")
	if err != nil {
		return "", err
	}
	_, err = io.Copy(f, in)
	if err := errors.Join(err, f.Close()); err != nil {
		return "", err
	}
	return f.Name(), giveTo(m, f.Name())
}

func giveTo(m *job.Mount, file string) error {
	if err := os.Chown(file, int(m.UID), int(m.GID)); err != nil {
		return err
	}
	return os.NewSyscallError("chmod", unix.Chmod(file, m.Mode))
}

// makeStub makes a mount point, unless there is one.
func makeStub(target string, isFolder bool) error {
	if info, err := os.Lstat(target); err == nil {
		if info.IsDir() != isFolder {
			return fmt.Errorf("cannot mount on %q: one of the two is a folder, and the other is not", target)
		}
		return nil
	}
	if err := makeStub(path.Dir(target), true); err != nil {
		return err
	}
	list, err := os.OpenFile(stubsFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer list.Close()
	if isFolder {
		target += "/"
		err = os.Mkdir(target, 0o755)
	} else {
		err = os.WriteFile(target, nil, 0o644)
	}
	if err != nil {
		return err
	}
	_, err = list.WriteString(target + "\x00")
	return err
}

// readStubs returns the mount points that were made.
func readStubs() (folders, others []string, err error) {
	list, err := os.ReadFile(stubsFile)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil, nil
	}
	for stub := range strings.SplitSeq(string(list), "\x00") {
		if strings.HasSuffix(stub, "/") {
			folders = append(folders, stub)
		} else if stub != "" {
			others = append(others, stub)
		}
	}
	return folders, others, err
}
