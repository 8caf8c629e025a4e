package templates

import (
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
)

// DefaultTag is the tag of a name that has none.
const DefaultTag = "default"

const (
	maxName        = 128
	nameCharacters = "abcdefghijklmnopqrstuvwxyz0123456789-_"
)

// reserved are words that E2B's routes have in the place of a name.
var reserved = []string{"aliases", "builds", "tags"}

// Name says which template. Owner is a key's name, or empty for the operator's.
type Name struct{ Owner, Name string }

// String is the name that the operator knows it by, and that of its folder.
func (n Name) String() string {
	if n.Owner == "" {
		return n.Name
	}
	return n.Owner + "." + n.Name
}

func splitName(text string) Name {
	if owner, name, found := strings.Cut(text, "."); found {
		return Name{owner, name}
	}
	return Name{Name: text}
}

// Parse reads NAME[:TAG] as owner means it. The tag is empty if there is none. The operator
// can name a key's template as KEY.NAME, and a key its own as KEY/NAME, which is E2B's form.
func Parse(owner, text string) (_ Name, tag string, err error) {
	word, tag, tagged := strings.Cut(strings.ToLower(strings.TrimSpace(text)), ":")
	name := splitName(word)
	if owner != "" {
		name = Name{owner, strings.TrimPrefix(word, owner+"/")}
	}
	if !isWord(name.Name, nameCharacters) || name.String() != name.Name && !isWord(name.Owner, nameCharacters) || strings.HasPrefix(word, ".") {
		return Name{}, "", fmt.Errorf("%w template name %.140q: use up to %d letters, digits, dashes and underscores", api.ErrInvalid, text, maxName)
	}
	if slices.Contains(reserved, name.Name) {
		return Name{}, "", fmt.Errorf("%w template name %q: it is reserved", api.ErrInvalid, name.Name)
	}
	if tagged {
		tag, err = ParseTag(tag)
	}
	return name, tag, err
}

// ParseTag returns a tag's normal form.
func ParseTag(text string) (string, error) {
	tag := strings.ToLower(strings.TrimSpace(text))
	if !isWord(tag, nameCharacters+".") {
		return "", fmt.Errorf("%w tag %.140q: use up to %d letters, digits, dots, dashes and underscores", api.ErrInvalid, text, maxName)
	}
	return tag, nil
}

func isWord(text, characters string) bool {
	return text != "" && len(text) <= maxName && strings.Trim(text, characters) == ""
}
