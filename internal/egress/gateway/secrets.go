package gateway

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// Limits on a sandbox's secrets.
const (
	MaxSecrets     = 256
	MaxSecretBytes = 16 << 10
	maxSecretName  = 128
	maxFields      = 64 // parameters and fields that one secret names
	maxFieldBytes  = 256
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

// anyName stands for every header, parameter or field.
const anyName = "*"

// A place is where a request holds a placeholder.
type place struct {
	kind placeKind
	name string // of the header, the parameter, the field or the part of AWS credentials
}

type placeKind int

const (
	inHeader placeKind = iota
	inQuery
	inBody
	inSignature
)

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
	places                   map[placeKind][]string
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
	}
	if c.places, err = compilePlaces(s); err != nil {
		return nil, err
	}
	if !s.Unscrubbed {
		c.spellings = spellings(c.forms()...)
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
	c.hosts, err = policy.Compile(hosts)
	return c, err
}

func compilePlaces(s api.Secret) (map[placeKind][]string, error) {
	if part := awsPart(s); part != "" {
		switch {
		case part != awsKeyID && part != awsSecretKey && part != awsSessionToken:
			return nil, fmt.Errorf("its part of AWS credentials must be %s, %s or %s", awsKeyID, awsSecretKey, awsSessionToken)
		case len(s.Headers)+len(s.Query)+len(s.Body) > 0:
			return nil, errors.New("a part of AWS credentials is used only in signatures; remove its headers, query and body")
		}
		return map[placeKind][]string{inSignature: {part}}, nil
	}
	places := map[placeKind][]string{inQuery: s.Query, inBody: s.Body}
	fields := slices.Concat(s.Query, s.Body)
	switch {
	case len(fields) > maxFields:
		return nil, fmt.Errorf("it names more than %d parameters and fields", maxFields)
	case slices.ContainsFunc(fields, func(name string) bool { return name == "" || len(name) > maxFieldBytes || !utf8.ValidString(name) }):
		return nil, fmt.Errorf("the name of a parameter or a field is from 1 to %d bytes of UTF-8, such as client_secret", maxFieldBytes)
	case len(s.Body) > 0 && !utf8.ValidString(s.Value):
		return nil, errors.New("its value is not UTF-8, so it cannot go in a body")
	}
	for _, header := range s.Headers {
		if !httpguts.ValidHeaderFieldName(header) {
			return nil, fmt.Errorf("%q is not the name of a header", header)
		}
		places[inHeader] = append(places[inHeader], http.CanonicalHeaderKey(header))
	}
	if len(s.Headers) == 0 {
		places[inHeader] = credentialHeaders
	}
	return places, nil
}

// forms returns the value as it is, and as it is sent.
func (s *secret) forms() []string {
	forms := []string{s.value}
	if len(s.places[inQuery])+len(s.places[inBody]) > 0 {
		forms = append(forms, escapeField(s.value), escapeJSON(s.value))
	}
	if s.isAWS() {
		forms = append(forms, fmt.Sprintf("% x", s.value)) // S3 quotes a request in this way too.
	}
	return forms
}

// goesIn reports whether the request may carry the secret in some place of a kind.
func (s *secret) goesIn(r request, kind placeKind) bool {
	return r.secure && len(s.places[kind]) > 0 && r.decide(s.hosts).Allowed
}

func (s *secret) boundTo(r request, at place) bool {
	names := s.places[at.kind]
	return (slices.Contains(names, anyName) || slices.Contains(names, at.name)) && s.goesIn(r, at.kind)
}

// needsInspection covers the ports that the secret is bound to, and the host's web ports,
// whose responses are scrubbed.
func (s *secret) needsInspection(name string, port uint16) bool {
	return s.hosts.Connect(name, port).Allowed || policy.IsWebPort(port) && s.hosts.Lookup(name).Allowed
}

func (s *secret) expired() bool { return !s.expires.IsZero() && !time.Now().Before(s.expires) }
