package image

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	someDigest = digestOf(nil)
	goodNames  = map[string]string{
		"python":                             "python:latest",
		"library/python:3.13":                "python:3.13",
		"a":                                  "a:latest",
		"team/a__b--c.d:V_1":                 "team/a__b--c.d:V_1",
		"localhost/app":                      "localhost/app:latest",
		"localhost:5000":                     "localhost:5000",
		"[::1]:5000/app:1":                   "[::1]:5000/app:1",
		"registry.example.com:444/library/a": "registry.example.com:444/library/a:latest",
		"app:ignored@" + someDigest:          "app@" + someDigest,
	}
	badNames = []string{
		"", "App", "app:", ":1", "-app", "app:-1", "a b", "a\n", "a/../b", "a//b", "/a", "a/", "a?b", "a___b",
		"app@sha256:abc", "app@" + strings.ToUpper(someDigest), "https://example.com/app", "user@example.com/app",
		"example.com#/app", "0::/0", "example.com:/app", "example.com:70000/app", "[example.com]/app", "a[b].com/app",
		strings.Repeat("a", 256), "a:" + strings.Repeat("1", 129),
	}
)

func TestNamesTakeTheirNormalForm(t *testing.T) {
	for name, want := range goodNames {
		ref, err := parseReference(name)
		require.NoError(t, err)
		require.Equal(t, want, ref.String())
	}
}

func TestBadNamesAreRefused(t *testing.T) {
	for _, name := range badNames {
		_, err := parseReference(name)
		require.ErrorIs(t, err, ErrName, "%q", name)
	}
}
