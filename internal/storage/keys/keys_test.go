package keys

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAKeyWorksUntilItIsRemoved(t *testing.T) {
	dir := In(t.TempDir(), nil)
	secret, err := dir.Create("team-1", DefaultQuota)
	require.NoError(t, err)
	key, err := dir.Check(secret)
	require.NoError(t, err)
	all, err := dir.List()
	require.NoError(t, err)
	require.Equal(t, []Key{key}, all)
	stored, err := os.ReadFile(dir.path("team-1"))
	require.NoError(t, err)
	require.NotContains(t, string(stored), secret[len(prefix):][:16])

	for _, name := range []string{"team-1", "", "../x", "a.b", "A", strings.Repeat("a", maxName+1)} {
		_, err = dir.Create(name, DefaultQuota)
		require.Error(t, err, name)
	}
	require.NoError(t, dir.Remove("team-1"))
	_, err = dir.Create("team-1", DefaultQuota)
	require.NoError(t, err)
	_, err = dir.Check(secret)
	require.ErrorIs(t, err, ErrUnknown)
}

func TestAGrantCoversAnImageOrAPrefix(t *testing.T) {
	key := Key{Images: []string{"example.com/a/app", "example.com/b/*", "example.com/c/app:1", "example.org"}}
	for image, want := range map[string]bool{
		"example.com/a/app:2": true, "example.com/a/app@sha256:00": true, "example.com/b/c/d:1": true, "example.com/c/app:1": true,
		"example.com/a/apple:2": false, "example.com/a/app/more:1": false, "example.com/bc:1": false, "example.com/c/app:12": false,
		"example.org:5000/app:1": false,
	} {
		require.Equal(t, want, key.Grants(image), image)
	}
	for _, grant := range []string{"", "example.com/*/app", "example.com/app\r"} {
		_, err := In(t.TempDir(), nil).Create("a", DefaultQuota, grant)
		require.ErrorContains(t, err, "use a name")
	}
}

func FuzzCheck(f *testing.F) {
	dir := In(f.TempDir(), nil)
	_, err := dir.Create("a", DefaultQuota)
	require.NoError(f, err)
	for _, name := range []string{"", "61", "2e2e2f61", "zz"} {
		f.Add(prefix + strings.Repeat("00", secretBytes) + name)
	}
	f.Fuzz(func(t *testing.T, secret string) {
		_, err := dir.Check(secret)
		require.ErrorIs(t, err, ErrUnknown)
	})
}
