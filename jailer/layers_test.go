//go:build !host

package jailer

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoLayerCanBeTurnedOffInAnOrdinaryBuild(t *testing.T) {
	whole := Config{UID: 7, GID: 8}
	weakened := whole
	weakened.off = math.MaxUint32
	assert.Equal(t, whole.attributes(nil), weakened.attributes(nil))

	ran := false
	require.NoError(t, runSteps([]step{{"filter", layerFilter, func() error { ran = true; return nil }}}, weakened.off))
	assert.True(t, ran)
}
