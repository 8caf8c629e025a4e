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

	bytes, ops debt
	timer      *time.Timer
}

// Admit reports whether a request may go now. If not, wake is called, on
// another goroutine, when one may. wake must be the same on every call.
func (l *Limiter) Admit(wake func()) bool {
	wait := max(l.bytes.left(), l.ops.left())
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

// Charge records what an admitted request took.
func (l *Limiter) Charge(ops, bytes int) {
	l.bytes.add(bytes, l.BytesPerSecond)
	l.ops.add(ops, l.OpsPerSecond)
}

// debt is one limit's account, kept as the time at which it is paid off.
type debt struct{ paid time.Time }

func (d *debt) left() time.Duration {
	if d.paid.IsZero() {
		return 0 // without reading the clock
	}
	return time.Until(d.paid)
}

func (d *debt) add(amount int, perSecond int64) {
	if perSecond <= 0 {
		return
	}
	if earliest := time.Now().Add(-burst); d.paid.Before(earliest) {
		d.paid = earliest
	}
	d.paid = d.paid.Add(time.Duration(float64(amount) / float64(perSecond) * float64(time.Second)))
}
