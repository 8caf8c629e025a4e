package envd

import (
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func withAccounts(user, passwd string) *files {
	return &files{user: user, dir: "/work", accounts: map[string]accounts{"etc/passwd": parseAccounts(passwd)}}
}

func TestPathsResolveAsInAShell(t *testing.T) {
	f := withAccounts("7:staff", "root:x:0:0::/root:/bin/sh\napp:x:7:7::/home/app:/bin/sh\n")
	for given, want := range map[string]string{"": "work", "a/../b": "work/b", "/../..": ".", "~": "home/app", "~/a": "home/app/a", "~a": "work/~a"} {
		got, err := f.resolve(given)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	require.Equal(t, []string{"app", "8"}, []string{f.accountName("etc/passwd", 7), f.accountName("etc/passwd", 8)})
}

func FuzzAccounts(f *testing.F) {
	f.Add("root:x:0:0::/root:/bin/sh\n:::", "", "~/a")
	f.Add("a:x:1", "a", "~")
	f.Fuzz(func(t *testing.T, passwd, user, name string) {
		if got, err := withAccounts(user, passwd).absolute(name); err == nil {
			require.Equal(t, path.Join("/", got), got)
		}
	})
}

func TestRelativePathsStartAtHomeInAPreparedGuest(t *testing.T) {
	for _, c := range []struct {
		user        string
		named       bool
		dir         string
		folder, rel string
	}{
		{"", false, "/", "/home/user", "/home/user/a"},
		{"", false, "/work", "/work", "/work/a"},
		{"user", false, "/work", "/work", "/home/user/a"},
		{"user", true, "/", "/home/user", "/home/user/a"},
		{"root", true, "/work", "/work", "/root/a"},
		{"77", true, "/work", "/work", "/work/a"},
	} {
		f := withAccounts(c.user, "root:x:0:0::/root:/bin/sh\n")
		f.prepared, f.named, f.dir = true, c.named, c.dir
		rel, err := f.absolute("a")
		require.NoError(t, err)
		require.Equal(t, []string{c.folder, c.rel}, []string{f.folder(), rel}, c)
	}
}

func TestMetadataIsHeldToEnvdsLimits(t *testing.T) {
	got, err := readMetadata(http.Header{"X-Metadata-Made-By": {"Me"}, "X-Other": {"x"}})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"made-by": "Me"}, got)
	for name, value := range map[string]string{"": "a", strings.Repeat("a", maxMetadataName+1): "", "A": "ü", "B": strings.Repeat("a", maxMetadata)} {
		_, err := readMetadata(http.Header{metadataHeader + name: {value}})
		require.Error(t, err, name)
	}
}
