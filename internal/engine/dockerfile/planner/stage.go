package planner

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

const (
	scratch     = "scratch"
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// maxText bounds an instruction as it is shown, and kept in the image's history.
	maxText = 4096
)

var hostPlatform = regexp.MustCompile(`(?i)^(linux|(linux/)?(` + map[string]string{
	"amd64": "amd64|x86[_-]64", "arm64": "arm64|aarch64",
}[runtime.GOARCH] + `)(/v\d)?)$`)

type stage struct {
	instructions.Stage
	// index is its place in the Dockerfile, and files its place in the plan once it has one.
	index int
	files plan.Files
	base  *stage

	config plan.Config
	// env is the image's environment, and vars is that with the ARGs.
	env, vars variables
	// hasCmd is set once the stage has a CMD of its own.
	hasCmd bool
	steps  []plan.Step
}

func (p *planner) addStage(parsed instructions.Stage) (err error) {
	s := &stage{Stage: parsed, index: len(p.stages)}
	if s.BaseName, err = p.expand(parsed.BaseName, &p.globals); err != nil {
		return err
	}
	if s.BaseName == "" {
		return fmt.Errorf("the base %.100q is empty; declare its ARG before the first FROM, and give it a value", parsed.BaseName)
	}
	s.base = p.named[s.BaseName]
	p.stages = append(p.stages, s)
	if s.Name != "" {
		p.named[s.Name] = s
	}
	return nil
}

// planStage adds a stage to the plan, after those that it needs, unless it is there.
func (p *planner) planStage(s *stage) error {
	if s.files.Stage != 0 {
		return nil
	}
	var base plan.Files
	if err := p.at(s.Location, func() (err error) {
		if err := p.addStep(s, plan.Step{Line: lineOf(s.Location), Text: s.SourceCode}); err != nil {
			return err
		}
		base, err = p.inherit(s)
		return err
	}); err != nil {
		return err
	}

	triggers := s.config.OnBuild
	s.config.OnBuild = nil
	for _, trigger := range triggers {
		if err := p.at(s.Location, func() error { return p.trigger(s, trigger) }); err != nil {
			return err
		}
	}
	for _, c := range s.Commands {
		step := plan.Step{Line: lineOf(c.Location()), Text: fmt.Sprint(c)}
		if err := p.at(c.Location(), func() error { return p.instruction(s, c, step) }); err != nil {
			return err
		}
	}
	s.config.Env = s.env.pairs()
	p.plan.Stages = append(p.plan.Stages, plan.Stage{Name: s.Name, Base: base, Steps: s.steps})
	s.files.Stage = len(p.plan.Stages)
	return nil
}

// inherit gives a stage its base's config, and a base stage's ARGs too.
func (p *planner) inherit(s *stage) (base plan.Files, err error) {
	if err := p.checkPlatform(s.Platform); err != nil {
		return base, err
	}
	switch {
	case s.base != nil:
		err = p.planStage(s.base)
		base, s.config, s.vars = s.base.files, s.base.config, s.base.vars.clone()
	case s.BaseName == scratch:
		s.config.WorkingDir = "/"
	default:
		base.Image = s.BaseName
		s.config, err = p.image(s.BaseName)
	}
	c := &s.config
	c.Labels, c.ExposedPorts, c.Volumes = own(c.Labels), own(c.ExposedPorts), own(c.Volumes)
	s.env.setAll(c.Env)
	if _, set := s.env.values["PATH"]; !set {
		s.env.set("PATH", defaultPath)
	}
	s.vars.setAll(s.env.pairs())
	return base, err
}

// own returns a copy that can be written to.
func own[T any](shared map[string]T) map[string]T { return maps.Collect(maps.All(shared)) }

func (p *planner) checkPlatform(word string) error {
	if word == "" {
		return nil
	}
	platform, err := p.expand(word, &p.globals)
	if err == nil && !hostPlatform.MatchString(platform) {
		return unsupported("the platform %.100q", "this host builds only for linux/"+runtime.GOARCH, platform)
	}
	return err
}

func (p *planner) image(name string) (plan.Config, error) {
	config, known := p.images[name]
	if known {
		return config, nil
	}
	config, err := p.host.Config(name)
	if err != nil {
		return config, hostError{err}
	}
	p.images[name] = config
	return config, nil
}

