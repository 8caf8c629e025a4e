package guest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	samplePasswd = "root:x:0:0::/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:\nhomeless:x:7:7:::\nbad:x:-1:0::/:\n"
	sampleGroups = "users:x:100:app\nstaff:x:50:other,app\nnear:x:51:apple\n"
)

func TestUsersResolveAsInDocker(t *testing.T) {
	for spec, want := range map[string]string{
		"0":           "0:0 [0] /root",
		"app":         "1000:100 [100 50] /home/app",
		"1000":        "1000:100 [100 50] /home/app",
		"app:staff":   "1000:50 [50] /home/app",
		"homeless":    "7:7 [7] /",
		"4242":        "4242:0 [0] /",
		"4242:4343":   "4242:4343 [4343] /",
		"app:missing": `the root has no group "missing"`,
		"bad":         `the root has no user "bad"`,
		"4294967296":  `the root has no user "4294967296"`,
	} {
		name, group, _ := strings.Cut(spec, ":")
		u, err := resolveUser(name, group, samplePasswd, sampleGroups)
		got := fmt.Sprintf("%d:%d %v %s", u.Uid, u.Gid, u.Groups, u.home)
		if err != nil {
			got = err.Error()
		}
		require.Equal(t, want, got, spec)
	}
}

func FuzzResolveUser(f *testing.F) {
	f.Add("app", "", samplePasswd, sampleGroups)
	f.Add("1000", "staff", samplePasswd, sampleGroups)
	f.Fuzz(func(t *testing.T, name, group, passwd, groups string) {
		u, err := resolveUser(name, group, passwd, groups)
		if err != nil {
			return
		}
		require.Contains(t, u.Groups, u.Gid)
		require.NotEmpty(t, u.home)
		require.NotContains(t, u.home, "\x00")
		if id, numeric := parseID(name); numeric {
			require.Equal(t, id, u.Uid)
		}
	})
}
