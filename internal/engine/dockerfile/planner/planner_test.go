package planner

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

const systemPath = "PATH=" + defaultPath

// images is a host. It keeps the names that it was asked for.
type images struct{ asked []string }

func (*images) Begin(int) {}

func (i *images) Config(name string) (plan.Config, error) {
	i.asked = append(i.asked, name)
	switch name {
	case "bare", "other":
		return plan.Config{}, nil
	case "app":
		return plan.Config{
			Env: []string{"PATH=/bin", "LANG=C"}, User: "app", WorkingDir: "/app", Entrypoint: []string{"serve"}, Cmd: []string{"--help"},
			Labels: map[string]string{"base": "yes"}, Shell: []string{"bash", "-c"},
		}, nil
	case "hooked":
		return plan.Config{OnBuild: []string{"ENV HOOK=1", "COPY --from=other /a /b"}}, nil
	case "badhook":
		return plan.Config{OnBuild: []string{"RUN --network=host true"}}, nil
	}
	return plan.Config{}, fs.ErrNotExist
}

func planOf(t *testing.T, dockerfile string, change ...func(*plan.Request)) *plan.Plan {
	t.Helper()
	request := plan.Request{Dockerfile: []byte(dockerfile), Secrets: []string{"token"}}
	for _, f := range change {
		f(&request)
	}
	made, err := Plan(request, &images{})
	require.NoError(t, err)
	return made
}

func withArgs(pairs ...string) func(*plan.Request) {
	return func(r *plan.Request) {
		var args variables
		args.setAll(pairs)
		r.Args = args.values
	}
}

func lastStep(made *plan.Plan) plan.Step {
	steps := made.Stages[len(made.Stages)-1].Steps
	return steps[len(steps)-1]
}

func TestVariablesHaveDockersScopes(t *testing.T) {
	for name, c := range map[string]struct {
		dockerfile string
		args, want []string
	}{
		"a global is not seen until it is declared": {"ARG A=1\nFROM bare", nil, nil},
		"a global that is declared":                 {"ARG A=1\nFROM bare\nARG A", nil, []string{"A=1"}},
		"a stage's default wins over a global's":    {"ARG A=1\nFROM bare\nARG A=2", nil, []string{"A=2"}},
		"an argument wins over both":                {"ARG A=1\nFROM bare\nARG A=2", []string{"A=3"}, []string{"A=3"}},
		"an empty argument is a value":              {"FROM bare\nARG A=2", []string{"A="}, []string{"A="}},
		"an argument needs an ARG":                  {"FROM bare", []string{"A=3"}, nil},
		"an ARG with no value is unset":             {"FROM bare\nARG A\nENV B=${A-unset}", nil, []string{"B=unset"}},
		"a default that is not needed":              {"FROM bare\nARG A=${B:?}", []string{"A=3"}, []string{"A=3"}},
		"globals build on each other":               {"ARG A=ba\nARG B=${A}re\nFROM $B\nARG B", nil, []string{"B=bare"}},
		"ENV after ARG":                             {"FROM bare\nARG A\nENV A=env", []string{"A=arg"}, []string{"A=env"}},
		"one ENV sees the old values":               {"FROM bare\nENV A=1\nENV A=2 B=$A", nil, []string{"A=2", "B=1"}},
		"the old form of ENV":                       {"FROM bare\nENV A b  c", nil, []string{"A=b  c"}},
		"a base stage's ARGs are inherited":         {"FROM bare AS a\nARG A=1\nFROM a", nil, []string{"A=1"}},
		"another stage's are not":                   {"FROM bare AS a\nARG A=1\nFROM bare\nCOPY --from=a / /", nil, nil},
		"quotes and escapes":                        {"FROM bare\nENV A=x\nENV B='$A' C=\"$A y\" D=\\$A", nil, []string{"A=x", "B=$A", "C=x y", "D=$A"}},
		"modifiers": {
			"FROM bare\nARG A=a.b.c\nENV B=${A%.*} C=${A##*.} D=${A//./-} E=${A:+set} F=${G:-unset}", nil,
			[]string{"A=a.b.c", "B=a.b", "C=c", "D=a-b-c", "E=set", "F=unset"},
		},
		"the escape directive": {"# escape=`\nFROM bare\nENV A=c:\\x `\n B=`$A", nil, []string{`A=c:\x`, "B=$A"}},
		"the platform": {
			"FROM --platform=$BUILDPLATFORM bare AS Last\nARG TARGETPLATFORM TARGETARCH TARGETSTAGE", nil,
			[]string{"TARGETPLATFORM=linux/" + runtime.GOARCH, "TARGETARCH=" + runtime.GOARCH, "TARGETSTAGE=last"},
		},
	} {
		run := lastStep(planOf(t, c.dockerfile+"\nRUN env", withArgs(c.args...))).Run
		assert.Equal(t, append([]string{systemPath}, c.want...), run.Env, name)
	}
}

