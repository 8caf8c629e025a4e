package trust

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// keytool made the stores in testdata, but for the two named "amended", which it lists with the
// CA as a trusted entry. In those named "rewritten", it added the CA itself, and then another.

func gatewayCA(t testing.TB) *certificate {
	ca, err := parseCertificate([]byte(testdata(t, "gateway.pem")))
	require.NoError(t, err)
	return ca
}

func TestKeyStoresGainAndLoseTheCA(t *testing.T) {
	ca := gatewayCA(t)
	for _, format := range []string{".jks", ".p12"} {
		original := testdata(t, "cacerts"+format)
		amended, err := ca.addToKeyStore([]byte(original))
		require.NoError(t, err)
		assert.Equal(t, testdata(t, "amended"+format), string(amended), format)

		again, err := ca.addToKeyStore(amended)
		require.NoError(t, err)
		assert.Equal(t, amended, again, format)

		restored, err := ca.removeFrom(amended)
		require.NoError(t, err)
		assert.Equal(t, original, string(restored), format)
	}
}

func TestTheCALeavesAStoreThatKeytoolHasRewritten(t *testing.T) {
	ca := gatewayCA(t)
	for name, aliasOf := range map[string]func(string) []byte{
		"rewritten.jks": func(alias string) []byte { return []byte(alias) },
		"rewritten.p12": utf16,
	} {
		store := []byte(testdata(t, name))
		require.True(t, bytes.Contains(store, ca.der))
		store, err := ca.removeFrom(store)
		require.NoError(t, err)
		assert.False(t, bytes.Contains(store, ca.der), name)
		assert.True(t, bytes.Contains(store, aliasOf("first")), name)
		assert.True(t, bytes.Contains(store, aliasOf("last")), name)
		_, err = ca.addToKeyStore(store)
		assert.NoError(t, err, "it is still sound")
	}
}

func TestAStoreWithItsOwnPasswordIsLeftAlone(t *testing.T) {
	for _, name := range []string{"password.jks", "password.p12"} {
		_, err := gatewayCA(t).addToKeyStore([]byte(testdata(t, name)))
		assert.ErrorIs(t, err, errPassword, name)
	}
}

func TestAKeyStoreThatIsCutShortIsRefused(t *testing.T) {
	ca := gatewayCA(t)
	for _, name := range []string{"cacerts.jks", "cacerts.p12"} {
		store := []byte(testdata(t, name))
		for length := 1; length < len(store); length++ {
			_, err := ca.addToKeyStore(store[:length])
			require.ErrorIs(t, err, errKeyStore, "%d bytes of %s", length, name)
		}
	}
}

// A panic would end the agent, and the guest with it.
func FuzzStores(f *testing.F) {
	ca := gatewayCA(f)
	for _, name := range []string{"gateway.pem", "cacerts.jks", "cacerts.p12", "rewritten.jks", "rewritten.p12"} {
		f.Add([]byte(testdata(f, name)))
	}
	f.Add([]byte(`{"policies": {"Certificates": {"Install": [{}, "a"]}}}`))
	f.Fuzz(func(t *testing.T, store []byte) {
		if amended, err := ca.addToKeyStore(bytes.Clone(store)); err == nil && len(store) > 0 {
			assert.True(t, bytes.Contains(amended, ca.der))
		}
		_, _ = ca.removeFrom(store)
		_, _ = ca.removeFrom(ca.addToBundle(bytes.Clone(store)))
		_, _ = editPolicies(store, true)
		if other, err := parseCertificate(store); err == nil {
			assert.Len(t, other.subjectHash(), 8)
			assert.NotEmpty(t, other.nssDatabase())
		}
	})
}
