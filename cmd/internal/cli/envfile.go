package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

// maxEnvFile is past what a command takes, which gives the better error.
const maxEnvFile = 8 << 20

// envFlags are -e and --env-file.
type envFlags struct{ entries, files []string }

func (f *envFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&f.entries, "env", "e", nil, "set `NAME=VALUE`, or pass on NAME")
	flags.StringArrayVar(&f.files, "env-file", nil, "read those from this `file`, one to a line")
}

// build puts the files first, so that -e wins.
func (f *envFlags) build() (env []string, err error) {
	for _, name := range f.files {
		data, err := readUpTo(name, maxEnvFile)
		if err != nil {
			return nil, fmt.Errorf("--env-file: %w", err)
		}
		entries, err := parseEnvFile(text.Decode(data))
		if err != nil {
			return nil, fmt.Errorf("--env-file %s: %w", name, err)
		}
		env = append(env, entries...)
	}
	return passEnv(append(env, f.entries...)), nil
}

// parseEnvFile takes what both Docker and dotenv libraries are given. It expands nothing. No error quotes a value.
func parseEnvFile(content string) (entries []string, err error) {
	if strings.ContainsRune(content, 0) {
		return nil, errors.New("it has NUL bytes, as UTF-16 with no byte order mark does; save it as UTF-8")
	}
	whole := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(content)
	for rest := whole; rest != ""; {
		before := len(whole) - len(rest)
		var entry string
		if entry, rest, err = nextEntry(rest); err != nil {
			return nil, fmt.Errorf("line %d: %w", 1+strings.Count(whole[:before], "\n"), err)
		}
		if entry != "" {
			entries = append(entries, entry)
		}
	}
	return entries, nil
}

// nextEntry returns none for a blank line or a comment.
func nextEntry(content string) (entry, rest string, err error) {
	line, rest, _ := strings.Cut(content, "\n")
	if isBlank(line) {
		return "", rest, nil
	}
	name, value, assigns := strings.Cut(line, "=")
	words := strings.Fields(name)
	if len(words) == 2 && words[0] == "export" {
		words = words[1:]
	}
	if len(words) != 1 || strings.ContainsFunc(words[0], func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`"':`, r) }) {
		return "", "", errors.New("use NAME=VALUE, with a name that has no spaces, quotes or colons")
	}
	if !assigns {
		return words[0], rest, nil
	}

	switch bare := strings.TrimSpace(value); {
	case strings.HasPrefix(bare, `"`), strings.HasPrefix(bare, "'"):
		value, rest, err = unquote(content[len(name)+1+strings.IndexAny(value, `"'`):])
	case strings.HasPrefix(bare, "“"), strings.HasPrefix(bare, "‘"):
		err = errors.New(`the value starts with a curly quote; use " or '`)
	case strings.Contains(value, " #"), strings.Contains(value, "\t#"):
		err = errors.New("a # after a space could start a comment or be part of the value; put the value in quotes")
	default:
		value = bare
	}
	return words[0] + "=" + value, rest, err
}

func isBlank(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line[0] == '#'
}

// unquote reads a value that may run over several lines, and the rest of its last.
func unquote(content string) (value, rest string, err error) {
	quote := content[0]
	var out strings.Builder
	for i := 1; i < len(content); i++ {
		c := content[i]
		if c == quote {
			after, rest, _ := strings.Cut(content[i+1:], "\n")
			if !isBlank(after) {
				return "", "", errors.New("there is more after the closing quote")
			}
			return out.String(), rest, nil
		}
		if c == '\\' && quote == '"' && i+1 < len(content) {
			if escape := strings.IndexByte(`n"\`, content[i+1]); escape >= 0 {
				c, i = "\n\"\\"[escape], i+1
			}
		}
		out.WriteByte(c)
	}
	return "", "", errors.New("the quote is never closed")
}
