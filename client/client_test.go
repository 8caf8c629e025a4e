package client

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASecretThatJSONWouldChangeIsRefused(t *testing.T) {
	c, err := New(Config{Address: t.TempDir() + "/none.sock"})
	require.NoError(t, err)
	policy := Policy{Secrets: []Secret{{Name: "TOKEN", Value: "hidden\xff"}}}
	_, created := c.Create(t.Context(), Spec{Policy: &policy})
	for _, err := range []error{created, c.SetPolicy(t.Context(), "id", policy)} {
		require.ErrorContains(t, err, `"TOKEN" is not UTF-8`)
		require.NotContains(t, err.Error(), "hidden")
	}
}