// source finds what a --from names: an earlier stage, by name or number, or else an image.
func (p *planner) source(s *stage, name string) (plan.Files, error) {
	from := p.named[strings.ToLower(name)]
	index, notNumber := strconv.Atoi(name)
	switch {
	case strings.Contains(name, "$"):
		return plan.Files{}, errors.New(`--from takes no variables; name a stage that starts "FROM $NAME"`)
	case notNumber == nil && (index < 0 || index >= len(p.stages)):
		return plan.Files{}, fmt.Errorf("there is no stage %d", index)
	case notNumber == nil:
		from = p.stages[index]
	case from == nil && name == scratch:
		return plan.Files{}, nil
	case from == nil:
		_, err := p.image(name)
		return plan.Files{Image: name}, err
	}
	if from.index >= s.index {
		return plan.Files{}, fmt.Errorf("the stage %.100q must come before the one that reads it", name)
	}
	err := p.planStage(from)
	return from.files, err
}

// trigger carries out one of the base's ONBUILDs, as if on the line of the FROM.
func (p *planner) trigger(s *stage, text string) (err error) {
	defer func() {
		if refusal, ok := errors.AsType[*plan.Error](blame(0, err)); ok && refusal.Line == 0 {
			refusal.Message = fmt.Sprintf("the base's ONBUILD %.200q: %s", text, refusal.Message)
			err = refusal
		}
	}()
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return err
	}
	if len(parsed.AST.Children) != 1 {
		return errors.New("it is not one instruction")
	}
	c, err := instructions.ParseCommand(parsed.AST.Children[0])
	if err != nil {
		return err
	}
	return p.instruction(s, c, plan.Step{Line: lineOf(s.Location), Text: "ONBUILD " + fmt.Sprint(c)})
}

func (p *planner) instruction(s *stage, c instructions.Command, step plan.Step) (err error) {
	if err := p.expandAll(s, c); err != nil {
		return err
	}
	switch c := c.(type) {
	case *instructions.RunCommand:
		step.Run, err = p.run(s, c)
	case *instructions.CopyCommand:
		step.Copies, err = p.copy(s, c)
	case *instructions.AddCommand:
		step.Copies, err = s.add(c)
	case *instructions.WorkdirCommand:
		s.config.WorkingDir = s.absolute(c.Path)
		if s.config.WorkingDir != "/" {
			step.MakeDir = &plan.MakeDir{Path: s.config.WorkingDir, User: s.config.User}
		}
	case *instructions.ArgCommand:
		err = p.declare(c, &s.vars)
	default:
		err = p.configure(s, c)
	}
	if err != nil {
		return err
	}
	return p.addStep(s, step)
}

func (p *planner) expandAll(s *stage, c instructions.Command) error {
	_, isArg := c.(*instructions.ArgCommand)
	if words, ok := c.(instructions.SupportsSingleWordExpansion); ok && !isArg {
		if err := words.Expand(s.vars.expander(shell.NewLex(p.escape))); err != nil {
			return err
		}
	}
	documents, ok := c.(instructions.SupportsSingleWordExpansionRaw)
	if !ok {
		return nil
	}
	// A here-document keeps its quotes, and has the shell's escape whatever the directive says.
	lex := shell.NewLex('\\')
	lex.SkipProcessQuotes = true
	return documents.ExpandRaw(s.vars.expander(lex))
}

func (p *planner) addStep(s *stage, step plan.Step) error {
	step.Text = shorten(step.Text, maxText)
	encoded, err := json.Marshal(step)
	if err != nil {
		return err
	}
	p.steps++
	p.bytes += len(encoded)
	switch {
	case p.steps > plan.MaxSteps:
		return fmt.Errorf("the target needs more than %d instructions", plan.MaxSteps)
	case p.bytes > plan.MaxBytes/2:
		return fmt.Errorf("the instructions take more than %d bytes, with their variables", plan.MaxBytes/2)
	case strings.Contains(strings.ReplaceAll(string(encoded), `\\`, ""), `\u0000`):
		return errors.New("the instruction holds a NUL")
	}
	s.steps = append(s.steps, step)
	return nil
}

func (s *stage) command(c instructions.ShellDependantCmdLine) []string {
	if !c.PrependShell {
		return c.CmdLine
	}
	shell := s.config.Shell
	if len(shell) == 0 {
		shell = []string{"/bin/sh", "-c"}
	}
	return append(slices.Clone(shell), strings.Join(c.CmdLine, " "))
}
