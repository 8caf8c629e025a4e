package ratelimit

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTheTighterLimitSetsThePace(t *testing.T) {
	for name, c := range map[string]struct {
		limiter Limiter
		want    time.Duration
	}{
		"none":  {Limiter{}, 0},
		"bytes": {Limiter{BytesPerSecond: 100_000, OpsPerSecond: 1000}, 10 * time.Second},
		"ops":   {Limiter{BytesPerSecond: 100_000, OpsPerSecond: 50}, 20 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			woken := make(chan struct{}, 1)
			start := time.Now()
			for range 1000 {
				for !c.limiter.Admit(func() { woken <- struct{}{} }) {
					<-woken
				}
				c.limiter.Charge(1, 1000)
			}
			require.InDelta(t, c.want, time.Since(start), float64(2*burst), name)
		})
	}
}
