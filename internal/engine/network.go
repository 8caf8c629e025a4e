package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
)

// compiledPolicy shares nothing with the caller's, and never changes.
type compiledPolicy struct {
	stored  *api.Policy // with no secrets
	secrets []api.Secret
	rules   *gateway.Rules
}

// secretPlaces is stored with a secret. It says where that may go, besides headers.
type secretPlaces struct {
	Query []string `json:"query,omitempty"`
	Body  []string `json:"body,omitempty"`
	AWS   string   `json:"aws,omitempty"`
}

func placesOf(s api.Secret) secretPlaces { return secretPlaces{s.Query, s.Body, s.AWS} }

// compilePolicy returns nil for nil.
func compilePolicy(p *api.Policy) (*compiledPolicy, error) {
	if p == nil {
		return nil, nil
	}
	own := clonePolicy(p)
	rules, err := gateway.Compile(own)
	if err != nil {
		return nil, err
	}
	return &compiledPolicy{&api.Policy{Allow: own.Allow, Deny: own.Deny}, own.Secrets, rules}, nil
}

// compileStored compiles a policy whose secrets' values are gone.
func compileStored(saved *settings) (*compiledPolicy, error) {
	stored := cmp.Or(saved.Policy, &api.Policy{})
	lost := *stored
	for _, s := range saved.Secrets {
		lost.Secrets = append(lost.Secrets, api.Secret{Name: s.Name, Hosts: s.Hosts, Query: s.Query, Body: s.Body, AWS: s.AWS})
	}
	rules, err := gateway.CompileLost(lost)
	if err != nil {
		return nil, err
	}
	return &compiledPolicy{stored: stored, rules: rules}, nil
}

func clonePolicy(p *api.Policy) api.Policy {
	own := api.Policy{Allow: slices.Clone(p.Allow), Deny: slices.Clone(p.Deny), Secrets: slices.Clone(p.Secrets)}
	for _, rules := range [][]api.Rule{own.Allow, own.Deny} {
		for i := range rules {
			r := &rules[i]
			r.Ports, r.Methods, r.Paths = slices.Clone(r.Ports), slices.Clone(r.Methods), slices.Clone(r.Paths)
		}
	}
	for i := range own.Secrets {
		s := &own.Secrets[i]
		s.Hosts, s.Headers = slices.Clone(s.Hosts), slices.Clone(s.Headers)
		s.Query, s.Body = slices.Clone(s.Query), slices.Clone(s.Body)
	}
	return own
}

// describe makes saved say what p is.
func (p *compiledPolicy) describe(saved *settings) {
	saved.Policy, saved.Secrets = p.stored, nil
	for _, s := range p.secrets {
		saved.Secrets = append(saved.Secrets, secretName{s.Name, s.Hosts, placesOf(s)})
	}
}

// withPolicy does nothing for nil.
func (st status) withPolicy(p *compiledPolicy) status {
	if p != nil {
		st.policy = p
		p.describe(&st.settings)
	}
	return st
}

// reloaded takes on the settings of a suspended sandbox, which another process may have
// changed. Secrets go only with the policy that they were given with.
func (st status) reloaded(saved settings) status {
	if !samePolicy(saved, st.settings) {
		st.policy = nil
	}
	st.settings = saved
	return st
}

func (st status) missingSecrets() (missing []string) {
	if st.policy != nil && len(st.policy.secrets) > 0 {
		return nil
	}
	for _, s := range st.settings.Secrets {
		missing = append(missing, s.Name)
	}
	return missing
}

// warnOfSecrets logs those that are missing, and words that for a notice.
func (s *Sandbox) warnOfSecrets(now status) (detail string) {
	missing := now.missingSecrets()
	if len(missing) == 0 {
		return ""
	}
	s.engine.log.Warn("a sandbox lacks the values of its secrets; set its policy again with them", "sandbox", s.id, "secrets", missing)
	return "missing secrets: " + strings.Join(missing, ", ")
}

// startNetwork completes o and next, and puts the policy in force.
func (s *Sandbox) startNetwork(ctx context.Context, next *status, o *egress.Options) (_ *egress.Network, err error) {
	if next.policy == nil {
		if next.policy, err = compileStored(&next.settings); err != nil {
			return nil, err
		}
	}
	if s.ownAuthority {
		o.Authority, err = authority.New()
	} else {
		o.Authority, err = s.engine.findAuthority(ctx, s.id, next.settings.Authority)
	}
	if err != nil {
		return nil, err
	}
	next.settings.Authority = o.Authority.ID()
	o.Rules, o.Events = next.policy.rules, s.events.of(s.id)
	return s.engine.gateway.Start(*o)
}

// Policy returns the sandbox's rules, without its secrets, or nil if it has no network.
func (s *Sandbox) Policy() *api.Policy {
	stored := s.current().settings.Policy
	if stored == nil {
		return nil
	}
	return new(clonePolicy(stored))
}

// SetPolicy replaces the policy and the secrets of a sandbox that was created with one.
func (s *Sandbox) SetPolicy(ctx context.Context, p api.Policy) error {
	if !s.shape.Network {
		return fmt.Errorf("%w policy: the sandbox was created with none, so it has no network device", api.ErrInvalid)
	}
	policy, err := compilePolicy(&p)
	if err != nil {
		return err
	}
	return s.transition(ctx, setPolicy, func(ctx context.Context, now status) error {
		if now.run == nil {
			return s.amend(ctx, setPolicy, now, policy, policy.describe)
		}
		// Storing comes first because it can be undone, and a cut connection cannot.
		next := now.withPolicy(policy)
		if err := s.amendCheckpoint(ctx, next); err != nil {
			return err
		}
		if err := s.ledger.write(next); err != nil {
			return errors.Join(err, s.amendCheckpoint(ctx, now))
		}
		if err := now.run.network.Update(policy.rules); err != nil {
			return errors.Join(err, s.ledger.write(now), s.amendCheckpoint(ctx, now))
		}
		s.enter(setPolicy, next, "")
		return nil
	})
}

// Totals returns what the latest run's network has counted. It works after Close.
func (s *Sandbox) Totals() gateway.Totals {
	s.mu.Lock()
	network := s.network
	s.mu.Unlock()
	if network == nil {
		return gateway.Totals{}
	}
	return network.Totals()
}
