package spares

import (
	"io"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyARefillAmidRequestsIsInDemand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool *Pool[io.Closer]
		made := make(chan bool, 1)
		pool = New(1, func() (io.Closer, error) {
			made <- pool.InDemand()
			return io.NopCloser(nil), nil
		}, slog.Default())
		defer pool.Close()

		pool.Take()
		assert.False(t, <-made, "after one request")
		synctest.Wait()

		pool.Take()
		time.Sleep(refillDelay / 2)
		pool.Take()
		assert.True(t, <-made, "after two")
		synctest.Wait()

		pool.Take()
		require.NoError(t, pool.Fill())
		assert.False(t, <-made, "for a caller that waits")
	})
}
