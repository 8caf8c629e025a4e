package image

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAKeysNameIsKeptWhole(t *testing.T) {
	for _, key := range []string{"ci", "ci-", "0"} {
		for name, normal := range goodNames {
			stored, err := OwnedName(key, name)
			require.NoError(t, err)
			require.Equal(t, OwnedPrefix(key)+normal, stored)
			require.Equal(t, stored, must(NormalName(stored)))
			owner, shown := SplitOwned(stored)
			require.Equal(t, [2]string{key, normal}, [2]string{owner, shown})
			require.NoError(t, CheckVisible(stored))
		}
	}
}

func TestAKeysNameCannotLeaveItsFolder(t *testing.T) {
	for _, name := range append([]string{"../other/app", OwnedPrefix("other") + "app", InternalPrefix + "steps/a"}, badNames...) {
		_, err := OwnedName("ci", name)
		require.ErrorIs(t, err, ErrName, "%q", name)
	}
}

func TestReservedNamesAreNeverNewOrPulled(t *testing.T) {
	s := newStore(t)
	// Should the guard fail, the pull goes here and not to a resolver.
	mirror := newRegistry(t)
	mirror.serveBig()
	for _, host := range []string{reservedHost, reservedHost + ":443", reservedHost + "."} {
		s.Registries.mirrors = append(s.Registries.mirrors, loopbackMirror(host, mirror.host))
	}
	for _, name := range []string{
		"bulkhead.invalid/app:big", "bulkhead.invalid/keys/ci/app:big", "Bulkhead.Invalid/app:big",
		"bulkhead.invalid:443/app:big", "bulkhead.invalid./app:big",
	} {
		_, err := NewName(name)
		require.ErrorIs(t, err, ErrName, name)
		require.ErrorIs(t, failPull(t, s, name), ErrName, name)
	}
	_, err := NewName("app@" + someDigest)
	require.ErrorIs(t, err, ErrName)
}

func loopbackMirror(of, host string) mirror { return mirror{of: of, host: host, plainHTTP: true} }
