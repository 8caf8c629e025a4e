// Command tr translates, deletes or squeezes bytes. u-root's has no ranges.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
)

var errUsage = errors.New("usage: tr [-cds] SET1 [SET2]")

func main() {
	if err := translate(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "tr:", err)
		os.Exit(1)
	}
}

func translate(args []string) error {
	options := ""
	for len(args) > 1 && len(args[0]) > 1 && args[0][0] == '-' {
		options, args = options+args[0][1:], args[1:]
	}
	deleting, squeezing := strings.Contains(options, "d"), strings.Contains(options, "s")
	if strings.Trim(options, "cds-") != "" || len(args) == 0 || len(args) > 2 || len(args) == 1 && deleting == squeezing {
		return errUsage
	}
	sets := make([][]byte, len(args))
	for i, arg := range args {
		var err error
		if sets[i], err = parseSet(arg); err != nil {
			return err
		}
	}
	if strings.Contains(options, "c") {
		in := members(sets[0])
		sets[0] = bytesWhere(func(b byte) bool { return !in[b] })
	}
	first, last := members(sets[0]), members(sets[len(sets)-1])
	table := bytesWhere(func(byte) bool { return true })
	if len(sets) == 2 && !deleting {
		if len(sets[1]) == 0 {
			return errUsage
		}
		for i, b := range sets[0] {
			table[b] = sets[1][min(i, len(sets[1])-1)]
		}
	}
	in, out := bufio.NewReader(os.Stdin), bufio.NewWriter(os.Stdout)
	for previous := -1; ; {
		if in.Buffered() == 0 {
			if err := out.Flush(); err != nil {
				return err
			}
		}
		b, err := in.ReadByte()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if deleting && first[b] || squeezing && last[table[b]] && int(table[b]) == previous {
			continue
		}
		_ = out.WriteByte(table[b]) // Flush reports it
		previous = int(table[b])
	}
}

func members(set []byte) (in [256]bool) {
	for _, b := range set {
		in[b] = true
	}
	return in
}

func bytesWhere(keep func(byte) bool) (set []byte) {
	for b := range 256 {
		if keep(byte(b)) {
			set = append(set, byte(b))
		}
	}
	return set
}

func parseSet(text string) (set []byte, err error) {
	for text != "" {
		if name, rest, ok := strings.Cut(text, ":]"); ok && strings.HasPrefix(name, "[:") {
			class, err := regexp.Compile("[" + name + ":]]")
			if err != nil {
				return nil, err
			}
			set, text = append(set, bytesWhere(func(b byte) bool { return class.Match([]byte{b}) })...), rest
			continue
		}
		var low byte
		low, text = nextByte(text)
		high := low
		if len(text) > 1 && text[0] == '-' {
			if high, text = nextByte(text[1:]); high < low {
				return nil, fmt.Errorf("the range from %q to %q runs backwards", low, high)
			}
		}
		set = append(set, bytesWhere(func(b byte) bool { return low <= b && b <= high })...)
	}
	return set, nil
}

func nextByte(text string) (byte, string) {
	if len(text) < 2 || text[0] != '\\' {
		return text[0], text[1:]
	}
	for end := min(4, len(text)); end > 1; end-- {
		if n, err := strconv.ParseUint(text[1:end], 8, 8); err == nil {
			return byte(n), text[end:]
		}
	}
	if i := strings.IndexByte("abfnrtv", text[1]); i >= 0 {
		return "\a\b\f\n\r\t\v"[i], text[2:]
	}
	return text[1], text[2:]
}