func TestArgumentsStayOutOfTheImage(t *testing.T) {
	made := planOf(t, "FROM bare AS unneeded\nARG C\nFROM bare\nARG A\nRUN echo $A", withArgs("A=hidden", "B=2", "C=3", "http_proxy=p"))
	assert.Equal(t, []string{systemPath}, made.Config.Env)
	assert.Equal(t, []string{"B"}, made.Unused)
	step := lastStep(made)
	assert.Equal(t, "RUN echo $A", step.Text)
	assert.Equal(t, []string{systemPath, "A=hidden"}, step.Run.Env)
	assert.Equal(t, []string{"HTTP_PROXY=p", "http_proxy=p"}, step.Run.Proxies)
}

func TestInstructionsSetTheConfig(t *testing.T) {
	set := func(names ...string) map[string]struct{} {
		all := map[string]struct{}{}
		for _, name := range names {
			all[name] = struct{}{}
		}
		return all
	}
	for lines, change := range map[string]func(*plan.Config){
		"":                                 func(*plan.Config) {},
		"ENV LANG=en NEW=$LANG":            func(c *plan.Config) { c.Env = []string{"PATH=/bin", "LANG=en", "NEW=C"} },
		"WORKDIR a\nWORKDIR ../$LANG/":     func(c *plan.Config) { c.WorkingDir = "/app/C" },
		"USER $LANG:0":                     func(c *plan.Config) { c.User = "C:0" },
		"CMD echo $LANG":                   func(c *plan.Config) { c.Cmd = []string{"bash", "-c", "echo $LANG"} },
		`CMD ["a", "$LANG"]`:               func(c *plan.Config) { c.Cmd = []string{"a", "$LANG"} },
		`ENTRYPOINT ["a"]`:                 func(c *plan.Config) { c.Entrypoint, c.Cmd = []string{"a"}, nil },
		"CMD [\"b\"]\nENTRYPOINT [\"a\"]":  func(c *plan.Config) { c.Entrypoint, c.Cmd = []string{"a"}, []string{"b"} },
		"ENTRYPOINT []":                    func(c *plan.Config) { c.Entrypoint, c.Cmd = nil, nil },
		"SHELL [\"z\"]\nENTRYPOINT a b":    func(c *plan.Config) { c.Shell, c.Entrypoint, c.Cmd = []string{"z"}, []string{"z", "a b"}, nil },
		`LABEL "a b"=$LANG base=no`:        func(c *plan.Config) { c.Labels = map[string]string{"a b": "C", "base": "no"} },
		"ARG P='1 2/UDP'\nEXPOSE $P 8-9":   func(c *plan.Config) { c.ExposedPorts = set("1/tcp", "2/udp", "8/tcp", "9/tcp") },
		"VOLUME /a /$LANG":                 func(c *plan.Config) { c.Volumes = set("/a", "/C") },
		"STOPSIGNAL SIGRTMIN+3":            func(c *plan.Config) { c.StopSignal = "SIGRTMIN+3" },
		"STOPSIGNAL quit":                  func(c *plan.Config) { c.StopSignal = "quit" },
		"MAINTAINER team@example.com":      func(c *plan.Config) { c.Author = "team@example.com" },
		"ONBUILD RUN --network=host false": func(c *plan.Config) { c.OnBuild = []string{"RUN --network=host false"} },
		"HEALTHCHECK NONE":                 func(c *plan.Config) { c.Healthcheck = &plan.Healthcheck{Test: []string{"NONE"}} },
		"HEALTHCHECK --interval=5s --retries=2 CMD ping": func(c *plan.Config) {
			c.Healthcheck = &plan.Healthcheck{Test: []string{"CMD-SHELL", "ping"}, Interval: 5 * time.Second, Retries: 2}
		},
	} {
		want, _ := new(images).Config("app")
		change(&want)
		assert.JSONEq(t, asJSON(t, want), asJSON(t, planOf(t, "FROM app\n"+lines).Config), lines)
	}
	labelled := planOf(t, "FROM scratch\nLABEL a=1 b=2", func(r *plan.Request) { r.Labels = map[string]string{"b": "$given"} })
	assert.JSONEq(t, `{"Env": ["`+systemPath+`"], "WorkingDir": "/", "Labels": {"a": "1", "b": "$given"}}`, asJSON(t, labelled.Config))
}

