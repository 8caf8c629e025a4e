// Command cut prints chosen fields or bytes of each line.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
)

var errUsage = errors.New("usage: cut -b LIST | -c LIST | -f LIST [-d CHARACTER] [FILE...]")

func main() {
	if err := cut(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "cut:", err)
		os.Exit(1)
	}
}

func cut(args []string) error {
	list, delimiter, byField := "", "\t", false
	for len(args) > 0 && len(args[0]) > 1 && args[0][0] == '-' {
		option, value := args[0][1], args[0][2:]
		if args = args[1:]; value == "" && len(args) > 0 {
			value, args = args[0], args[1:]
		}
		switch option {
		case 'b', 'c', 'f':
			list, byField = value, option == 'f'
		case 'd':
			delimiter = value
		default:
			return errUsage
		}
	}
	spans, err := parseList(list)
	if err != nil || len(delimiter) != 1 {
		return errUsage
	}
	if !byField {
		delimiter = ""
	}
	if len(args) == 0 {
		args = []string{"-"}
	}
	for _, name := range args {
		if err := cutFile(name, delimiter, spans); err != nil {
			return err
		}
	}
	return nil
}

func cutFile(name, delimiter string, spans []span) (err error) {
	f := os.Stdin
	if name != "-" {
		if f, err = os.Open(name); err != nil {
			return err
		}
		defer f.Close()
	}
	in, out := bufio.NewReader(f), bufio.NewWriter(os.Stdout)
	for {
		line, err := in.ReadString('\n')
		if line != "" {
			fmt.Fprintln(out, choose(strings.TrimSuffix(line, "\n"), delimiter, spans))
		}
		if errors.Is(err, io.EOF) {
			return out.Flush()
		} else if err != nil {
			return errors.Join(err, out.Flush())
		}
	}
}

// choose picks bytes if the delimiter is empty.
func choose(line, delimiter string, spans []span) string {
	if !strings.Contains(line, delimiter) {
		return line
	}
	parts := strings.Split(line, delimiter)
	if delimiter == "" {
		parts = make([]string, len(line))
		for i := range parts {
			parts[i] = line[i : i+1]
		}
	}
	var chosen []string
	for i, part := range parts {
		if slices.ContainsFunc(spans, func(s span) bool { return s.first <= i+1 && i+1 <= s.last }) {
			chosen = append(chosen, part)
		}
	}
	return strings.Join(chosen, delimiter)
}

// span counts from 1, and includes both ends.
type span struct{ first, last int }

// parseList reads a list such as "-2,4,6-8,10-".
func parseList(list string) (spans []span, err error) {
	number := func(text string, otherwise int) int {
		if n, err := strconv.Atoi(text); err == nil {
			return n
		} else if text != "" {
			return 0
		}
		return otherwise
	}
	for item := range strings.SplitSeq(list, ",") {
		first, last, isRange := strings.Cut(item, "-")
		if !isRange {
			last = first
		}
		s := span{number(first, 1), number(last, math.MaxInt)}
		if first+last == "" || s.first < 1 || s.last < s.first {
			return nil, errUsage
		}
		spans = append(spans, s)
	}
	return spans, nil
}
