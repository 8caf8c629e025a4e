package planner

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

const (
	// maxVariables bounds the bytes of a stage's ENVs and ARGs together.
	maxVariables = 1 << 20
	// maxExpansion bounds the bytes of the values that one word or here-document takes in.
	maxExpansion = 4 << 20
)

var proxies = []string{"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"}

func isProxy(name string) bool { return slices.Contains(proxies, strings.ToUpper(name)) }

// variables keeps the order in which its names were first set.
type variables struct {
	names  []string
	values map[string]string
	size   int
}

func (v *variables) set(name, value string) {
	old, known := v.values[name]
	if !known {
		v.names = append(v.names, name)
		v.size += len(name) + len("=")
	}
	if v.values == nil {
		v.values = map[string]string{}
	}
	v.values[name] = value
	v.size += len(value) - len(old)
}

func (v *variables) setAll(pairs []string) {
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		v.set(name, value)
	}
}

func (v *variables) clone() variables {
	return variables{slices.Clone(v.names), maps.Clone(v.values), v.size}
}

func (v *variables) pairs() (pairs []string) {
	for _, name := range v.names {
		pairs = append(pairs, name+"="+v.values[name])
	}
	return pairs
}

// assign is set for what a Dockerfile says.
func (v *variables) assign(name, value string) error {
	if name == "" || strings.Contains(name, "=") {
		return fmt.Errorf("%.100q cannot be a variable's name", name)
	}
	v.set(name, value)
	if v.size > maxVariables {
		return fmt.Errorf("the variables take more than %d bytes", maxVariables)
	}
	return nil
}

// lookup is one expansion's view of some variables. Past its limit they are all empty.
type lookup struct {
	*variables
	taken int
}

func (l *lookup) Keys() []string { return l.names }

func (l *lookup) Get(name string) (string, bool) {
	value, set := l.values[name]
	l.taken += len(value)
	if l.taken > maxExpansion {
		return "", set
	}
	return value, set
}

func (v *variables) process(lex *shell.Lex, word string) (shell.ProcessWordResult, error) {
	values := &lookup{variables: v}
	result, err := lex.ProcessWordWithMatches(word, values)
	if values.taken > maxExpansion || len(result.Result) > maxExpansion {
		return result, fmt.Errorf("the variables expand to more than %d bytes", maxExpansion)
	}
	return result, err
}

func (v *variables) expander(lex *shell.Lex) instructions.SingleWordExpander {
	return func(word string) (string, error) {
		result, err := v.process(lex, word)
		return result.Result, err
	}
}

func (p *planner) expand(word string, v *variables) (string, error) {
	return v.expander(shell.NewLex(p.escape))(word)
}

// declare carries out an ARG. A default is expanded only if it is needed.
func (p *planner) declare(c *instructions.ArgCommand, scope *variables) (err error) {
	for _, arg := range c.Args {
		p.declared[arg.Key] = true
		value, set := p.Args[arg.Key]
		switch {
		case set:
		case arg.Value != nil:
			if value, err = p.expand(*arg.Value, scope); err != nil {
				return err
			}
		default:
			if value, set = p.globals.values[arg.Key]; !set {
				continue
			}
		}
		if err := scope.assign(arg.Key, value); err != nil {
			return err
		}
	}
	return nil
}

// proxyEnv gives each proxy argument in both cases, with no need of an ARG.
func (p *planner) proxyEnv() []string {
	var env variables
	for _, name := range slices.Sorted(maps.Keys(p.Args)) {
		if isProxy(name) && p.Args[name] != "" {
			env.set(strings.ToUpper(name), p.Args[name])
			env.set(strings.ToLower(name), p.Args[name])
		}
	}
	return env.pairs()
}
