package gateway

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// Limits on a sandbox's secrets.
const (
	MaxSecrets     = 256
	MaxSecretBytes = 16 << 10
	maxSecretName  = 128
	maxSwaps       = 16 // placeholders replaced in one request
)

const placeholderPrefix = "bulkhead-secret-"

// credentialHeaders are where a secret may go by default. Servers repeat, store and log
// other headers far more freely. The guest picks a header's name, so this is no pattern.
var credentialHeaders = []string{
	"Authorization", "Cookie", "Api-Key", "Apikey", "X-Api-Key", "X-Api-Token", "X-Access-Token", "X-Auth-Key", "X-Auth-Token",
	"Dd-Api-Key", "Dd-Application-Key", "Job-Token", "Ocp-Apim-Subscription-Key", "Private-Token", "X-Consul-Token",
	"X-Goog-Api-Key", "X-Jfrog-Art-Api", "X-Nuget-Apikey", "X-Subscription-Token", "X-Vault-Token", "Xi-Api-Key",
}

// anyHeader stands for every header, among [Secret.Headers].
const anyHeader = "*"

// ErrInvalidSecret is wrapped by every error about a secret.
var ErrInvalidSecret = fmt.Errorf("%w secret", api.ErrInvalid)

// Placeholder returns what the guest holds for the secret of that name. It
// depends on the name alone, so it survives a restore or a change of value.
func Placeholder(name string) string {
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s%x", placeholderPrefix, sum[:12])
}

type secret struct {
	name, placeholder, value string
	hosts                    *policy.Matcher
	headers                  []string
	spellings                []string // none if it is unscrubbed
	expires                  time.Time
	lost                     bool
}

func compileSecrets(secrets []api.Secret) (out []*secret, err error) {
	if len(secrets) > MaxSecrets {
		return nil, fmt.Errorf("%w: there are %d, and the limit is %d", ErrInvalidSecret, len(secrets), MaxSecrets)
	}
	for i, s := range secrets {
		if !isVariable(s.Name) {
			// It is not quoted, since it may be a value in the wrong place.
			return nil, fmt.Errorf("%w: the name of secret %d is not that of an environment variable", ErrInvalidSecret, i+1)
		}
		compiled, err := compileSecret(s)
		if slices.ContainsFunc(out, func(other *secret) bool { return other.name == s.Name }) {
			err = errors.New("it is given twice; list all of its hosts in one")
		}
		if err != nil {
			return nil, fmt.Errorf("%w: %s: %w", ErrInvalidSecret, s.Name, err)
		}
		out = append(out, compiled)
	}
	return out, nil
}

