package emulate

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestKernelPackagesIncludeSeparateModules(t *testing.T) {
	depends := map[string]string{
		"linux-image-generic":         "  Depends: linux-image-6.8.0-1-generic\n  Depends: linux-firmware\n",
		"linux-image-6.8.0-1-generic": "  Depends: kmod\n  Depends: linux-modules-6.8.0-1-generic\n",
	}
	names, err := choosePackages(metapackages, func(name string) string { return depends[name] })
	require.NoError(t, err)
	assert.Equal(t, []string{"linux-image-6.8.0-1-generic", "linux-modules-6.8.0-1-generic"}, names)

	_, err = choosePackages(metapackages, func(string) string { return "" })
	assert.ErrorContains(t, err, "apt-get update")
}

func FuzzFastestImage(f *testing.F) {
	f.Add([]byte("short"))
	f.Add(make([]byte, 0x400))
	f.Fuzz(func(t *testing.T, image []byte) {
		require.Equal(t, len(image) == 0, len(fastestImage(t.Context(), image)) == 0)
	})
}
