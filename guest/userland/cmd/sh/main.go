// Command sh is the default root's shell: the interpreter that u-root's gosh
// uses, with a POSIX command line. That interpreter never forks, so this package
// adds what scripts expect of a process: jobs with real IDs, exec, and signals.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/term"
	"mvdan.cc/sh/v3/interp"
	"mvdan.cc/sh/v3/syntax"
)

const (
	statusUsage     = 2
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignal    = 128
)

func main() { os.Exit(runShell(os.Args[1:])) }

// invocation is the command line.
type invocation struct {
	options                         []string // as "set" takes them
	command, fromStdin, interactive bool
	operands                        []string
}

func parseArgs(args []string) invocation {
	var in invocation
	for len(args) > 0 && args[0] != "" && strings.Contains("-+", args[0][:1]) {
		word := args[0]
		args = args[1:]
		if word == "--" || word == "-" {
			break
		}
		for _, letter := range word[1:] {
			switch letter {
			case 'c':
				in.command = true
			case 's':
				in.fromStdin = true
			case 'i':
				in.interactive = true
			case 'l': // there is no profile to read
			default:
				in.options = append(in.options, word[:1]+string(letter))
				if letter == 'o' && len(args) > 0 {
					in.options, args = append(in.options, args[0]), args[1:]
				}
			}
		}
	}
	in.operands = args
	return in
}

func runShell(args []string) int {
	in := parseArgs(args)
	name, params := "sh", in.operands
	var source io.Reader
	switch {
	case in.command && len(params) == 0:
		return complain(statusUsage, errors.New("-c needs a command"))
	case in.command:
		if source, params = strings.NewReader(params[0]), params[1:]; len(params) > 0 {
			name, params = params[0], params[1:]
		}
	case len(params) > 0 && !in.fromStdin:
		script, err := os.Open(params[0])
		if errors.Is(err, fs.ErrNotExist) {
			return complain(statusNotFound, err)
		} else if err != nil {
			return complain(statusCannotRun, err)
		}
		defer script.Close()
		source, name, params = script, params[0], params[1:]
	}
	interactive := source == nil && (in.interactive || term.IsTerminal(0))
	s, err := newShell(name, append(append(in.options, "--"), params...), interactive)
	if err != nil {
		return complain(statusUsage, err)
	}
	if source == nil {
		return s.runLines()
	}
	program, err := syntax.NewParser().Parse(source, name)
	if err != nil {
		return complain(statusUsage, err)
	}
	s.prepare(program, true)
	return statusOf(s.runner.Run(context.Background(), program))
}

// runLines runs standard input as it arrives.
func (s *shell) runLines() int {
	ctx, status := context.Background(), 0
	prompt := func(text string) {
		if s.interactive {
			fmt.Fprint(os.Stderr, text)
		}
	}
	first := "$ "
	if os.Geteuid() == 0 {
		first = "# "
	}
	for again := true; again; {
		again = false
		parser := syntax.NewParser()
		prompt(first)
		for stmts, err := range parser.InteractiveSeq(&byteReader{}) {
			if err != nil {
				status, again = complain(statusUsage, err), s.interactive
				break
			}
			if parser.Incomplete() {
				prompt("> ")
				continue
			}
			s.interrupted.Store(false)
			for _, stmt := range stmts {
				s.prepare(&syntax.File{Stmts: []*syntax.Stmt{stmt}}, false)
				err := s.runner.Run(ctx, stmt)
				if errors.Is(err, errInterrupted) {
					status = statusInterrupted
					break
				}
				if status = statusOf(err); s.runner.Exited() {
					return status
				}
			}
			prompt(first)
		}
	}
	// Going through "exit" runs the EXIT trap.
	return statusOf(s.runOwn(fmt.Sprint("exit ", status)))
}

func (s *shell) runOwn(text string) error {
	program, err := syntax.NewParser().Parse(strings.NewReader(text), s.name)
	if err != nil {
		return err
	}
	return s.runner.Run(context.Background(), program)
}

// byteReader leaves what follows a command on standard input for that command.
type byteReader struct{ midLine, ended bool }

func (r *byteReader) Read(p []byte) (int, error) {
	if r.ended {
		return 0, io.EOF
	}
	n, err := os.Stdin.Read(p[:min(1, len(p))])
	if n == 1 {
		r.midLine = p[0] != '\n'
	} else if r.midLine && errors.Is(err, io.EOF) {
		// The parser would drop a last line that has no newline.
		r.ended = true
		return copy(p, "\n"), nil
	}
	return n, err
}

func statusOf(err error) int {
	var status interp.ExitStatus
	if err == nil || errors.As(err, &status) {
		return int(status)
	}
	return complain(1, err)
}

func complain(status int, err error) int {
	fmt.Fprintln(os.Stderr, "sh:", err)
	return status
}
