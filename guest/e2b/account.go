package e2b

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"syscall"
)

const (
	firstID  = 1000
	maxTable = 4 << 20
)

type owner struct{ uid, gid int }

// table is one of /etc/passwd, /etc/group and /etc/shadow.
type table struct {
	path, text string
	exists     bool
}

func (r Root) readTable(name string) (*table, error) {
	t := &table{path: r.path(name)}
	f, err := os.OpenFile(t.path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return t, nil
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxTable {
		return nil, fmt.Errorf("/%s is not a regular file of at most %d bytes", name, maxTable)
	}
	text, err := io.ReadAll(io.LimitReader(f, maxTable))
	t.text, t.exists = string(text), true
	return t, err
}

// number returns a field of User's line.
func (t *table) number(field int) (n int, listed bool) {
	for line := range strings.Lines(t.text) {
		if !strings.HasPrefix(line, User+":") {
			continue
		}
		if fields := strings.Split(strings.TrimSpace(line), ":"); field < len(fields) {
			n, _ = strconv.Atoi(fields[field]) // the shadow file's may be empty
		}
		return n, true
	}
	return 0, false
}

func (t *table) freeID(from int) int {
	taken := map[string]bool{}
	for line := range strings.Lines(t.text) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 4); len(fields) > 2 {
			taken[fields[2]] = true
		}
	}
	for taken[strconv.Itoa(from)] {
		from++
	}
	return from
}

// add gives User a line, unless it has one.
func (t *table) add(fields string) error {
	if _, listed := t.number(0); listed {
		return nil
	}
	line := User + ":" + fields + "\n"
	if t.text != "" && !strings.HasSuffix(t.text, "\n") {
		line = "\n" + line
	}
	f, err := os.OpenFile(t.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	_, err = f.WriteString(line)
	return errors.Join(err, f.Close())
}

// addAccount writes /etc/passwd last, so that a second call finishes a first that was cut short.
func (r Root) addAccount() (who owner, isNew bool, err error) {
	passwd, err := r.readTable("etc/passwd")
	if err != nil {
		return who, false, err
	}
	if uid, listed := passwd.number(2); listed {
		gid, _ := passwd.number(3)
		return owner{uid, gid}, false, nil
	}
	groups, err := r.readTable("etc/group")
	if err != nil {
		return who, false, err
	}
	shadow, err := r.readTable("etc/shadow")
	if err != nil {
		return who, false, err
	}

	who.uid = passwd.freeID(firstID)
	who.gid = groups.freeID(who.uid)
	if gid, listed := groups.number(2); listed {
		who.gid = gid
	}
	if err := r.allowSudo(); err != nil {
		return who, false, err
	}
	if err := groups.add(fmt.Sprintf("x:%d:", who.gid)); err != nil {
		return who, false, err
	}
	password := "*" // no password matches
	if shadow.exists {
		password = "x"
		if err := shadow.add("*:::::::"); err != nil {
			return who, false, err
		}
	}
	shell := "/bin/bash"
	if _, err := os.Stat(r.path(shell)); err != nil {
		shell = "/bin/sh"
	}
	return who, true, passwd.add(fmt.Sprintf("%s:%d:%d::%s:%s", password, who.uid, who.gid, Home, shell))
}
