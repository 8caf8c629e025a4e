package bulkhead

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func FuzzAFailureNeverReadsAsSuccess(f *testing.F) {
	for _, n := range []int{0, 1, -1, 128, 256, -128, 1 << 32} {
		f.Add(n, 0)
		f.Add(0, n)
	}
	f.Fuzz(func(t *testing.T, code, signal int) {
		err := exitError(&protocol.Exit{Code: code, Signal: signal})
		if code == 0 && signal == 0 {
			require.NoError(t, err)
			return
		}
		var exit *ExitError
		require.ErrorAs(t, err, &exit)
		require.True(t, exit.Code >= 1 && exit.Code <= 255, exit.Code)
	})
}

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
	long := strings.Repeat("x", maxArgument)
	for name, c := range map[string]*Cmd{
		"none":     {},
		"empty":    {Args: []string{""}},
		"long":     {Args: []string{long + "x"}},
		"many":     {Args: strings.Fields(strings.Repeat(long+" ", 17))},
		"variable": {Args: []string{"true"}, Env: []string{"=x"}},
		"folder":   {Args: []string{"true"}, Dir: "a\x00"},
		"user":     {Args: []string{"true"}, User: long},
	} {
		c.ctx, c.box = t.Context(), &Sandbox{}
		require.ErrorIs(t, c.Run(), ErrInvalid, name)
		require.ErrorIs(t, c.Wait(), ErrInvalid, name)
	}
}
