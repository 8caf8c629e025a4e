// Package e2bbuild turns the steps of one of E2B's templates into those of a build, with the meaning
// that E2B gives them. It does not trust the steps, which reach a shell only as arguments.
package e2bbuild

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/e2b"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
)

// What the SDKs call the work before the first step, and after the last. Steps count from 1.
const (
	Base     = "base"
	finalize = "finalize"
)

// maxLayers leaves room in an image for those of a base.
const maxLayers = 100

// Step is one instruction.
type Step struct {
	Type  string   `json:"type"`
	Args  []string `json:"args,omitempty"`
	Files string   `json:"filesHash,omitempty"`
	Force bool     `json:"force,omitempty"`
	// These say how an SDK has uploaded.
	ForceUpload bool `json:"forceUpload,omitempty"`
	FollowLinks bool `json:"resolveSymlinks,omitempty"`
	Gzip        bool `json:"gzip,omitempty"`
}

// kind is a type of step. It takes from least to most arguments.
type kind struct {
	least, most int
	addsLayer   bool
	do          func(*Build, context.Context, *Step) (cached bool, err error)
}

var kinds = map[string]kind{
	"RUN":     {1, 2, true, (*Build).run},
	"COPY":    {2, 4, true, (*Build).copy},
	"WORKDIR": {1, 1, true, (*Build).setFolder},
	"USER":    {1, 1, true, (*Build).setUser},
	"ENV":     {2, 8192, false, (*Build).setVariables},
	"ARG":     {2, 8192, false, (*Build).setVariables},
}

// Check refuses steps that could not be carried out.
func Check(steps []Step) error {
	layers := 0
	for i, step := range steps {
		k, known := kinds[strings.ToUpper(step.Type)]
		switch n := len(step.Args); {
		case !known:
			return fmt.Errorf("%w step %d: the type %.20q is not one of RUN, COPY, WORKDIR, USER and ENV", api.ErrInvalid, i+1, step.Type)
		case n < k.least || n > k.most || !k.addsLayer && n%2 != 0 || step.Args[0] == "":
			return fmt.Errorf("%w step %d: %s has the wrong arguments", api.ErrInvalid, i+1, step.Type)
		case k.addsLayer:
			layers++
		}
	}
	if layers > maxLayers {
		return fmt.Errorf("%w template: it has %d steps that change files, and the limit is %d; join some commands", api.ErrInvalid, layers, maxLayers)
	}
	return nil
}

// Builder is a [build.Builder].
type Builder interface {
	Run(context.Context, build.State, build.Run) (_ build.State, cached bool, err error)
	Copy(context.Context, build.State, build.Copy) (_ build.State, cached bool, err error)
	MakeDir(context.Context, build.State, build.MakeDir) (_ build.State, cached bool, err error)
}

// Log takes a build's own messages, and its commands' output.
type Log interface {
	io.Writer
	Say(level, step, message string)
}

// Error is a failure that the steps' author has caused, and may read.
type Error struct{ message string }

func (e *Error) Error() string { return e.message }

// Build runs one template's steps.
type Build struct {
	Builder Builder
	Log     Log
	// Upload returns the path of the archive that an SDK has sent under a hash.
	Upload func(hash string) (path string, err error)
	// Force runs every step, cached or not.
	Force      bool
	HasNetwork bool

	// Until the last step, its WorkingDir is empty for the home of whoever runs a command.
	state   build.State
	current string
}

// Current names the step that was begun last.
func (b *Build) Current() string { return b.current }

