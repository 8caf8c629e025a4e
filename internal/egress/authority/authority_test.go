package authority

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEnginesThatShareAFolderShareOneAuthority(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	certificates := make([][]byte, 8)
	var opens sync.WaitGroup
	for i := range certificates {
		opens.Go(func() {
			if g, err := (&Folder{Path: dir}).Own(); assert.NoError(t, err) {
				certificates[i] = g.PEM()
			}
		})
	}
	opens.Wait()
	later, err := (&Folder{Path: dir}).Own()
	require.NoError(t, err)
	for _, c := range certificates {
		assert.Equal(t, later.PEM(), c)
	}
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Len(t, entries, 1)
	info, err := entries[0].Info()
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode())
}

func TestAnUnreadableAuthorityIsReportedAndKept(t *testing.T) {
	for content, want := range map[string]string{"": "damaged", `{"version":1}`: "damaged", `{"version":2,"key":{}}`: "upgrade Bulkhead"} {
		path := filepath.Join(t.TempDir(), ownFile)
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, err := (&Folder{Path: filepath.Dir(path)}).Own()
		assert.ErrorContains(t, err, want)
		kept, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, content, string(kept))
	}
}

func FuzzParseAuthority(f *testing.F) {
	seed, err := New()
	require.NoError(f, err)
	f.Add(seed.Stored())
	f.Fuzz(func(t *testing.T, data []byte) {
		if a, err := Parse(data); err == nil {
			require.True(t, a.key.PublicKey.Equal(a.certificate.PublicKey))
		}
	})
}
