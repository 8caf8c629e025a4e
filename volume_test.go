package bulkhead

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestVolumesAreMadeListedAndRemoved(t *testing.T) {
	engine, err := Open(Config{StateDir: t.TempDir()})
	require.NoError(t, err)
	defer engine.Close()

	for _, bad := range []Volume{{}, {Name: ".."}, {Name: "a/b"}, {Name: strings.Repeat("a", 129)},
		{Name: "a", Size: -1}, {Name: "a", Size: 1 << 20}, {Name: "a", Size: 32<<20 + 1}, {Name: "a", Size: 2 << 40}} {
		_, err := engine.CreateVolume(bad)
		assert.ErrorIs(t, err, ErrInvalid, "%+v", bad)
	}
	made, err := engine.CreateVolume(Volume{Name: "data", Size: 16 << 20, Labels: map[string]string{"for": "tests"}})
	require.NoError(t, err)
	_, err = engine.CreateVolume(Volume{Name: "data"})
	assert.ErrorIs(t, err, ErrExists)
	listed, err := engine.Volumes()
	require.NoError(t, err)
	assert.Equal(t, []Volume{made}, listed)

	assert.ErrorIs(t, engine.RemoveVolume("../volumes/data"), ErrInvalid)
	require.NoError(t, engine.RemoveVolume("data"))
	assert.ErrorIs(t, engine.RemoveVolume("data"), ErrNotFound)
}
