package gateway

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// A message is the parts of a request that can carry a secret.
type message struct {
	header http.Header
	query  string
	// The body is here only if it is held. Otherwise it streams past, unread.
	held bool
	body []byte
}

// A swap records what was done with the placeholders in one request.
type swap struct {
	secrets []*secret
	request request

	used     []use
	withheld []string
	undo     []string // pairs: what was sent, and what the guest wrote
	signing  *signing // nil unless the request is to be signed again
	refusal  string   // why the request must not be sent
}

type use struct {
	*secret
	at place
}

// swapSecrets replaces the placeholders in m whose secrets are bound to the request, of which
// m is a copy. The others stay, since a client may carry its headers along a redirect, and a
// placeholder is worth nothing.
func (r *Rules) swapSecrets(original *http.Request, m *message, request request) *swap {
	s := &swap{secrets: r.secrets, request: request}
	if len(r.secrets) == 0 {
		return s
	}
	s.inSignature(original, m)
	s.inHeaders(m.header)
	m.query = s.inPairs(m.query, inQuery)
	if m.held {
		s.inBody(m)
	}
	return s
}

func (s *swap) inHeaders(h http.Header) {
	for header, values := range h {
		at := place{inHeader, header}
		for i, written := range values {
			scheme, encoded, _ := strings.Cut(written, " ")
			if header == "Authorization" && strings.EqualFold(scheme, "Basic") {
				// This is how git and pip send a token.
				if plain, err := base64.StdEncoding.DecodeString(encoded); err == nil {
					if swapped := s.replace(string(plain), at); swapped != string(plain) {
						sent := base64.StdEncoding.EncodeToString([]byte(swapped))
						values[i], s.undo = scheme+" "+sent, append(s.undo, sent, encoded)
					}
					continue
				}
			}
			values[i] = s.replace(written, at)
		}
	}
}

// replace makes one pass, so that a value is never itself searched.
func (s *swap) replace(text string, at place) string {
	var out strings.Builder
	for s.refusal == "" {
		start := strings.Index(text, placeholderPrefix)
		if start < 0 {
			break
		}
		out.WriteString(text[:start])
		text = text[start:]
		read, write := placeholderPrefix, placeholderPrefix
		if i := slices.IndexFunc(s.secrets, func(c *secret) bool { return strings.HasPrefix(text, c.placeholder) }); i >= 0 {
			read, write = s.secrets[i].placeholder, s.choose(s.secrets[i], at)
		}
		out.WriteString(write)
		text = text[len(read):]
	}
	return out.String() + text
}

// secretFor returns nil unless text is a placeholder, and no more.
func (s *swap) secretFor(text string) *secret {
	if !strings.HasPrefix(text, placeholderPrefix) {
		return nil
	}
	if i := slices.IndexFunc(s.secrets, func(c *secret) bool { return c.placeholder == text }); i >= 0 {
		return s.secrets[i]
	}
	return nil
}

// choose returns the secret's value or its placeholder.
func (s *swap) choose(c *secret, at place) string {
	switch {
	case s.refusal != "":
	case len(s.used)+len(s.withheld) == maxSwaps:
		s.refusal = fmt.Sprintf("a request may hold at most %d placeholders", maxSwaps)
	case !c.boundTo(s.request, at):
		s.withheld = append(s.withheld, c.name)
	case c.lost:
		s.refusal = "the value of the secret " + c.name + " is gone, as it is after a reboot, a move or a snapshot; give it again with the sandbox's policy"
	case c.expired():
		s.refusal = "the secret " + c.name + " has expired"
	case slices.ContainsFunc(s.request.methods, echoes):
		s.refusal = "the server would echo the secret " + c.name
	default:
		s.used = append(s.used, use{c, at})
		if c.spellings != nil {
			for _, sent := range []string{c.value, escapeField(c.value), url.QueryEscape(c.value), url.PathEscape(c.value)} {
				s.undo = append(s.undo, sent, c.placeholder)
			}
		}
		return c.value
	}
	return c.placeholder
}

func echoes(method string) bool {
	return strings.EqualFold(method, http.MethodTrace) || strings.EqualFold(method, "TRACK")
}

// revoked says why r no longer gives the request a secret that it holds, or "".
// A new value alone revokes nothing, so rotating a secret breaks no download.
func (s *swap) revoked(r *Rules) string {
	for _, u := range s.used {
		if !slices.ContainsFunc(r.secrets, func(c *secret) bool {
			return c.name == u.name && c.boundTo(s.request, u.at) && (c.expires.Equal(u.expires) || !c.expired())
		}) {
			return "the secret " + u.name + " was withdrawn"
		}
	}
	return ""
}

func (s *swap) names() (used, withheld []string) {
	for _, u := range s.used {
		used = append(used, u.name)
	}
	slices.Sort(used)
	return slices.Compact(used), slices.Compact(slices.Sorted(slices.Values(s.withheld)))
}
