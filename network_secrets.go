package bulkhead

import (
	"cmp"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
)

// secretName is what is stored of a secret, so that its loss can be told.
type secretName struct {
	Name  string   `json:"name"`
	Hosts []string `json:"hosts"`
}

func (p *compiledPolicy) secretNames() []secretName {
	return convertEach(p.secrets, func(s Secret) secretName { return secretName{s.Name, s.Hosts} })
}

// withSecrets returns p if it has any, and otherwise nil.
func (p *compiledPolicy) withSecrets() *compiledPolicy {
	if p == nil || len(p.secrets) == 0 {
		return nil
	}
	return p
}

// compileStored compiles a policy whose secrets' values are gone.
func compileStored(saved *settings) (*compiledPolicy, error) {
	stored := cmp.Or(saved.Policy, &storedPolicy{})
	lost := convertEach(saved.Secrets, func(s secretName) gateway.Secret { return gateway.Secret{Name: s.Name, Hosts: s.Hosts} })
	rules, err := gateway.CompileLost(*stored, lost)
	if err != nil {
		return nil, invalidPolicy(err)
	}
	return &compiledPolicy{stored: stored, rules: rules}, nil
}

// missingSecrets needs s.mu.
func (s *Sandbox) missingSecrets() []string {
	if s.policy.withSecrets() != nil {
		return nil
	}
	return convertEach(s.settings.Secrets, func(s secretName) string { return s.Name })
}

func (s *Sandbox) warnOfSecrets() {
	if missing := s.Info().MissingSecrets; len(missing) > 0 {
		s.engine.config.Logger.Warn("a sandbox lacks the values of its secrets; set its policy again with them", "sandbox", s.id, "secrets", missing)
	}
}
