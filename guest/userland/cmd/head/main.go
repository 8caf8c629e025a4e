// Command head prints the start of files. u-root's has no -N, and no sizes.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
)

func main() {
	args, count, byBytes := os.Args[1:], "10", false
	for len(args) > 0 && len(args[0]) > 1 && args[0][0] == '-' {
		count, byBytes, args = args[0][1:], args[0][1] == 'c', args[1:]
		if count[0] == 'c' || count[0] == 'n' {
			if count = count[1:]; count == "" && len(args) > 0 {
				count, args = args[0], args[1:]
			}
		}
	}
	shift := 0
	for i, unit := range []string{"K", "M", "G"} {
		if digits, ok := strings.CutSuffix(strings.ToUpper(count), unit); ok && shift == 0 {
			count, shift = digits, 10*(i+1)
		}
	}
	n, err := strconv.ParseUint(count, 10, 63-shift)
	if err != nil {
		fmt.Fprintln(os.Stderr, "usage: head [-LINES | -n LINES | -c BYTES[K|M|G]] [FILE...]")
		os.Exit(1)
	}
	if len(args) == 0 {
		args = []string{"-"}
	}
	status, gap := 0, ""
	for _, name := range args {
		if len(args) > 1 {
			fmt.Printf("%s==> %s <==\n", gap, name)
			gap = "\n"
		}
		if err := head(name, int64(n)<<shift, byBytes); err != nil && !errors.Is(err, io.EOF) {
			fmt.Fprintln(os.Stderr, "head:", err)
			status = 1
		}
	}
	os.Exit(status)
}

func head(name string, n int64, byBytes bool) (err error) {
	f := os.Stdin
	if name != "-" {
		if f, err = os.Open(name); err != nil {
			return err
		}
		defer f.Close()
	}
	if byBytes {
		_, err = io.CopyN(os.Stdout, f, n)
		return err
	}
	for in := bufio.NewReader(f); n > 0 && err == nil; n-- {
		var line []byte
		line, err = in.ReadBytes('\n')
		if _, err := os.Stdout.Write(line); err != nil {
			return err
		}
	}
	return err
}
