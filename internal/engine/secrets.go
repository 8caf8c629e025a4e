package engine

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
)

// keptSecret is a secret with its value. It is in a live record, which is in memory, and in what a
// worker seals for the remote store.
type keptSecret struct {
	Name       string    `json:"name"`
	Value      []byte    `json:"value"`
	Hosts      []string  `json:"hosts"`
	Headers    []string  `json:"headers,omitempty"`
	Expires    time.Time `json:"expires,omitzero"`
	Unscrubbed bool      `json:"unscrubbed,omitempty"`
	secretPlaces
}

// keptSecrets returns nil for nil.
func (p *compiledPolicy) keptSecrets() (kept []keptSecret) {
	if p == nil {
		return nil
	}
	for _, s := range p.secrets {
		kept = append(kept, keptSecret{s.Name, []byte(s.Value), s.Hosts, s.Headers, s.Expires, s.Unscrubbed, placesOf(s)})
	}
	return kept
}

// compileKept joins secrets to the rules that they were given with.
func compileKept(saved *settings, kept []keptSecret) (*compiledPolicy, error) {
	p := clonePolicy(cmp.Or(saved.Policy, &api.Policy{}))
	for _, k := range kept {
		p.Secrets = append(p.Secrets, api.Secret{
			Name: k.Name, Value: string(k.Value), Hosts: k.Hosts, Headers: k.Headers, Expires: k.Expires,
			Query: k.Query, Body: k.Body, AWS: k.AWS,
			// The first release recorded values that are too short to scrub.
			Unscrubbed: k.Unscrubbed || len(k.Value) < gateway.MinScrubBytes,
		})
	}
	return compilePolicy(&p)
}

// sealedSecrets returns what travels with a sandbox, which outside a fleet is nothing.
func (e *Engine) sealedSecrets(p *compiledPolicy) json.RawMessage {
	if e.fleet == nil || p == nil {
		return nil
	}
	data, _ := json.Marshal(append([]keptSecret{}, p.keptSecrets()...)) // none of its types can fail
	return data
}

// withSealed takes on the secrets that came with a suspended sandbox, if they are those that its settings name.
func (st status) withSealed(sealed json.RawMessage) status {
	var kept []keptSecret
	if json.Unmarshal(sealed, &kept) != nil || len(kept) == 0 ||
		!slices.EqualFunc(kept, st.settings.Secrets, func(k keptSecret, s secretName) bool { return k.Name == s.Name && slices.Equal(k.Hosts, s.Hosts) }) {
		return st
	}
	st.policy, _ = compileKept(&st.settings, kept) // with none, they show as missing
	return st
}
