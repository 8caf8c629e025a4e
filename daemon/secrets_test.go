package daemon

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

// Only the engine checks a secret, so each of its complaints shows that a field has reached it.
func TestWhereASecretMayGoReachesTheEngine(t *testing.T) {
	f := newFixture(t)
	c, hosts := f.client(f.socket, ""), []string{"a.example.com"}
	box := f.create(c, client.Spec{Policy: &client.Policy{Secrets: []client.Secret{
		{Name: "A", Value: "a long value", Hosts: hosts, Query: []string{"key"}, Body: []string{"client_secret"}},
		{Name: "B", Value: "a long value", Hosts: hosts, AWS: "secret-key"},
	}}})
	for _, secret := range []client.Secret{{Query: []string{"key"}}, {Body: []string{"client_secret"}}} {
		secret.Name, secret.Value, secret.Hosts, secret.AWS = "A", "a long value", hosts, "key-id"
		err := c.SetPolicy(t.Context(), box.ID, client.Policy{Secrets: []client.Secret{secret}})
		require.ErrorIs(t, err, api.ErrInvalid)
		assert.ErrorContains(t, err, "only in signatures")
	}
}