func asJSON(t *testing.T, value any) string {
	text, err := json.Marshal(value)
	require.NoError(t, err)
	return string(text)
}

func TestOnlyTheStagesThatTheTargetNeedsArePlanned(t *testing.T) {
	const dockerfile = `FROM app AS base
LABEL mine=1
FROM absent AS unneeded
RUN --network=host true
FROM base AS Tools
LABEL tools=1
FROM scratch
COPY a /
FROM base AS final
COPY --from=3 /a /a
RUN --mount=from=TOOLS,target=/t true
COPY --from=other /b /b
COPY --from=other /c /c
`
	host := &images{}
	made, err := Plan(plan.Request{Dockerfile: []byte(dockerfile)}, host)
	require.NoError(t, err)
	var order []string
	for _, s := range made.Stages {
		order = append(order, fmt.Sprintf("%s:%d from %q %d", s.Name, s.Steps[0].Line, s.Base.Image, s.Base.Stage))
	}
	assert.Equal(t, []string{`base:1 from "app" 0`, `:7 from "" 0`, `tools:5 from "" 1`, `final:9 from "" 1`}, order)
	assert.Equal(t, []string{"app", "other"}, host.asked)
	final := made.Stages[3].Steps
	assert.Equal(t, []plan.Files{{Stage: 2}, {Stage: 3}, {Image: "other"}}, []plan.Files{final[1].Copies[0].From, final[2].Run.Mounts[0].From, final[3].Copies[0].From})
	assert.Equal(t, map[string]string{"base": "yes", "mine": "1"}, made.Config.Labels, "a sibling's label must not arrive")

	tools := planOf(t, dockerfile, func(r *plan.Request) { r.Target = "TOOLS" })
	assert.Len(t, tools.Stages, 2)
	assert.Contains(t, tools.Config.Labels, "tools")
	_, err = Plan(plan.Request{Dockerfile: []byte(dockerfile), Target: "missing"}, host)
	assert.ErrorContains(t, err, `there is no stage "missing"; the named stages are ["base" "final" "tools" "unneeded"]`)
}

func TestTriggersRunInTheNextStageAlone(t *testing.T) {
	made := planOf(t, "FROM hooked AS a\nONBUILD RUN echo $HOOK\n\nFROM a AS b\nFROM b\nCOPY --from=badhook / /")
	var steps []string
	for _, s := range made.Stages {
		for _, step := range s.Steps {
			steps = append(steps, fmt.Sprint(step.Line, " ", step.Text))
		}
	}
	assert.Equal(t, []string{
		"1 FROM hooked AS a", "1 ONBUILD ENV HOOK=1", "1 ONBUILD COPY --from=other /a /b", "2 ONBUILD RUN echo $HOOK",
		"4 FROM a AS b", "4 ONBUILD RUN echo $HOOK", "5 FROM b", "6 COPY --from=badhook / /",
	}, steps)
	assert.Contains(t, made.Stages[1].Steps[1].Run.Env, "HOOK=1")
	assert.Empty(t, made.Config.OnBuild)
}

