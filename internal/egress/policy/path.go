package policy

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// maxDecodes bounds how many layers of percent-encoding a path may have.
const maxDecodes = 4

// A path is a URL path read in two ways, because the gateway forwards it
// unchanged and cannot know how the server will read it. An allow rule must
// match the strictest reading, and a deny rule need only match the loosest.
type path struct {
	strict []string // split at literal slashes, then decoded once
	loose  []string // fully decoded, folded, and split at anything like a slash
}

// readPath fails for a path that some server could take to lie outside its own
// prefix. Such a path is under no allowed path, and under every denied one.
func readPath(escaped string) (p path, ok bool) {
	rest, ok := strings.CutPrefix(escaped, "/")
	if !ok {
		return p, false
	}
	for segment := range strings.SplitSeq(rest, "/") {
		segment, err := url.PathUnescape(segment)
		if err != nil {
			return p, false
		}
		p.strict = append(p.strict, segment)
	}
	for range maxDecodes {
		rest = norm.NFKC.String(decodeOnce(rest))
	}
	if decodeOnce(rest) != rest || !utf8.ValidString(rest) || strings.ContainsFunc(rest, unicode.IsControl) ||
		strings.Contains(strings.ToLower(rest), "%u") {
		return p, false
	}
	for segment := range strings.FieldsFuncSeq(rest, func(r rune) bool { return r == '/' || r == '\\' }) {
		// Servlet containers drop ;parameters, a proxy that decodes too early
		// ends the path at ? or #, and Windows drops trailing dots and spaces.
		segment = segment[:strings.IndexAny(segment+";", ";?#")]
		trimmed := strings.TrimSpace(strings.TrimRight(segment, ". "))
		if trimmed != "" {
			p.loose = append(p.loose, strings.ToLower(strings.ToUpper(trimmed)))
		} else if strings.Contains(segment, ".") {
			return p, false
		}
	}
	return p, true
}

// decodeOnce decodes the valid escapes in s and leaves the others.
func decodeOnce(s string) string {
	if !strings.Contains(s, "%") {
		return s
	}
	var b strings.Builder
	for i := 0; i < len(s); i++ {
		if s[i] == '%' && i+2 < len(s) {
			if c, err := url.PathUnescape(s[i : i+3]); err == nil {
				b.WriteString(c)
				i += 2
				continue
			}
		}
		b.WriteByte(s[i])
	}
	return b.String()
}

// isSurelyUnder is how an allow rule matches. npm escapes the slash in a package's name,
// as in /@acme%2flib, so there alone an escaped slash may end a segment too.
func (p path) isSurelyUnder(prefix path) bool {
	if hasPrefix(p.strict, prefix.strict) {
		return true
	}
	i := slices.IndexFunc(p.strict, isScopedPackage)
	return i >= 0 && hasPrefix(slices.Concat(p.strict[:i], strings.Split(p.strict[i], "/"), p.strict[i+1:]), prefix.strict)
}

func isScopedPackage(segment string) bool {
	isName := func(s string) bool {
		return s != "" && isASCII(s) && strings.Trim(strings.ToLower(s), nameBytes+"~") == ""
	}
	scope, name, _ := strings.Cut(segment, "/")
	scope, marked := strings.CutPrefix(scope, "@")
	return marked && isName(scope) && isName(name)
}

func hasPrefix(segments, prefix []string) bool {
	return len(segments) >= len(prefix) && slices.Equal(segments[:len(prefix)], prefix)
}

// cleanPath returns a rule's path escaped, and with no trailing slash.
func cleanPath(s string) (string, error) {
	if !strings.HasPrefix(s, "/") {
		return "", fmt.Errorf("path %s does not start with a slash; add one", quote(s))
	}
	prefix := strings.TrimSuffix(strings.TrimSuffix(strings.TrimSuffix(s, "/**"), "/*"), "/")
	if prefix == "" {
		return "/", nil
	}
	if strings.ContainsAny(prefix, "*?#") {
		return "", fmt.Errorf("path %s holds *, ? or #; give a plain path, which covers everything below it", quote(s))
	}
	p, ok := readPath(prefix)
	if !ok || slices.Contains(p.strict, "") {
		return "", fmt.Errorf("servers would disagree on what path %s means; remove dot segments, double slashes and stray escapes", quote(s))
	}
	for i, segment := range p.strict {
		p.strict[i] = url.PathEscape(segment)
	}
	return "/" + strings.Join(p.strict, "/"), nil
}
