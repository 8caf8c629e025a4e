package gateway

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
			if g, err := Open(Config{Dir: dir}); assert.NoError(t, err) {
				certificates[i] = g.Guest().CA
			}
		})
	}
	opens.Wait()
	later, err := Open(Config{Dir: dir})
	require.NoError(t, err)
	for _, c := range certificates {
		assert.Equal(t, later.Guest().CA, c)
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
		path := filepath.Join(t.TempDir(), authorityFile)
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, err := Open(Config{Dir: filepath.Dir(path)})
		assert.ErrorContains(t, err, want)
		kept, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, content, string(kept))
	}
}

func FuzzParseAuthority(f *testing.F) {
	path := filepath.Join(f.TempDir(), authorityFile)
	require.NoError(f, createAuthority(path))
	seed, err := os.ReadFile(path)
	require.NoError(f, err)
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		if a, err := parseAuthority(data); err == nil {
			require.True(t, a.key.PublicKey.Equal(a.certificate.PublicKey))
		}
	})
}