func TestRunTakesEachForm(t *testing.T) {
	bash := func(text string) plan.Run { return plan.Run{Args: []string{"bash", "-c", text}} }
	mounting := func(mounts ...plan.Mount) plan.Run { return plan.Run{Args: []string{"x"}, Mounts: mounts} }
	context := plan.Files{Context: true}
	for line, want := range map[string]plan.Run{
		"echo $LANG \\\n  # comment\n  more":  bash("echo $LANG   more"),
		`["echo", "$LANG"]`:                   {Args: []string{"echo", "$LANG"}},
		`--network=none ["x"]`:                {Args: []string{"x"}, NoNetwork: true},
		"<<EOF\necho $LANG\nEOF":              bash("echo $LANG\n"),
		"<<-EOF\n\techo\n\tEOF":               bash("echo\n"),
		"<<EOF\n#!/bin/python\npass\nEOF":     {Script: "#!/bin/python\npass\n"},
		"cat <<A >a && cat <<'B'\n1\nA\n2\nB": bash("cat <<A >a && cat <<'B'\n1\nA\n2\nB"),

		`--mount=target=. ["x"]`:                               mounting(plan.Mount{Type: plan.Bind, Target: "/app", From: context, Path: "/", ReadOnly: true}),
		`--mount=type=bind,source=../$LANG,target=in,rw ["x"]`: mounting(plan.Mount{Type: plan.Bind, Target: "/app/in", From: context, Path: "/C"}),
		`--mount=type=tmpfs,target=/t,size=1m ["x"]`:           mounting(plan.Mount{Type: plan.Tmpfs, Target: "/t", Path: "/", Size: 1 << 20}),
		`--mount=type=cache,target=/c/,sharing=locked,uid=1,gid=2,mode=0700 ["x"]`: mounting(
			plan.Mount{Type: plan.Cache, Target: "/c", Path: "/", ID: "/c", Sharing: "locked", UID: 1, GID: 2, Mode: new(uint32(0o700))}),
		`--mount=type=secret,id=token ["x"]`:        mounting(plan.Mount{Type: plan.Secret, Target: "/run/secrets/token", ID: "token", ReadOnly: true}),
		`--mount=type=secret,target=/a/token ["x"]`: mounting(plan.Mount{Type: plan.Secret, Target: "/a/token", ID: "token", ReadOnly: true}),
		`--mount=type=secret,id=token,env=T ["x"]`:  mounting(plan.Mount{Type: plan.Secret, Env: "T", ID: "token", ReadOnly: true}),
		`--mount=type=secret,id=absent ["x"]`:       mounting(),
	} {
		want.Env, want.User, want.Dir = []string{"PATH=/bin", "LANG=C"}, "app", "/app"
		assert.Equal(t, &want, lastStep(planOf(t, "FROM app\nRUN "+line)).Run, line)
	}
	assert.Equal(t, []string{"/bin/sh", "-c", "true"}, lastStep(planOf(t, "FROM bare\nRUN true")).Run.Args)
	assert.Equal(t, &plan.MakeDir{Path: "/app/a", User: "app"}, lastStep(planOf(t, "FROM app\nWORKDIR a")).MakeDir)
}

func TestCopyAndAddTakeEachForm(t *testing.T) {
	context, sum := plan.Files{Context: true}, "sha256:"+strings.Repeat("0", 64)
	for line, want := range map[string][]plan.Copy{
		"COPY a $LANG* .":        {{From: context, Paths: []string{"a", "C*"}, Dest: "/app/"}},
		`COPY ["a b", "../c"]`:   {{From: context, Paths: []string{"a b"}, Dest: "/c"}},
		"COPY --link a /b/.":     {{From: context, Paths: []string{"a"}, Dest: "/b/"}},
		"COPY --from=bare a /":   {{From: plan.Files{Image: "bare"}, Paths: []string{"a"}, Dest: "/"}},
		"ADD a.tar b/":           {{From: context, Paths: []string{"a.tar"}, Dest: "/app/b/", Unpack: true}},
		"ADD --unpack=false a b": {{From: context, Paths: []string{"a"}, Dest: "/app/b"}},
		"COPY --chown=$LANG:1 --chmod=u+x,go=rX --parents --exclude=*.md a/./b /": {
			{From: context, Paths: []string{"a/./b"}, Dest: "/", Chown: "C:1", Chmod: "u+x,go=rX", Parents: true, Exclude: []string{"*.md"}},
		},
		"COPY --chmod=755 <<a <<'b' /d/\n\"$LANG\" \\$LANG\na\n$LANG\nb": {
			{Name: "a", Content: "\"C\" $LANG\n", Dest: "/d/", Chmod: "755"}, {Name: "b", Content: "$LANG\n", Dest: "/d/", Chmod: "755"},
		},
		"ADD a https://example.com/b.tar?c d /": {
			{From: context, Paths: []string{"a"}, Dest: "/", Unpack: true},
			{URL: "https://example.com/b.tar?c", Name: "b.tar", Dest: "/"},
			{From: context, Paths: []string{"d"}, Dest: "/", Unpack: true},
		},
		"ADD --unpack --checksum=" + sum + " http://example.com /": {{URL: "http://example.com", Name: "__unnamed__", Checksum: sum, Dest: "/", Unpack: true}},
	} {
		assert.Equal(t, want, lastStep(planOf(t, "FROM app\n"+line)).Copies, line)
	}
}

