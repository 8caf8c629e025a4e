// Package turns has one lock for each name, so that work which several callers need is done by the first.
package turns

import "sync"

// Turns is ready to use as it is.
type Turns struct{ held sync.Map }

// Take waits until nobody else has name, and holds it until yield.
func (t *Turns) Take(name string) (yield func()) {
	done := make(chan struct{})
	for {
		other, taken := t.held.LoadOrStore(name, done)
		if !taken {
			break
		}
		<-other.(chan struct{})
	}
	return func() {
		t.held.Delete(name)
		close(done)
	}
}
