// Command chown changes the owner and group of files.
package main

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
)

func main() {
	recursive := flag.Bool("R", false, "descend into folders, without following links")
	if flag.Parse(); flag.NArg() < 2 {
		fmt.Fprintln(os.Stderr, "usage: chown [-R] [USER][:GROUP] FILE...")
		os.Exit(2)
	}
	owner, group, _ := strings.Cut(flag.Arg(0), ":")
	if u, err := user.Lookup(owner); err == nil {
		owner = u.Uid
	}
	if g, err := user.LookupGroup(group); err == nil {
		group = g.Gid
	}
	uid, gid, status := numericID(owner), numericID(group), 0
	check := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "chown:", err)
			status = 1
		}
	}
	for _, name := range flag.Args()[1:] {
		if !*recursive {
			check(os.Chown(name, uid, gid))
			continue
		}
		check(filepath.WalkDir(name, func(path string, _ fs.DirEntry, err error) error {
			if err == nil {
				err = os.Lchown(path, uid, gid)
			}
			check(err)
			return nil
		}))
	}
	os.Exit(status)
}

// numericID returns -1, which changes nothing, for an empty name.
func numericID(name string) int {
	if name == "" {
		return -1
	}
	id, err := strconv.ParseUint(name, 10, 32)
	if err != nil {
		fmt.Fprintf(os.Stderr, "chown: no user or group is named %q\n", name)
		os.Exit(1)
	}
	return int(id)
}
