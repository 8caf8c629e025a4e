package engine

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// rootSamples are disks of 8 KiB with only a magic number and a size.
func rootSamples() map[string][]byte {
	erofs, ext4, squashfs, le := make([]byte, 8192), make([]byte, 8192), make([]byte, 8192), binary.LittleEndian
	le.PutUint32(erofs[1024:], 0xe0f5e1e2)
	erofs[1024+12], erofs[1024+36] = 12, 2
	le.PutUint16(ext4[1024+56:], 0xef53)
	ext4[1024+24], ext4[1024+4] = 2, 2
	copy(squashfs, "hsqs")
	le.PutUint64(squashfs[40:], 8000)
	return map[string][]byte{"erofs": erofs, "ext4": ext4, "squashfs": squashfs}
}

func rootTypeOf(t *testing.T, disk []byte) (string, error) {
	path := filepath.Join(t.TempDir(), "root")
	require.NoError(t, os.WriteFile(path, disk, 0o600))
	root, err := store.OpenForeign(path)
	require.NoError(t, err)
	defer root.Release()
	return (&bootFiles{root: root, rootName: path}).rootType()
}

func TestARootIsRecognisedUnlessTruncated(t *testing.T) {
	for want, disk := range rootSamples() {
		got, err := rootTypeOf(t, disk)
		require.NoError(t, err)
		assert.Equal(t, want, got)
		for _, size := range []int{0, 100, 2048, 8191} {
			_, err := rootTypeOf(t, disk[:size])
			assert.ErrorIs(t, err, api.ErrCorrupt, "%s cut to %d", want, size)
		}
	}
}

func FuzzRootType(f *testing.F) {
	for _, disk := range rootSamples() {
		f.Add(disk)
	}
	f.Fuzz(func(t *testing.T, disk []byte) {
		if kind, err := rootTypeOf(t, disk); kind == "" {
			require.ErrorIs(t, err, api.ErrCorrupt)
		}
	})
}
