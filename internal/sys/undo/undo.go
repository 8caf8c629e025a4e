// Package undo releases what a multi-step set-up has acquired, last first.
package undo

import (
	"errors"
	"io"
	"slices"
)

// Stack holds the steps that undo a set-up. The zero value is empty. It is not
// safe for concurrent use.
type Stack struct{ steps []func() error }

// Push adds a step.
func (s *Stack) Push(step func() error) { s.steps = append(s.steps, step) }

// Close adds a step that closes c.
func (s *Stack) Close(c io.Closer) { s.Push(c.Close) }

// Run runs every step, last first, and empties the stack.
func (s *Stack) Run() error {
	var errs []error
	for _, step := range slices.Backward(s.steps) {
		errs = append(errs, step())
	}
	s.steps = nil
	return errors.Join(errs...)
}

// OnError runs the steps if *err is set. Defer it with a named result. The
// steps' own errors are dropped, since the first failure is the one to report.
func (s *Stack) OnError(err *error) {
	if *err != nil {
		_ = s.Run()
	}
}