// Run returns what the steps make of base. A template keeps its user and folder, and an image does not.
func (b *Build) Run(ctx context.Context, base build.State, isTemplate bool, steps []Step) (_ build.State, err error) {
	b.state, b.current = base, Base
	config := &b.state.Config
	if !isTemplate || config.User == "" {
		config.User, config.WorkingDir = e2b.User, ""
	}
	if config.WorkingDir == e2b.Home && config.User == e2b.User {
		config.WorkingDir = ""
	}
	if err := b.addTools(ctx, isTemplate); err != nil {
		return b.state, err
	}
	if err := b.prepare(ctx); err != nil {
		return b.state, err
	}
	for i := range steps {
		b.current = strconv.Itoa(i + 1)
		if err := b.runStep(ctx, &steps[i], len(steps)); err != nil {
			return b.state, err
		}
	}

	b.current = finalize
	if len(steps) > 0 {
		if err := b.prepare(ctx); err != nil {
			return b.state, err
		}
	}
	b.state.Config.WorkingDir, err = b.folder(ctx)
	return b.state, err
}

func (b *Build) runStep(ctx context.Context, step *Step, count int) error {
	b.Force = b.Force || step.Force
	b.Log.Say(templates.Info, b.current, fmt.Sprintf("[%s/%d] %s", b.current, count, describe(step)))
	cached, err := kinds[strings.ToUpper(step.Type)].do(b, ctx, step)
	if cached {
		b.Log.Say(templates.Info, b.current, fmt.Sprintf("[%s/%d] CACHED", b.current, count))
	}
	return blame(err, strings.ToUpper(step.Type)+" failed")
}

// describe leaves out variables' values, which may be secrets.
func describe(step *Step) string {
	words := []string{strings.ToUpper(step.Type)}
	for i, arg := range step.Args {
		if arg != "" && (words[0] != "ENV" && words[0] != "ARG" || i%2 == 0) {
			words = append(words, arg)
		}
	}
	return strings.Join(words, " ")
}

// blame turns what a guest has refused or failed at into an [Error].
func blame(err error, what string) error {
	if errors.As(err, new(*api.ExitError)) || errors.As(err, new(*protocol.Error)) || errors.Is(err, build.ErrNoUser) {
		return &Error{what + ": " + err.Error()}
	}
	return err
}

// apply takes on the state after a step, unless that has failed.
func (b *Build) apply(next build.State, cached bool, err error) (bool, error) {
	if err == nil {
		b.state = next
	}
	return cached, err
}

// asRoot runs a command of the build's own.
func (b *Build) asRoot(ctx context.Context, description string, args ...string) (cached bool, err error) {
	return b.apply(b.Builder.Run(ctx, b.state, build.Run{
		Description: description, Args: args, User: "0:0", Dir: "/", Stdout: b.Log, Stderr: b.Log, NoCache: b.Force,
	}))
}

func (b *Build) prepare(ctx context.Context) error {
	_, err := b.asRoot(ctx, "prepare the account "+e2b.User, e2b.TemplateCommand()...)
	return blame(err, "failed to prepare the account "+e2b.User)
}

// installTools adds the programs that E2B's templates all have, and that its ready commands use.
const installTools = `
want=
for pair in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
	command -v "${pair%:*}" >/dev/null || want="$want ${pair#*:}"
done
[ -n "$want" ] || exit 0
echo "Installing$want"
if command -v apt-get >/dev/null; then
	apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends ca-certificates $want
elif command -v apk >/dev/null; then
	apk add --no-cache ca-certificates $want
elif command -v dnf >/dev/null; then
	dnf -qy install $(echo $want | sed 's/iproute2/iproute/; s/procps/procps-ng/')
else
	exit 1
fi`

// addTools goes on without them if need be. A failure is not cached, so the next build tries again.
func (b *Build) addTools(ctx context.Context, isTemplate bool) error {
	if isTemplate || !b.HasNetwork {
		return nil
	}
	_, err := b.asRoot(ctx, "install the usual tools", "/bin/sh", "-c", installTools)
	if !errors.As(blame(err, ""), new(*Error)) {
		return err
	}
	b.Log.Say(templates.Warn, Base, "The image may lack sudo, curl, git, ss or pgrep, and they could not be installed")
	return nil
}
