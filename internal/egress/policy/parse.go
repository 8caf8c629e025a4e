package policy

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// ParseAllow reads one allow rule, the value of --allow:
//
//	[SCHEME://]HOST[:PORTS][/PATH] [methods=M,M] [path=/P]... [internal] [passthrough]
//
// SCHEME is http or https, which imply their port, or tcp or udp. PORTS is a
// list such as 443,8000-8099, or * for all. The result is in canonical form.
func ParseAllow(text string) (Rule, error) { return parseOne(text, false) }

// ParseDeny reads one deny rule. It differs from ParseAllow in that a URL's
// scheme implies no port: a denied site is denied on all of them.
func ParseDeny(text string) (Rule, error) { return parseOne(text, true) }

func parseOne(text string, deny bool) (Rule, error) {
	r, err := parseRule(strings.TrimPrefix(text, bom), deny)
	if err != nil {
		return Rule{}, fmt.Errorf("%w: rule %s: %w", ErrInvalid, quote(text), err)
	}
	return r, nil
}

// quote shows a rule in an error, without the password or the query that a
// pasted URL may hold.
func quote(text string) string {
	if i := strings.IndexByte(text, '?'); i >= 0 {
		text = text[:i] + "?..."
	}
	if i := strings.LastIndexByte(text, '@'); i >= 0 {
		text = "..." + text[i:]
	}
	if len(text) > 100 {
		text = text[:100] + "..."
	}
	return strconv.Quote(text)
}

func parseRule(text string, deny bool) (r Rule, err error) {
	if len(text) > MaxRuleBytes {
		return r, fmt.Errorf("longer than %d bytes; split it into several rules", MaxRuleBytes)
	}
	words := strings.Fields(text)
	if len(words) == 0 {
		return r, errors.New("empty; give a name, an address or a range")
	}
	if err := parseTarget(&r, words[0], deny); err != nil {
		return r, err
	}
	for _, word := range words[1:] {
		key, value, hasValue := strings.Cut(word, "=")
		switch key = strings.ToLower(key); {
		case key == "internal" && !hasValue:
			r.Internal = true
		case (key == "passthrough" || key == "pass-through") && !hasValue:
			r.PassThrough = true
		case (key == "methods" || key == "method") && hasValue:
			r.Methods = append(r.Methods, strings.Split(value, ",")...)
		case key == "path" && hasValue:
			if strings.Contains(value, ",/") {
				return r, errors.New("could be one path or several; repeat path= for each")
			}
			r.Paths = append(r.Paths, value)
		default:
			return r, fmt.Errorf("unknown option %s; a rule has one host, then any of methods=, path=, internal and passthrough", quote(word))
		}
	}
	return clean(r, deny)
}

func parseTarget(r *Rule, s string, deny bool) (err error) {
	var implied uint16
	if scheme, rest, ok := strings.Cut(s, "://"); ok && !strings.ContainsAny(scheme, "/?") {
		switch s, scheme = rest, strings.ToLower(scheme); scheme {
		case "http", "ws":
			implied = 80
		case "https", "wss":
			implied = 443
		case "tcp", "udp":
			r.Protocol = scheme
		default:
			return errors.New("unknown scheme; use http, https, tcp or udp, or write HOST:PORT passthrough")
		}
	}
	if implied != 0 {
		s, _, _ = strings.Cut(s, "#") // A fragment is never sent.
	}
	if strings.Contains(s, "?") {
		return errors.New("a rule cannot limit the query; remove it")
	}
	// A password may hold a slash, and a path may hold an @, as npm's do.
	if before, _, ok := strings.Cut(s, "@"); ok && !isHostAndPath(before) {
		return errors.New("a rule takes no user name or password; remove them, and use a secret")
	}
	if r.Host, s, err = cutHost(s, implied != 0); err != nil {
		return err
	}
	ports, path, _ := strings.Cut(s, "/")
	if path != "" {
		r.Paths = []string{"/" + path}
	}
	if _, ok := parsePrefix(r.Host); ok && implied != 0 {
		r.Protocol = "tcp"
	}
	if ports != "" {
		r.Ports, err = parsePorts(ports[1:])
	} else if implied != 0 && !deny {
		r.Ports = []PortRange{{First: implied}}
	}
	return err
}

func isHostAndPath(s string) bool {
	authority, _, hasPath := strings.Cut(s, "/")
	if _, ports, ok := strings.Cut(authority, ":"); ok && hasPath {
		_, err := parsePorts(ports)
		return err == nil
	}
	return hasPath
}

// cutHost splits s after its host. The rest is empty or starts with : or /.
// In a URL a slash always starts the path, never a prefix length.
func cutHost(s string, isURL bool) (host, rest string, err error) {
	if inner, ok := strings.CutPrefix(s, "["); ok {
		host, rest, ok = strings.Cut(inner, "]")
		if _, valid := parsePrefix(host); !ok || !valid || rest != "" && rest[0] != ':' && rest[0] != '/' {
			return "", "", errors.New("brackets hold an IPv6 address or range, as in [2001:db8::/32]:443")
		}
		return host, rest, nil
	}
	if _, ok := parsePrefix(s); ok && !isURL {
		return s, "", nil
	}
	end := strings.IndexAny(s+"/", ":/")
	if _, ok := parsePrefix(s[:end]); ok && !isURL && strings.HasPrefix(s[end:], "/") && s[end:] != "/" {
		end = strings.IndexByte(s+":", ':')
		if _, ok := parsePrefix(s[:end]); !ok {
			return "", "", errors.New("not a valid range; write it as in 192.0.2.0/24")
		}
	}
	return s[:end], s[end:], nil
}

func parsePorts(s string) ([]PortRange, error) {
	if s == "*" {
		return allPorts(), nil
	}
	var ports []PortRange
	for item := range strings.SplitSeq(s, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 16)
		last, err2 := strconv.ParseUint(to, 10, 16)
		if err1 != nil || err2 != nil || first == 0 || last < first {
			return nil, fmt.Errorf("bad port %s; ports run from 1 to 65535, as in :443, :80,443 or :8000-8099", quote(item))
		}
		ports = append(ports, PortRange{First: uint16(first), Last: uint16(last)})
	}
	return ports, nil
}

func allPorts() []PortRange { return []PortRange{{First: 1, Last: 65535}} }
