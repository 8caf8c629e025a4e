package e2bbuild

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
)

// maxVariables bounds their bytes in all, well below what a command can be given.
const maxVariables = 1 << 20

// inherited is what a value can refer to though the image does not set it.
var inherited = map[string]string{"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}

// setVariables expands $NAME and ${NAME:-DEFAULT} in each value, from before the step.
func (b *Build) setVariables(_ context.Context, step *Step) (bool, error) {
	before, room := map[string]string{}, maxVariables
	for _, entry := range b.state.Config.Env {
		name, value, _ := strings.Cut(entry, "=")
		before[name] = value
	}
	lookUp := func(reference string) string {
		name, fallback, _ := strings.Cut(reference, ":-")
		value := cmp.Or(before[name], inherited[name], fallback)
		room -= len(value)
		if room < 0 {
			return ""
		}
		return value
	}

	var added []string
	set := map[string]bool{}
	for pair := range slices.Chunk(step.Args, 2) {
		if pair[0] == "" || strings.ContainsAny(pair[0], "=\x00") || strings.Contains(pair[1], "\x00") {
			return false, &Error{fmt.Sprintf("the variable %.100q has no name, or = or a NUL byte where it cannot", pair[0])}
		}
		added = append(added, pair[0]+"="+os.Expand(pair[1], lookUp))
		set[pair[0]] = true
	}
	env := append(slices.DeleteFunc(slices.Clone(b.state.Config.Env), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return set[name]
	}), added...)
	if room < 0 || len(strings.Join(env, " ")) > maxVariables {
		return false, &Error{fmt.Sprintf("the variables are over %d bytes", maxVariables)}
	}
	b.state.Config.Env = env
	return false, nil
}
