package files

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	mode "github.com/tonistiigi/dchapes-mode"
	"golang.org/x/sys/unix"
)

// maxAccounts bounds /etc/passwd and /etc/group.
const maxAccounts = 16 << 20

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// FindOwner reads USER or USER:GROUP, with the names of the tree at root. With no group, a user's
// name stands for its own group, and a number for the group of that number. Nothing gives nil.
func FindOwner(root, text string) (*Owner, error) {
	if text == "" {
		return nil, nil
	}
	user, group, _ := strings.Cut(text, ":")
	if user == "" {
		user = "0"
	}
	uid, gid, err := findAccount(root, "/etc/passwd", user)
	if err == nil && group != "" {
		gid, _, err = findAccount(root, "/etc/group", group)
	}
	if err != nil {
		return nil, err
	}
	return &Owner{uid, gid}, nil
}

// findAccount returns the third and the fourth field of a name's line.
func findAccount(root, table, name string) (id, group int, err error) {
	if id, ok := parseID(name); ok {
		return id, id, nil
	}
	if name == "root" {
		return 0, 0, nil // even in a tree that lists nobody
	}
	file, err := Resolve(root, table)
	if err != nil {
		return 0, 0, err
	}
	var text []byte
	if e, _ := lookUp(root + file); e.is(unix.S_IFREG) && e.Size <= maxAccounts {
		if text, err = os.ReadFile(e.path); err != nil {
			return 0, 0, err
		}
	}
	for line := range strings.Lines(string(text)) {
		fields := append(strings.Split(strings.TrimSpace(line), ":"), "", "", "")
		if id, ok := parseID(fields[2]); ok && fields[0] == name {
			group, _ = parseID(fields[3]) // a group's line has its members there
			return id, group, nil
		}
	}
	return 0, 0, fmt.Errorf("the image's %s has no %q; add it first, or give a number", table, name)
}

func parseID(text string) (int, bool) {
	id, err := strconv.ParseUint(text, 10, 31)
	return int(id), err == nil
}

// Mode is an argument of chmod.
type Mode struct {
	octal    uint32
	symbolic *mode.Set
}

// ParseMode gives nil for nothing.
func ParseMode(text string) (*Mode, error) {
	if text == "" {
		return nil, nil
	}
	if octal, err := strconv.ParseUint(text, 8, 12); err == nil {
		return &Mode{octal: uint32(octal)}, nil
	}
	set, err := mode.ParseWithUmask(text, 0)
	if err != nil || text[0] >= '0' && text[0] <= '9' {
		return nil, fmt.Errorf("%q is no mode; use an octal number up to 7777, or a form such as u+x,go=rX", text)
	}
	return &Mode{symbolic: &set}, nil
}

func (m *Mode) apply(h *tar.Header) uint32 {
	if m.symbolic == nil {
		return m.octal
	}
	changed := m.symbolic.Apply(h.FileInfo().Mode())
	bits := uint32(changed.Perm())
	for flag, bit := range map[fs.FileMode]uint32{fs.ModeSetuid: unix.S_ISUID, fs.ModeSetgid: unix.S_ISGID, fs.ModeSticky: unix.S_ISVTX} {
		if changed&flag != 0 {
			bits |= bit
		}
	}
	return bits
}
