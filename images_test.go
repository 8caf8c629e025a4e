package bulkhead

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheLibraryStartsNoInternalImage(t *testing.T) {
	// The refusal comes before the engine is looked at, so this one needs no host.
	var e *Engine
	spec := Spec{Image: "bulkhead.invalid/steps/one:1"}
	_, err := e.Create(t.Context(), spec)
	require.ErrorIs(t, err, ErrImageName)
	require.ErrorIs(t, e.Warm(t.Context(), spec), ErrImageName)
}
