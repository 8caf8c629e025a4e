// Command env prints the environment, or runs a command in a changed one.
//
//	env [-i] [-u NAME]... [NAME=VALUE]... [COMMAND [ARG...]]
package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

func main() {
	args := os.Args[1:]
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		option := args[0]
		if args = args[1:]; option == "--" {
			break
		}
		switch {
		case option == "-i" || option == "-":
			os.Clearenv()
		case option == "-u" && len(args) > 0:
			_ = os.Unsetenv(args[0])
			args = args[1:]
		default:
			fail(125, errors.New("usage: env [-i] [-u NAME]... [NAME=VALUE]... [COMMAND [ARG...]]"))
		}
	}
	for ; len(args) > 0 && strings.Contains(args[0], "="); args = args[1:] {
		name, value, _ := strings.Cut(args[0], "=")
		if err := os.Setenv(name, value); err != nil {
			fail(125, err)
		}
	}
	env := os.Environ()
	if len(args) == 0 {
		for _, entry := range env {
			if _, err := fmt.Println(entry); err != nil {
				fail(125, err)
			}
		}
		return
	}
	if _, ok := os.LookupEnv("PATH"); !ok {
		_ = os.Setenv("PATH", "/bin:/usr/bin")
	}
	path, err := exec.LookPath(args[0])
	if err == nil || errors.Is(err, exec.ErrDot) {
		err = fmt.Errorf("%s: %w", args[0], syscall.Exec(path, args, env))
	}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		fail(127, err)
	}
	fail(126, err)
}

func fail(status int, err error) {
	fmt.Fprintln(os.Stderr, "env:", err)
	os.Exit(status)
}
