package bulkhead

import (
	"fmt"
	"io"
	"slices"

	"github.com/bulkhead-vm/bulkhead/internal/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/policy"
)

// Policy says what a sandbox may reach. The zero value allows nothing. Allow
// rules add up and a deny rule wins, so order never matters.
type Policy struct {
	Allow []Rule `json:"allow,omitempty"`
	Deny  []Rule `json:"deny,omitempty"`
	// Secrets are put into requests by the gateway, and never enter the guest.
	Secrets []Secret `json:"-"`
}

// Rule describes some traffic.
type Rule = policy.Rule

// Secret is a value that the gateway adds to requests.
type Secret = gateway.Secret

// ParseAllow reads a rule as --allow takes it.
func ParseAllow(text string) (Rule, error) { return policy.ParseAllow(text) }

// ParsePolicy reads a policy file. name is for errors.
func ParsePolicy(name string, r io.Reader) (Policy, error) {
	p, err := policy.ParseFile(name, r)
	return Policy{Allow: p.Allow, Deny: p.Deny}, err
}

// storedPolicy is a Policy without its secrets.
type storedPolicy = policy.Policy

type compiledPolicy struct {
	stored  *storedPolicy
	secrets []Secret
	rules   *gateway.Rules
}

// compilePolicy returns nil for nil.
func compilePolicy(p *Policy) (*compiledPolicy, error) {
	if p == nil {
		return nil, nil
	}
	c := &compiledPolicy{stored: &storedPolicy{Allow: slices.Clone(p.Allow), Deny: slices.Clone(p.Deny)}, secrets: slices.Clone(p.Secrets)}
	var err error
	if c.rules, err = gateway.Compile(*c.stored, c.secrets); err != nil {
		return nil, fmt.Errorf("%w policy: %w", ErrInvalid, err)
	}
	return c, nil
}