var refusals = []struct {
	dockerfile  string
	line        int
	message     string
	unsupported bool
}{
	{"", 0, "no instructions", false},
	{"ARG A", 0, "no FROM", false},
	{"\nRUN true", 2, "no build stage", false},
	{"FROM bare\n\nRUM true", 3, "unknown instruction: RUM (did you mean RUN?)", false},
	{"FROM bare\nCOPY --bad a b", 2, "unknown flag: --bad", false},
	{"FROM bare\nRUN <<EOF\ntrue", 2, "unterminated heredoc", false},
	{"FROM bare\nRUN []", 2, "needs a command", false},
	{"FROM $NONE", 1, "is empty", false},
	{"FROM bare\nENV A=${B:?needed}", 2, "B: needed", false},
	{"FROM bare\nENV ${B}=1", 2, "cannot be a variable's name", false},
	{"FROM bare AS a\nRUN true\nCOPY --from=a / /", 3, "must come before", false},
	{"FROM bare AS a\nCOPY --from=b / /\nFROM a AS b", 2, "must come before", false},
	{"FROM bare\nCOPY --from=7 / /", 2, "no stage 7", false},
	{"FROM bare\nCOPY --from=$A / /", 2, "takes no variables", false},
	{"FROM bare\nCOPY --chmod=10000 a b", 2, "--chmod", false},
	{"FROM bare\nCOPY --exclude=[ a b", 2, "--exclude", false},
	{"FROM bare\nCOPY https://example.com/a b", 2, "use ADD", false},
	{"FROM bare\nADD --checksum=sha256:0 a b", 2, "needs one source", false},
	{"FROM bare\nADD --checksum=md5:0 https://example.com/a b", 2, "64 lower-case", false},
	{"FROM bare\nEXPOSE 65536", 2, "not a port", false},
	{"FROM bare\nEXPOSE 80/http", 2, "not a port", false},
	{"FROM bare\nSTOPSIGNAL SIGNONE", 2, "no signal", false},
	{"FROM bare\nVOLUME $NONE", 2, "cannot be empty", false},
	{"FROM bare\nRUN --mount=type=cache true", 2, "needs a target", false},
	{"FROM bare\nRUN --mount=type=secret,id=key,required true", 2, `the secret "key" is required`, false},
	{"FROM bare\nRUN caf\xe9", 2, "not UTF-8", false},
	{"FROM bare\nR\x00U\x00N", 2, "NUL", false},
	{"FROM bare\nRUN [\"\\u0000\"]", 2, "NUL", false},
	{"# syntax=example.com/frontend\nFROM bare", 1, "only docker/dockerfile", true},
	{"FROM --platform=windows/amd64 bare", 1, "the platform", true},
	{"FROM bare\nRUN --network=host true", 2, "--network=host", true},
	{"FROM bare\nRUN --security=insecure true", 2, "--security", true},
	{"FROM bare\nRUN --device=example.com/gpu true", 2, "--device", true},
	{"FROM bare\nRUN --mount=type=ssh true", 2, "type=ssh", true},
	{"FROM bare\nADD https://example.com/a.git#main /", 2, "Git", true},
	{"FROM bare\nRUN" + strings.Join(strings.Split(" 123456789", ""), " --mount=type=cache,target=/") + " true", 2, "more than 8 caches", true},
	{"FROM bare\nADD git@example.com:a/b /", 2, "Git", true},
	{"\nFROM badhook", 2, `ONBUILD "RUN --network=host true": --network=host`, true},
	{"FROM bare\nENV A=0123456789abcdef\n" + strings.Repeat("ENV A=$A$A\n", 40), 18, "the variables take more than", false},
	{"FROM bare\nENV A=" + strings.Repeat("x", 60000) + "\nLABEL a=" + strings.Repeat("$A", 30000), 3, "expand to more than", false},
	{"FROM bare\n" + strings.Repeat("USER a\n", plan.MaxSteps), plan.MaxSteps + 1, "more than 4096 instructions", false},
	{"FROM bare\nENV A=" + strings.Repeat("x", 60000) + "\n" + strings.Repeat("RUN a\n", 300), 281, "with their variables", false},
}

