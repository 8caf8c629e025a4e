// Package planner turns a Dockerfile into a plan, with BuildKit's parser and by its rules.
//
// It trusts nothing in the Dockerfile or in an image's config, and opens no file. Only
// bulkhead-dockerfile imports it: the parser brings protobuf with it, and one expansion can ask
// for any amount of memory, which only a process's limits bound.
package planner

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

var standardSyntax = regexp.MustCompile(`^((index\.)?docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?$`)

type planner struct {
	plan.Request
	host   plan.Host
	escape rune
	// globals holds the ARGs from before the first FROM.
	globals variables
	stages  []*stage
	named   map[string]*stage
	images  map[string]plan.Config
	// declared holds the name of every ARG.
	declared map[string]bool

	plan         plan.Plan
	steps, bytes int
}

// Plan plans the request's target. Its errors are a [*plan.Error], or host's own.
func Plan(request plan.Request, host plan.Host) (*plan.Plan, error) {
	p := &planner{Request: request, host: host, named: map[string]*stage{}, images: map[string]plan.Config{}, declared: map[string]bool{}}
	stages, args, err := p.parse()
	if err != nil {
		return nil, err
	}
	p.globals = p.predefined(cmp.Or(p.Target, stages[len(stages)-1].Name, "default"))
	for _, c := range args {
		if err := p.at(c.Location(), func() error { return p.declare(&c, &p.globals) }); err != nil {
			return nil, err
		}
	}
	for _, parsed := range stages {
		if err := p.at(parsed.Location, func() error { return p.addStage(parsed) }); err != nil {
			return nil, err
		}
	}

	target := p.stages[len(p.stages)-1]
	if p.Target != "" {
		if target = p.named[strings.ToLower(p.Target)]; target == nil {
			return nil, &plan.Error{Message: fmt.Sprintf("there is no stage %.100q; the named stages are %.400q", p.Target, slices.Sorted(maps.Keys(p.named)))}
		}
	}
	if err := p.planStage(target); err != nil {
		return nil, err
	}
	p.plan.Config = target.config
	maps.Copy(p.plan.Config.Labels, p.Labels)
	p.plan.Unused = p.unused()
	return &p.plan, nil
}

func (p *planner) parse() ([]instructions.Stage, []instructions.ArgCommand, error) {
	// The parser would leave carriage returns in here-documents.
	source := []byte(strings.ReplaceAll(text.Decode(p.Dockerfile), "\r\n", "\n"))
	if !bytes.Contains(source, []byte("\n")) {
		source = bytes.ReplaceAll(source, []byte("\r"), []byte("\n"))
	}
	if before, _, found := bytes.Cut(source, []byte{0}); found {
		return nil, nil, &plan.Error{Line: 1 + bytes.Count(before, []byte("\n")), Message: "there is a NUL byte; save the file as UTF-8"}
	}
	if syntax, _, location, found := parser.DetectSyntax(source); found && !standardSyntax.MatchString(syntax) {
		return nil, nil, blame(lineOf(location), unsupported("the syntax %.200q", "only docker/dockerfile is built in", syntax))
	}
	parsed, err := parser.Parse(bytes.NewReader(source))
	if err != nil {
		return nil, nil, blameParser(err)
	}
	p.escape = parsed.EscapeToken
	for _, node := range parsed.AST.Children {
		if !utf8.ValidString(node.Original) || slices.ContainsFunc(node.Heredocs, func(h parser.Heredoc) bool { return !utf8.ValidString(h.Content) }) {
			return nil, nil, &plan.Error{Line: node.StartLine, Message: "the instruction is not UTF-8; save the file as that"}
		}
	}
	stages, args, err := instructions.Parse(parsed.AST, nil)
	if err != nil {
		return nil, nil, blameParser(err)
	}
	if len(stages) == 0 {
		return nil, nil, &plan.Error{Message: "it has no FROM"}
	}
	return stages, args, nil
}

func (p *planner) predefined(target string) variables {
	var all variables
	define := func(name, value string) {
		if given, ok := p.Args[name]; ok {
			value = given
		}
		all.set(name, value)
		p.declared[name] = true
	}
	for _, side := range []string{"BUILD", "TARGET"} {
		define(side+"PLATFORM", "linux/"+runtime.GOARCH)
		define(side+"OS", "linux")
		define(side+"OSVERSION", "")
		define(side+"ARCH", runtime.GOARCH)
		define(side+"VARIANT", "")
	}
	define("TARGETSTAGE", target)
	return all
}

func (p *planner) unused() (names []string) {
	for _, s := range p.stages {
		for _, c := range s.Commands {
			if c, ok := c.(*instructions.ArgCommand); ok {
				for _, arg := range c.Args {
					p.declared[arg.Key] = true
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(p.Args)) {
		if !p.declared[name] && !isProxy(name) {
			names = append(names, name)
		}
	}
	return names
}

// at does the work of one line, and blames that for a failure.
func (p *planner) at(location []parser.Range, work func() error) error {
	p.host.Begin(lineOf(location))
	return blame(lineOf(location), work())
}

func lineOf(location []parser.Range) int {
	if len(location) == 0 {
		return 0
	}
	return location[0].Start.Line
}

// hostError keeps the host's failure from being taken for the Dockerfile's.
type hostError struct{ error }

func (e hostError) Unwrap() error { return e.error }

// blame leaves an error that has its line as it is.
func blame(line int, err error) error {
	if err == nil || errors.As(err, new(hostError)) {
		return err
	}
	if refusal, ok := errors.AsType[*plan.Error](err); ok {
		refusal.Line = cmp.Or(refusal.Line, line)
		return refusal
	}
	return &plan.Error{Line: line, Message: shorten(err.Error(), maxMessage)}
}

func blameParser(err error) error {
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 {
		return blame(lineOf(located.Locations[0]), located)
	}
	return blame(0, err)
}

// unsupported refuses what Docker has. args are for what.
func unsupported(what, wayOut string, args ...any) error {
	return &plan.Error{Message: fmt.Sprintf(what, args...) + " is not supported; " + wayOut, Unsupported: true}
}

const maxMessage = 1000

// shorten keeps both ends, since the parser puts its reason after the text that it quotes.
func shorten(s string, most int) string {
	if len(s) <= most {
		return s
	}
	return strings.ToValidUTF8(s[:most/2]+" ... "+s[len(s)-most/2:], "")
}
