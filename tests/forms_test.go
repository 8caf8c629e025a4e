//go:build host

package tests

// long reports whether tests take their long forms, as under "make test-full" and "make soak".
func long() bool { return full() || rounds(0, 1) == 1 }

// sized returns short under "make test", and otherwise whole.
func sized[T any](short, whole T) T {
	if long() {
		return whole
	}
	return short
}
