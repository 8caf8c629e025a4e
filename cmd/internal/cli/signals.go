package cli

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
)

// signalGrace is how long a command has to end after SIGTERM, SIGHUP or its timeout.
const signalGrace = 10 * time.Second

type forwarderKey struct{}

type forwarder = atomic.Pointer[func(syscall.Signal)]

// watchSignals returns a context that a signal ends. While a command runs, the
// first signal goes to it instead.
func watchSignals(ctx context.Context) context.Context {
	forward := new(forwarder)
	ctx, cancel := context.WithCancelCause(context.WithValue(ctx, forwarderKey{}, forward))
	signals := make(chan os.Signal, 2)
	for _, s := range endingSignals {
		if s != syscall.SIGHUP || !signal.Ignored(s) { // as under nohup
			signal.Notify(signals, s)
		}
	}
	go func() {
		s := (<-signals).(syscall.Signal)
		if send := forward.Load(); send != nil {
			go (*send)(s)
			var late <-chan time.Time
			if s == syscall.SIGTERM || s == syscall.SIGHUP {
				late = time.After(signalGrace)
			}
			select {
			case <-signals:
			case <-late:
			}
		}
		cancel(interruption(s))
	}()
	return ctx
}

// forwardSignals has send take the first signal, until stop.
func forwardSignals(ctx context.Context, send func(syscall.Signal)) (stop func()) {
	forward, ok := ctx.Value(forwarderKey{}).(*forwarder)
	if !ok {
		return func() {}
	}
	forward.Store(&send)
	return func() { forward.Store(nil) }
}
