// Command ls lists files, one a line. u-root's prints its errors among the
// names, and exits with 0.
package main

import (
	"fmt"
	"os"
	"os/user"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
)

type lister struct {
	options string
	out     *tabwriter.Writer
	status  int
}

func main() {
	l := lister{out: tabwriter.NewWriter(os.Stdout, 0, 0, 1, ' ', tabwriter.StripEscape)}
	var names []string
	for i, arg := range os.Args[1:] {
		if arg == "--" {
			names = append(names, os.Args[i+2:]...)
			break
		}
		if len(arg) > 1 && arg[0] == '-' {
			l.options += arg[1:]
		} else {
			names = append(names, arg)
		}
	}
	if strings.Trim(l.options, "1Aadhln") != "" {
		fmt.Fprintln(os.Stderr, "usage: ls [-1Aadhln] [FILE...]")
		os.Exit(2)
	}
	if len(names) == 0 {
		names = []string{"."}
	}
	slices.Sort(names)
	var dirs []string
	stat, gap := os.Stat, ""
	if l.has("l") {
		stat = os.Lstat
	}
	for _, name := range names {
		if info, err := stat(name); err == nil && info.IsDir() && !l.has("d") {
			dirs = append(dirs, name)
		} else {
			l.show(name, name)
			gap = "\n"
		}
	}
	for _, dir := range dirs {
		if len(names) > 1 {
			fmt.Fprintf(l.out, "%s%s:\n", gap, dir)
			gap = "\n"
		}
		l.list(dir)
	}
	l.check(l.out.Flush())
	os.Exit(l.status)
}

func (l *lister) has(options string) bool { return strings.ContainsAny(l.options, options) }

func (l *lister) check(err error) bool {
	if err != nil {
		fmt.Fprintln(os.Stderr, "ls:", err)
		l.status = 2
	}
	return err == nil
}

func (l *lister) list(dir string) {
	entries, err := os.ReadDir(dir)
	if l.check(err) && l.has("a") {
		l.show(dir+"/.", ".")
		l.show(dir+"/..", "..")
	}
	for _, entry := range entries {
		if name := entry.Name(); name[0] != '.' || l.has("aA") {
			l.show(dir+"/"+name, name)
		}
	}
}

func (l *lister) show(path, name string) {
	info, err := os.Lstat(path)
	if !l.check(err) {
		return
	}
	if l.has("ln") {
		st := info.Sys().(*syscall.Stat_t)
		owner, group := fmt.Sprint(st.Uid), fmt.Sprint(st.Gid)
		if u, err := user.LookupId(owner); err == nil && !l.has("n") {
			owner = u.Username
		}
		if g, err := user.LookupGroupId(group); err == nil && !l.has("n") {
			group = g.Name
		}
		size := fmt.Sprint(st.Size)
		for i, unit := range "KMGT" {
			if scale := int64(1) << (10 * (i + 1)); l.has("h") && st.Size >= scale {
				size = fmt.Sprintf("%.1f%c", float64(st.Size)/float64(scale), unit)
			}
		}
		if target, err := os.Readlink(path); err == nil {
			name += " -> " + target
		}
		fmt.Fprintf(l.out, "%s\t%d\t%s\t%s\t%s\t%s\t", modeText(st.Mode), st.Nlink, owner, group, size,
			info.ModTime().Format("2006-01-02 15:04"))
	}
	fmt.Fprintf(l.out, "\xff%s\xff\n", name) // a tab in a name is not a column
}

func modeText(mode uint32) string {
	text := []byte("?rwxrwxrwx")
	text[0] = "?pc?d?b?-?l?s???"[mode>>12&15]
	for bit := range 9 {
		if mode&(1<<bit) == 0 {
			text[9-bit] = '-'
		}
	}
	for i, letters := range []string{"Tt", "Ss", "Ss"} {
		if mode&(syscall.S_ISVTX<<i) != 0 {
			text[9-3*i] = letters[mode>>(3*i)&1]
		}
	}
	return string(text)
}
