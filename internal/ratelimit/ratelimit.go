// Package ratelimit paces a device's requests by bytes and by operations.
package ratelimit

import "time"

// burst is how much unused allowance is kept.
const burst = 100 * time.Millisecond

// Limiter admits a request whenever it is out of debt, and then charges for
// it. So a request of any size gets through, and the long-run rate still
// holds. The zero value admits everything. It is not safe for concurrent use.
type Limiter struct {
	// BytesPerSecond and OpsPerSecond are the limits. Zero means none.
	BytesPerSecond, OpsPerSecond int64

	paidUntil time.Time
	timer     *time.Timer
}

// Admit reports whether a request may go now. If not, wake is called, on
// another goroutine, when one may. wake must be the same on every call.
func (l *Limiter) Admit(wake func()) bool {
	if l.paidUntil.IsZero() {
		return true
	}
	wait := time.Until(l.paidUntil)
	if wait <= 0 {
		return true
	}
	if l.timer == nil {
		l.timer = time.AfterFunc(wait, wake)
	} else {
		l.timer.Reset(wait)
	}
	return false
}

// Charge records one operation of n bytes.
func (l *Limiter) Charge(n int) {
	cost := max(timeFor(n, l.BytesPerSecond), timeFor(1, l.OpsPerSecond))
	if cost == 0 {
		return
	}
	if earliest := time.Now().Add(-burst); l.paidUntil.Before(earliest) {
		l.paidUntil = earliest
	}
	l.paidUntil = l.paidUntil.Add(cost)
}

func timeFor(amount int, perSecond int64) time.Duration {
	if perSecond <= 0 {
		return 0
	}
	return time.Duration(float64(amount) / float64(perSecond) * float64(time.Second))
}
