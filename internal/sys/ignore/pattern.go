package ignore

import (
	"path"
	"slices"
	"strings"
)

// anyDepth stands for any number of folders.
const anyDepth = "**"

// pattern is a line of a .gitignore. It matches a name itself, and not what is below that.
type pattern struct {
	// depth is how many folders lead to the one that it was read in.
	depth               int
	parts               []string
	negated, onlyFolder bool
}

func parse(line string, depth int) pattern {
	p := pattern{depth: depth}
	if trimmed := strings.TrimRight(line, " "); strings.HasSuffix(trimmed, `\`) && trimmed != line {
		line = trimmed + " "
	} else {
		line = trimmed
	}
	line, p.negated = strings.CutPrefix(line, "!")
	line, p.onlyFolder = strings.CutSuffix(line, "/")
	if !strings.Contains(line, "/") {
		line = anyDepth + "/" + line
	}
	line = strings.NewReplacer(`\[`, `\[`, `\\`, `\\`, "[!", "[^").Replace(line)
	p.parts = strings.Split(strings.TrimPrefix(line, "/"), "/")
	if last := len(p.parts) - 1; p.parts[last] == anyDepth {
		p.parts = slices.Insert(p.parts, last, "*") // all that is inside, and not the folder itself
	}
	return p
}

// matches goes back only to the latest anyDepth, so no pattern makes it slow.
func (p *pattern) matches(name []string, isFolder bool) bool {
	if p.onlyFolder && !isFolder {
		return false
	}
	i, j, wild, taken := 0, p.depth, -1, 0
	for j < len(name) {
		switch {
		case i < len(p.parts) && p.parts[i] == anyDepth:
			wild, taken, i = i, j, i+1
		case i < len(p.parts) && matchesPart(p.parts[i], name[j]):
			i, j = i+1, j+1
		case wild < 0:
			return false
		default:
			taken++
			i, j = wild+1, taken
		}
	}
	return !slices.ContainsFunc(p.parts[i:], func(part string) bool { return part != anyDepth })
}

func matchesPart(part, name string) bool {
	matched, _ := path.Match(part, name) // for git too, a malformed pattern matches nothing
	return matched
}

// decide goes by the last pattern that matches.
func decide(patterns []pattern, name []string, isFolder bool) (skips, decided bool) {
	for i := range slices.Backward(patterns) {
		if patterns[i].matches(name, isFolder) {
			return !patterns[i].negated, true
		}
	}
	return false, false
}
