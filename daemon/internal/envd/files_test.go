package envd

import (
	"path"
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
