// Package wire holds the messages of the daemon's own routes, where they are not package
// api's types as they stand. The daemon and its client share it, and it trusts neither.
package wire

import (
	"cmp"
	"fmt"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	// Prefix starts the path of every route.
	Prefix = "/bulkhead/v1"
	// StreamType is the media type of a run of package protocol's frames.
	StreamType = "application/vnd.bulkhead.frames"
	// EventsType is that of JSON, one value to a line.
	EventsType = "application/x-ndjson"
	// HeaderName holds the name of a tree's top, escaped as in a URL's path.
	HeaderName = "Bulkhead-Name"
	// HeaderMissing names a fleet's workers whose part a listing lacks.
	HeaderMissing = "Bulkhead-Missing-Workers"
	// HeaderWentBack comes with each answer about a sandbox that has been recovered, and has its checkpoint's time.
	HeaderWentBack = "Bulkhead-Went-Back"
	// HeaderSession is the Model Context Protocol's.
	HeaderSession = "Mcp-Session-Id"
)

// Spec is a Spec with its policy.
type Spec struct {
	api.Spec
	Policy *Policy `json:"policy,omitempty"`
}

// Policy has rules as --allow and --deny take them.
type Policy struct {
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
	// Secrets are never returned.
	Secrets []Secret `json:"secrets,omitempty"`
}

// Secret is a Secret with its value.
type Secret struct {
	api.Secret
	Value string `json:"value"`
}

// Rules returns p's rules as text. p may be nil.
func Rules(p *api.Policy) (text Policy) {
	if p == nil {
		return text
	}
	for _, rule := range p.Allow {
		text.Allow = append(text.Allow, rule.String())
	}
	for _, rule := range p.Deny {
		text.Deny = append(text.Deny, rule.String())
	}
	return text
}

// NewPolicy refuses what would not arrive as it was given. It returns nil for nil.
func NewPolicy(p *api.Policy) (*Policy, error) {
	if p == nil {
		return nil, nil
	}
	// As text, a host with a space in it would be a rule with options.
	if _, err := policy.Compile(*p); err != nil {
		return nil, err
	}
	text := Rules(p)
	for _, secret := range p.Secrets {
		if !utf8.ValidString(secret.Value) {
			return nil, fmt.Errorf("%w secret %.130q: its value is not UTF-8, which the daemon's API needs", api.ErrInvalid, secret.Name)
		}
		text.Secrets = append(text.Secrets, Secret{secret, secret.Value})
	}
	return &text, nil
}

// Parse is the reverse of NewPolicy.
func (text *Policy) Parse() (p api.Policy, err error) {
	if p.Allow, err = ParseEach(text.Allow, policy.ParseAllow); err != nil {
		return p, err
	}
	for _, secret := range text.Secrets {
		secret.Secret.Value = secret.Value
		p.Secrets = append(p.Secrets, secret.Secret)
	}
	p.Deny, err = ParseEach(text.Deny, policy.ParseDeny)
	return p, err
}

// ParseEach reads rules of one kind.
func ParseEach(texts []string, parse func(string) (api.Rule, error)) (rules []api.Rule, err error) {
	if len(texts) > policy.MaxRules {
		return nil, fmt.Errorf("%w: it has at most %d rules", policy.ErrInvalid, policy.MaxRules)
	}
	for _, text := range texts {
		rule, err := parse(text)
		if err != nil {
			return nil, err
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// Name is a request that only names something.
type Name struct {
	Name string `json:"name,omitempty"`
}

// Fork asks for copies.
type Fork struct {
	Count int `json:"count"`
}

// Rollback names a snapshot.
type Rollback struct {
	Snapshot string `json:"snapshot"`
}

// Console is the end of a guest kernel's console, with control characters escaped.
type Console struct {
	Text string `json:"text"`
}

// Prune lists waste as KIND/NAME.
type Prune struct {
	Items []string `json:"items"`
}

// Segment keeps a name to one part of a path, whatever it holds.
func Segment(name string) string {
	return "/" + strings.ReplaceAll(url.PathEscape(cmp.Or(name, " ")), ".", "%2E")
}

// Timeout is a sandbox's time to live from now.
type Timeout struct {
	Timeout time.Duration `json:"timeout_ns"`
}
