package undo

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStepsRunOnceLastFirstDespiteErrors(t *testing.T) {
	var s Stack
	var order []int
	failure := errors.New("failure")
	s.Push(func() error { order = append(order, 1); return nil })
	s.Push(func() error { order = append(order, 2); return failure })

	var err error
	s.OnError(&err)
	require.Empty(t, order)

	require.ErrorIs(t, s.Run(), failure)
	require.NoError(t, s.Run())
	require.Equal(t, []int{2, 1}, order)
}
