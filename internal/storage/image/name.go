package image

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

const (
	maxRepository = 255
	maxTag        = 128
	maxReference  = 512

	lowerAndDigits = "abcdefghijklmnopqrstuvwxyz0123456789"
	alphanumeric   = lowerAndDigits + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	officialPrefix = "library/"
)

// reference is a name in Docker's grammar. It has a tag or a digest, not both.
type reference struct {
	host, repository string
	tag, digest      string
}

// parseReference does not use go-containerregistry's parser, which differs from
// Docker's: it takes "localhost/app" for a name in the default registry, refuses
// one-letter names and accepts "a/../b".
func parseReference(s string) (reference, error) {
	if key, name := SplitOwned(s); key != "" {
		return parseOwned(key, name)
	}
	bad := func(reason string) (reference, error) {
		return reference{}, fmt.Errorf("%w %.200q: %s; the form is [HOST/]NAME[:TAG][@DIGEST]", ErrName, s, reason)
	}
	if len(s) > maxReference {
		return bad("it is too long")
	}
	r := reference{host: name.DefaultRegistry, tag: "latest"}
	rest, digest, pinned := strings.Cut(s, "@")
	if i := strings.LastIndexByte(rest, ':'); i > strings.LastIndexByte(rest, '/') {
		rest, r.tag = rest[:i], rest[i+1:]
		if !only(r.tag, alphanumeric+"_.-") || len(r.tag) > maxTag || r.tag[0] == '.' || r.tag[0] == '-' {
			return bad("a tag has up to 128 letters, digits, '_', '.' and '-'")
		}
	}
	if pinned {
		if !validDigest(digest) {
			return bad("a digest is sha256: and 64 lower-case hex digits")
		}
		r.tag, r.digest = "", digest
	}
	if len(rest) > maxRepository {
		return bad("it is too long")
	}
	if startsWithHost(rest) {
		var host string
		host, rest, _ = strings.Cut(rest, "/")
		registry, err := name.NewRegistry(host) // resolves the default registry's alias
		if err != nil || !validHost(host) {
			return bad("the registry is not a host with an optional port")
		}
		r.host = registry.RegistryStr()
		if r.host != reservedHost && isReservedHost(r.host) {
			return bad(reservedReason)
		}
	}
	for part := range strings.SplitSeq(rest, "/") {
		if !validComponent(part) {
			return bad("a name has lower-case letters and digits, joined by '.', '_', '-' or '/'")
		}
	}
	if r.host == name.DefaultRegistry && !strings.Contains(rest, "/") {
		rest = officialPrefix + rest
	}
	r.repository = rest
	return r, nil
}

// String gives the short form that Docker shows. It parses back to r.
func (r reference) String() string {
	if r.digest != "" {
		return r.shortRepository() + "@" + r.digest
	}
	return r.shortRepository() + ":" + r.tag
}

func (r reference) shortRepository() string {
	s := r.host + "/" + r.repository
	if r.host == name.DefaultRegistry && !startsWithHost(r.repository) {
		s = r.repository
		if short := strings.TrimPrefix(s, officialPrefix); !strings.Contains(short, "/") {
			s = short
		}
	}
	return s
}

func (r reference) identifier() string { return cmp.Or(r.digest, r.tag) }

func startsWithHost(s string) bool {
	first, _, more := strings.Cut(s, "/")
	return more && (strings.ContainsAny(first, ".:") || first == "localhost" || first != strings.ToLower(first))
}

// validHost takes a name, or an IPv6 address in brackets, with an optional port.
func validHost(s string) bool {
	if i := strings.LastIndexByte(s, ':'); i > strings.LastIndexByte(s, ']') {
		if _, err := strconv.ParseUint(s[i+1:], 10, 16); err != nil {
			return false
		}
		s = s[:i]
	}
	if inner, ok := strings.CutPrefix(s, "["); ok {
		inner, closed := strings.CutSuffix(inner, "]")
		addr, err := netip.ParseAddr(inner)
		return closed && err == nil && addr.Is6() && addr.Zone() == ""
	}
	return only(s, alphanumeric+".-") && s[0] != '.' && s[0] != '-'
}

func validComponent(s string) bool {
	for {
		rest := strings.TrimLeft(s, lowerAndDigits)
		if rest == s {
			return false
		}
		if rest == "" {
			return true
		}
		s = strings.TrimLeft(rest, "._-")
		if sep := rest[:len(rest)-len(s)]; sep != "." && sep != "_" && sep != "__" && !only(sep, "-") {
			return false
		}
	}
}

func validDigest(s string) bool {
	digits, ok := strings.CutPrefix(s, "sha256:")
	return ok && validID(digits)
}

func validID(s string) bool { return len(s) == 64 && only(s, "0123456789abcdef") }

// only reports whether s has at least one byte, and none outside set.
func only(s, set string) bool { return s != "" && strings.TrimLeft(s, set) == "" }

// NormalName returns the name under which an image is stored.
func NormalName(name string) (string, error) {
	ref, err := parseReference(name)
	if err != nil {
		return "", err
	}
	return ref.String(), nil
}