func isVariable(name string) bool {
	return name != "" && len(name) <= maxSecretName && (name[0] < '0' || name[0] > '9') &&
		strings.Trim(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_") == ""
}

func compileSecret(s api.Secret) (_ *secret, err error) {
	// A value read from a file ends in a line break.
	c := &secret{name: s.Name, placeholder: Placeholder(s.Name), value: strings.TrimRight(s.Value, "\r\n"), expires: s.Expires}
	switch {
	case c.value == "":
		return nil, errors.New("its value is empty")
	case len(c.value) > MaxSecretBytes:
		return nil, fmt.Errorf("its value is longer than %d bytes", MaxSecretBytes)
	case !httpguts.ValidHeaderFieldValue(c.value):
		return nil, errors.New("its value holds a line break or a control character, which a header cannot")
	case len(s.Hosts) == 0:
		return nil, errors.New("it is bound to no host; name those that may get it")
	case len(c.value) < MinScrubBytes && !s.Unscrubbed:
		return nil, fmt.Errorf("its value is under %d bytes, too short to be found in responses; use a longer one, or mark it unscrubbed", MinScrubBytes)
	case !s.Unscrubbed:
		c.spellings = spellings(c.value)
	}
	var hosts policy.Policy
	for _, text := range s.Hosts {
		rule, err := policy.ParseAllow(text)
		if err != nil {
			return nil, err
		}
		if !policy.IsName(rule) || rule.PassThrough {
			return nil, fmt.Errorf("it cannot be bound to %q; give a name that is not passed through", rule)
		}
		rule.Internal = false // Where a name may resolve is for the policy to say.
		hosts.Allow = append(hosts.Allow, rule)
	}
	for _, header := range s.Headers {
		if !httpguts.ValidHeaderFieldName(header) {
			return nil, fmt.Errorf("%q is not the name of a header", header)
		}
		c.headers = append(c.headers, http.CanonicalHeaderKey(header))
	}
	if len(c.headers) == 0 {
		c.headers = credentialHeaders
	}
	c.hosts, err = policy.Compile(hosts)
	return c, err
}

func (s *secret) boundTo(r request, header string) bool {
	return r.secure && (slices.Contains(s.headers, anyHeader) || slices.Contains(s.headers, header)) && r.decide(s.hosts).Allowed
}

func (s *secret) expired() bool { return !s.expires.IsZero() && !time.Now().Before(s.expires) }

// A swap records what was done with the placeholders in one request.
type swap struct {
	used     []use
	withheld []string
	undo     []string // pairs: what was sent, and what the guest wrote
	refusal  string   // why the request must not be sent
}

type use struct {
	*secret
	header string
}

// swapSecrets replaces the placeholders in h whose secrets are bound to the
// request. The others stay, since a client may carry its headers along a
// redirect, and a placeholder is worth nothing.
func (r *Rules) swapSecrets(h http.Header, request request) (s swap) {
	if len(r.secrets) == 0 {
		return s
	}
	for header, values := range h {
		for i, written := range values {
			scheme, encoded, _ := strings.Cut(written, " ")
			if header == "Authorization" && strings.EqualFold(scheme, "Basic") {
				// This is how git and pip send a token.
				if plain, err := base64.StdEncoding.DecodeString(encoded); err == nil {
					if swapped := s.replace(r, string(plain), header, request); swapped != string(plain) {
						sent := base64.StdEncoding.EncodeToString([]byte(swapped))
						values[i], s.undo = scheme+" "+sent, append(s.undo, sent, encoded)
					}
					continue
				}
			}
			values[i] = s.replace(r, written, header, request)
		}
	}
	return s
}

// replace makes one pass, so that a value is never itself searched.
func (s *swap) replace(r *Rules, text, header string, request request) string {
	var out strings.Builder
	for s.refusal == "" {
		at := strings.Index(text, placeholderPrefix)
		if at < 0 {
			break
		}
		out.WriteString(text[:at])
		text = text[at:]
		read, write := placeholderPrefix, placeholderPrefix
		if i := slices.IndexFunc(r.secrets, func(c *secret) bool { return strings.HasPrefix(text, c.placeholder) }); i >= 0 {
			read, write = r.secrets[i].placeholder, s.choose(r.secrets[i], header, request)
		}
		out.WriteString(write)
		text = text[len(read):]
	}
	return out.String() + text
}

// choose returns the secret's value or its placeholder.
func (s *swap) choose(c *secret, header string, request request) string {
	switch {
	case len(s.used)+len(s.withheld) == maxSwaps:
		s.refusal = fmt.Sprintf("a request may hold at most %d placeholders", maxSwaps)
	case !c.boundTo(request, header):
		s.withheld = append(s.withheld, c.name)
	case c.lost:
		s.refusal = "the value of the secret " + c.name + " is gone, as it is after a reboot, a move or a snapshot; give it again with the sandbox's policy"
	case c.expired():
		s.refusal = "the secret " + c.name + " has expired"
	case slices.ContainsFunc(request.methods, echoes):
		s.refusal = "the server would echo the secret " + c.name
	default:
		s.used = append(s.used, use{c, header})
		if c.spellings != nil {
			s.undo = append(s.undo, c.value, c.placeholder, url.QueryEscape(c.value), c.placeholder, url.PathEscape(c.value), c.placeholder)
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
func (s swap) revoked(r *Rules, request request) string {
	for _, u := range s.used {
		if !slices.ContainsFunc(r.secrets, func(c *secret) bool {
			return c.name == u.name && c.boundTo(request, u.header) && (c.expires.Equal(u.expires) || !c.expired())
		}) {
			return "the secret " + u.name + " was withdrawn"
		}
	}
	return ""
}

func (s swap) names() (used, withheld []string) {
	for _, u := range s.used {
		used = append(used, u.name)
	}
	slices.Sort(used)
	return slices.Compact(used), slices.Compact(slices.Sorted(slices.Values(s.withheld)))
}
