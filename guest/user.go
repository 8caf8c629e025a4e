package guest

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// maxUserName is LOGIN_NAME_MAX.
const maxUserName = 256

type user struct {
	syscall.Credential
	name, home string
}

// lookUpUser reads USER or USER:GROUP, by name or number, as Docker does. A
// number need not be listed. Naming a group leaves out the supplementary ones.
func lookUpUser(spec string) (user, error) {
	name, group, _ := strings.Cut(spec, ":")
	if name == "" {
		name = "0"
	}
	// A root with no such files has only numbers.
	passwd, _ := readSmallFile("/etc/passwd")
	groups, _ := readSmallFile("/etc/group")
	return resolveUser(name, group, string(passwd), string(groups))
}

func resolveUser(name, group, passwd, groups string) (u user, err error) {
	var account []string
	if u.Uid, account, err = findAccount("user", name, passwd); err != nil {
		return u, err
	}
	u.name, u.home = strconv.FormatUint(uint64(u.Uid), 10), "/"
	if account != nil && len(account[0]) <= maxUserName && !strings.Contains(account[0], "\x00") {
		u.name = account[0]
	}
	if len(account) >= 6 {
		u.Gid, _ = parseID(account[3])
		// exec would refuse every command, given a NUL in HOME.
		if home := account[5]; home != "" && len(home) < syscall.PathMax && !strings.Contains(home, "\x00") {
			u.home = home
		}
	}
	if group != "" {
		u.Gid, _, err = findAccount("group", group, groups)
	}
	u.Groups = []uint32{u.Gid}
	if group != "" || account == nil {
		return u, err
	}
	for line := range strings.Lines(groups) {
		if !strings.Contains(line, account[0]) {
			continue
		}
		if f := strings.Split(strings.TrimSpace(line), ":"); len(f) >= 4 && slices.Contains(strings.Split(f[3], ","), account[0]) {
			if id, ok := parseID(f[2]); ok && !slices.Contains(u.Groups, id) {
				u.Groups = append(u.Groups, id)
			}
		}
	}
	return u, nil
}

func findAccount(kind, name, table string) (uint32, []string, error) {
	wanted, numeric := parseID(name)
	for line := range strings.Lines(table) {
		if f := strings.Split(strings.TrimSpace(line), ":"); len(f) >= 3 {
			if id, ok := parseID(f[2]); ok && (numeric && id == wanted || !numeric && f[0] == name) {
				return id, f, nil
			}
		}
	}
	if !numeric {
		return 0, nil, fmt.Errorf("the root has no %s %q", kind, name)
	}
	return wanted, nil, nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 31)
	return uint32(id), err == nil
}

// readSmallFile reads up to 4 MiB of a regular file that the workload controls.
func readSmallFile(path string) ([]byte, error) {
	f, info, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data := make([]byte, min(info.Size(), 4<<20))
	_, err = io.ReadFull(f, data)
	return data, err
}

// openRegular never waits for a FIFO's writer.
func openRegular(path string) (*os.File, os.FileInfo, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	switch {
	case err != nil:
	case info.IsDir():
		err = &os.PathError{Op: "read", Path: path, Err: syscall.EISDIR}
	case !info.Mode().IsRegular():
		err = fmt.Errorf("%s is not a regular file: %w", path, syscall.EINVAL)
	default:
		return f, info, nil
	}
	_ = f.Close()
	return nil, nil, err
}
