package policy

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

const (
	bom         = "\ufeff"
	fileVersion = "1"
)

// ParseFile reads a policy file. Each line is blank, "allow RULE", "deny RULE"
// or "version 1", and a # at the start of a word begins a comment. The text may
// be UTF-8, or UTF-16 with a byte order mark, with any line ending. Errors give
// name and the line. A policy that it returns will compile.
func ParseFile(name string, r io.Reader) (Policy, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxFileBytes+1))
	if err != nil {
		return Policy{}, fmt.Errorf("read policy %s: %w", name, err)
	}
	if len(data) > MaxFileBytes {
		return Policy{}, fmt.Errorf("%w: %s is larger than %d MiB; use wildcards and ranges", ErrInvalid, name, MaxFileBytes>>20)
	}
	var p Policy
	m := newMatcher()
	number := 0
	for line := range strings.Lines(decode(data)) {
		number++
		if err := addLine(&p, m, line); err != nil {
			return Policy{}, fmt.Errorf("%w: %s:%d: %w", ErrInvalid, name, number, err)
		}
	}
	return p, nil
}

// addLine adds the line's rule to p, and to m, which checks it against the rest.
func addLine(p *Policy, m *Matcher, line string) error {
	// Files that were joined have a mark in the middle.
	words := strings.Fields(stripComment(strings.TrimPrefix(line, bom)))
	if len(words) == 0 {
		return nil
	}
	key, text := strings.ToLower(words[0]), strings.Join(words[1:], " ")
	list := &p.Allow
	switch key {
	case "version":
		if text != fileVersion {
			return fmt.Errorf("the file is version %s, and this Bulkhead reads version %s; upgrade Bulkhead", quote(text), fileVersion)
		}
		return nil
	case "allow":
	case "deny":
		list = &p.Deny
	default:
		if strings.Contains(key, "\x00") {
			return errors.New("not text; save the file as UTF-8")
		}
		return fmt.Errorf(`unknown key %s; a line is "allow RULE" or "deny RULE"`, quote(words[0]))
	}
	rule, err := parseRule(text, key == "deny")
	if err == nil {
		err = m.add(rule, key == "deny")
	}
	if err != nil {
		return fmt.Errorf("rule %s: %w", quote(text), err)
	}
	*list = append(*list, rule)
	return nil
}

func stripComment(line string) string {
	previous := ' '
	for i, r := range line {
		if r == '#' && unicode.IsSpace(previous) {
			return line[:i]
		}
		previous = r
	}
	return line
}

// decode returns data as UTF-8 with \n for whatever an editor shows as a line
// break, so that no rule can hide in the comment before it.
func decode(data []byte) string {
	return strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u0085", "\n", "\u2028", "\n", "\u2029", "\n").Replace(text.Decode(data))
}
