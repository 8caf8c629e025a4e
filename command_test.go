package bulkhead

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

func TestCapturedOutputIsBounded(t *testing.T) {
	whole, tail := &capture{limit: 4}, &capture{limit: 4, tail: true}
	for _, c := range []*capture{whole, tail} {
		_, err := c.Write([]byte("abcd"))
		require.NoError(t, err)
	}
	_, err := whole.Write([]byte("e"))
	require.ErrorIs(t, err, ErrLimit)
	_, err = tail.Write([]byte("e"))
	require.NoError(t, err)
	require.Equal(t, "abcd bcde", string(whole.bytes())+" "+string(tail.bytes()))
}

func TestBadCommandsAreRefusedBeforeTheyAreSent(t *testing.T) {
	host := fake.New(t)
	inner, err := engine.Open(engine.Options{Config: host.Config(), Jails: host, Network: host})
	require.NoError(t, err)
	defer inner.Close()
	box, err := (*Engine)(inner).Create(t.Context(), fake.Spec())
	require.NoError(t, err)
	long := strings.Repeat("x", 128<<10-1)
	for name, c := range map[string]*Cmd{
		"none":     {},
		"empty":    {Args: []string{""}},
		"long":     {Args: []string{long + "x"}},
		"many":     {Args: strings.Fields(strings.Repeat(long+" ", 17))},
		"variable": {Args: []string{"true"}, Env: []string{"=x"}},
		"folder":   {Args: []string{"true"}, Dir: "a\x00"},
		"user":     {Args: []string{"true"}, User: long},
	} {
		c.ctx, c.box = t.Context(), box
		require.ErrorIs(t, c.Run(), ErrInvalid, name)
		require.ErrorIs(t, c.Wait(), ErrInvalid, name)
	}
}
