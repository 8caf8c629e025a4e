// Command prepare checks a BusyBox and copies it for the default root, less some applets.
// It runs that program, which is trusted as the rest of the build is.
//
// Usage:
//
//	prepare BUSYBOX OUT [APPLET...]
//
// A distribution's static BusyBox runs its own applet of a name, whatever PATH holds: in
// its shell, and in env, xargs, find and timeout. It has no switch for that. So a program
// can replace an applet only if the applet loses its name. prepare prints the names that
// are left.
package main

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// needed are the applets without which the root would be no use. Each distribution
// chooses the rest.
var needed = []string{"awk", "cat", "diff", "find", "getopt", "grep", "sed", "sh", "sort", "stat", "tar", "true"}

func main() {
	if len(os.Args) < 3 {
		fmt.Fprintln(os.Stderr, "usage: prepare BUSYBOX OUT [APPLET...]")
		os.Exit(2)
	}
	applets, err := prepare(os.Args[1], os.Args[2], os.Args[3:])
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[1], err)
		os.Exit(1)
	}
	fmt.Println(strings.Join(applets, "\n"))
}

func prepare(from, to string, unwanted []string) (left []string, err error) {
	program, err := os.ReadFile(from)
	if err != nil {
		return nil, err
	}
	if err := checkStatic(program); err != nil {
		return nil, err
	}
	applets, err := installAndList(program, to)
	if err != nil {
		return nil, err
	}
	for _, name := range needed {
		if !slices.Contains(applets, name) {
			return nil, fmt.Errorf("it has no applet %q", name)
		}
	}

	program, err = withoutApplets(program, applets, unwanted)
	if err != nil {
		return nil, err
	}
	if applets, err = installAndList(program, to); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(applets, func(name string) bool { return strings.HasSuffix(name, "/") }), nil
}

func checkStatic(program []byte) error {
	file, err := elf.NewFile(bytes.NewReader(program))
	if err != nil {
		return errors.New("it is not an ELF program")
	}
	if file.Machine != elf.EM_X86_64 {
		return fmt.Errorf("it is built for %v, and guests are x86-64", file.Machine)
	}
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return errors.New("it is not static, and the default root has no libraries")
	}
	return nil
}

func installAndList(program []byte, path string) (applets []string, err error) {
	if err := os.WriteFile(path, program, 0o755); err != nil {
		return nil, err
	}
	list := exec.Cmd{Path: path, Args: []string{"busybox", "--list"}}
	out, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("it does not answer --list as BusyBox does: %w", err)
	}
	return strings.Fields(string(out)), nil
}

// withoutApplets ends each unwanted name with a slash, in place of its last letter. Nothing
// can ask for such an applet, since BusyBox takes a name with a slash for a path.
func withoutApplets(program []byte, applets, unwanted []string) ([]byte, error) {
	renamed := slices.Clone(applets)
	for i, name := range applets {
		if slices.Contains(unwanted, name) {
			renamed[i] = name[:len(name)-1] + "/"
		}
	}
	// BusyBox's search relies on the order.
	if !slices.IsSorted(renamed) {
		return nil, fmt.Errorf("its applets would be out of order without %s", strings.Join(unwanted, ", "))
	}

	table := func(names []string) []byte { return []byte(strings.Join(names, "\x00") + "\x00") }
	if bytes.Count(program, table(applets)) != 1 {
		return nil, errors.New("its table of applets cannot be found, as when a program is compressed")
	}
	return bytes.Replace(program, table(applets), table(renamed), 1), nil
}
