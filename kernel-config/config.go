package kernelconfig

import (
	_ "embed" // for the configuration
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
)

//go:embed x86_64.config
var guestConfig string

// sharedText is not named as a header, which Go would take for cgo's.
//
//go:embed shared_text.h.in
var sharedText []byte

// settings map an option's name, such as CONFIG_SMP, to its value.
type settings map[string]string

var (
	setLine   = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^(CONFIG_\w+)=(.+)$`) })
	unsetLine = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^# (CONFIG_\w+) is not set$`) })
)

// parseSettings reads the format of a .config file.
func parseSettings(text string) (settings, error) {
	s := settings{}
	for i, line := range strings.Split(text, "\n") {
		line = strings.TrimSpace(line)
		if m := setLine().FindStringSubmatch(line); m != nil {
			s[m[1]] = m[2]
		} else if m := unsetLine().FindStringSubmatch(line); m != nil {
			s[m[1]] = "n"
		} else if line != "" && line[0] != '#' {
			return nil, fmt.Errorf("line %d of the configuration is not an option: %.80q", i+1, line)
		}
	}
	return s, nil
}

func (s settings) String() string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if s[name] == "n" {
			fmt.Fprintf(&text, "# %s is not set\n", name)
		} else {
			fmt.Fprintf(&text, "%s=%s\n", name, s[name])
		}
	}
	return text.String()
}

// adaptTo respells options for an older kernel, which its own settings give away.
func (s settings) adaptTo(base settings) {
	// There BASE_SMALL is a number that follows from BASE_FULL.
	if _, old := base["CONFIG_BASE_FULL"]; old && s["CONFIG_BASE_SMALL"] == "n" {
		s["CONFIG_BASE_FULL"], s["CONFIG_BASE_SMALL"] = "y", "0"
	}
}

// checkKept names each option that Kconfig changed. It does that silently, when
// a dependency is unmet or another option selects this one.
func (s settings) checkKept(final settings) error {
	var lost []string
	for _, name := range slices.Sorted(maps.Keys(s)) {
		switch got, ok := final[name]; {
		case !ok && s[name] != "n":
			lost = append(lost, fmt.Sprintf("%s=%s is unknown or lacks a dependency", name, s[name]))
		case ok && got != s[name]:
			lost = append(lost, fmt.Sprintf("%s=%s became %s", name, s[name], got))
		}
	}
	if len(lost) > 0 {
		return fmt.Errorf("%w: %s; use the source of Linux %s", ErrOptionsLost, strings.Join(lost, ", "), preferredRelease)
	}
	return nil
}
