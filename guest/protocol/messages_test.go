package protocol

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

func FuzzAFailureNeverReadsAsSuccess(f *testing.F) {
	for _, n := range []int{0, 1, -1, 128, 256, -128, 1 << 32} {
		f.Add(n, 0)
		f.Add(0, n)
	}
	f.Fuzz(func(t *testing.T, code, signal int) {
		err := (&Exit{Code: code, Signal: signal}).Err()
		if code == 0 && signal == 0 {
			require.NoError(t, err)
			return
		}
		var exit *api.ExitError
		require.ErrorAs(t, err, &exit)
		require.True(t, exit.Code >= 1 && exit.Code <= 255, exit.Code)
	})
}
