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

func TestEachLimitHasItsOwnAccount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := Limiter{BytesPerSecond: 1000, OpsPerSecond: 1000}
		l.Charge(60, 0)
		l.Charge(0, 60)
		require.True(t, l.Admit(func() {}), "each has used 60 ms of its burst")
	})
}

func TestIdleTimeBuysOnlyABurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := Limiter{OpsPerSecond: 1000}
		l.Charge(1, 0)
		time.Sleep(time.Hour)
		admitted := 0
		for ; l.Admit(func() {}); admitted++ {
			l.Charge(1, 0)
		}
		require.InDelta(t, 1000*burst.Seconds(), admitted, 1)
	})
}

func TestARequestLargerThanTheBurstGoesAndIsPaidForAfterwards(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, woken, start := Limiter{BytesPerSecond: 1000}, make(chan time.Time), time.Now()
		wake := func() { woken <- time.Now() }
		require.True(t, l.Admit(wake))
		l.Charge(1, 60_000)
		require.False(t, l.Admit(wake))
		require.Equal(t, time.Minute-burst, (<-woken).Sub(start))
		require.True(t, l.Admit(wake))
	})
}