func TestARefusalNamesItsLine(t *testing.T) {
	for _, c := range refusals {
		name := shorten(c.dockerfile, 100)
		_, err := Plan(plan.Request{Dockerfile: []byte(c.dockerfile)}, &images{})
		var refusal *plan.Error
		if assert.ErrorAs(t, err, &refusal, name) {
			assert.Equal(t, c.line, refusal.Line, name)
			assert.Contains(t, refusal.Message, c.message, name)
			assert.Equal(t, c.unsupported, refusal.Unsupported, name)
		}
	}
	_, err := Plan(plan.Request{Dockerfile: []byte("FROM absent")}, &images{})
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.NotErrorAs(t, err, new(*plan.Error))
}

const varied = `# syntax=docker/dockerfile:1
FROM app AS a
ENV A=1 \
    B=é
RUN <<EOF
#!/bin/sh
true
EOF
COPY <<EOF /a
$A
EOF
CMD ["x"]
`

func TestADockerfileAsEditorsSaveItGivesTheSamePlan(t *testing.T) {
	crlf := strings.ReplaceAll(varied, "\n", "\r\n")
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(crlf)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	untitled := func(made *plan.Plan) *plan.Plan {
		for i := range made.Stages[0].Steps {
			made.Stages[0].Steps[i].Text = ""
		}
		return made
	}
	for name, text := range map[string]string{
		"CRLF": crlf, "CR": strings.ReplaceAll(varied, "\n", "\r"), "a BOM": "\ufeff" + varied, "UTF-16": string(wide), "no last newline": strings.TrimSpace(varied),
		"a comment in Latin-1": varied + "# caf\xe9\n",
		"lower case":           strings.NewReplacer("FROM", "from", "AS", "as", "ENV", "env", "RUN", "run", "COPY", "copy", "CMD", "cmd").Replace(varied),
	} {
		assert.Equal(t, untitled(planOf(t, varied)), untitled(planOf(t, text)), name)
	}
}

// A plan refers only to what comes before, and a refusal to a line that there is.
func FuzzPlan(f *testing.F) {
	f.Add(varied)
	f.Add("ARG B=hooked\nFROM $B AS a\nEXPOSE 1-3\nFROM a\nRUN --mount=type=cache,from=a,target=x true\nADD --chmod=a+x http://example.com/a b")
	for _, c := range refusals {
		f.Add(shorten(c.dockerfile, 200))
	}
	f.Fuzz(func(t *testing.T, dockerfile string) {
		made, err := Plan(plan.Request{Dockerfile: []byte(dockerfile)}, &images{})
		if refusal, ok := errors.AsType[*plan.Error](err); ok {
			require.LessOrEqual(t, refusal.Line, strings.Count(dockerfile, "\n")+1)
			return
		} else if err != nil {
			require.ErrorIs(t, err, fs.ErrNotExist)
			return
		}
		for i, s := range made.Stages {
			require.LessOrEqual(t, s.Base.Stage, i)
			for _, step := range s.Steps {
				require.Positive(t, step.Line)
				for _, c := range step.Copies {
					require.LessOrEqual(t, c.From.Stage, i)
					require.Regexp(t, "^/", c.Dest)
				}
				if step.Run != nil {
					require.True(t, len(step.Run.Args) > 0 || step.Run.Script != "")
				}
			}
		}
	})
}
