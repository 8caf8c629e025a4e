// Package phase lets the benchmark see where the time of one call goes. With no
// listener in the context it does nothing.
package phase

import (
	"context"
	"time"
)

type key struct{}

// Listen returns a context whose calls report the end of each phase to ended, from
// any goroutine.
func Listen(ctx context.Context, ended func(name string, at time.Time)) context.Context {
	return context.WithValue(ctx, key{}, ended)
}

// End says that the time since the last phase was spent on name.
func End(ctx context.Context, name string) { Ended(ctx, name, 0) }

// Ended is End for a phase that ended some time ago.
func Ended(ctx context.Context, name string, ago time.Duration) {
	if ended, ok := ctx.Value(key{}).(func(string, time.Time)); ok {
		ended(name, time.Now().Add(-ago))
	}
}
