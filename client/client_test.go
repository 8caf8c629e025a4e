package client

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

func TestASecretThatJSONWouldChangeIsRefused(t *testing.T) {
	c, err := New(Config{Address: t.TempDir() + "/none.sock"})
	require.NoError(t, err)
	policy := Policy{Secrets: []Secret{{Name: "TOKEN", Value: "hidden\xff"}}}
	_, created := c.Create(t.Context(), Spec{Policy: &policy})
	for _, err := range []error{created, c.SetPolicy(t.Context(), "id", policy)} {
		require.ErrorContains(t, err, `"TOKEN": its value is not UTF-8`)
		require.NotContains(t, err.Error(), "hidden")
	}
}

func TestASpecThatWouldNotArriveAsItIsIsRefused(t *testing.T) {
	c, err := New(Config{Address: t.TempDir() + "/none.sock"})
	require.NoError(t, err)
	for i, spec := range []Spec{
		{Policy: &Policy{Allow: []Rule{{Host: "example.com passthrough"}}}},
		{Env: []string{"A=\xff"}},
		{Labels: map[string]string{"\xff": ""}},
		{Events: func(api.Event) {}},
		{Checkpoints: api.Checkpoints{Every: time.Hour}},
	} {
		_, err := c.Create(t.Context(), spec)
		require.ErrorIs(t, err, api.ErrInvalid, i)
	}
}
