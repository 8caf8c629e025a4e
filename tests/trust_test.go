//go:build host

package tests

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	// inspectAll has a limit, so the gateway inspects these names.
	inspectAll = "allow *.example.com methods=GET internal"
	trustedCA  = "/etc/bulkhead-trust/bulkhead-gateway.crt"
	// awaitCA is a shell function that waits until the agent has amended a bundle.
	awaitCA = `await_ca() { timeout 200 sh -c 'until grep -qaF -e "$2" "$1"; do sleep 0.1; done' - "$1" "$(sed -n 2p ` + trustedCA + `)"; }` + "\n"
)

// addKeyStore returns a script that copies a Java key store, and waits until the agent has changed the copy.
func addKeyStore(from, to string) string {
	return fmt.Sprintf(`mkdir -p $(dirname %[2]s) && cp %[1]s %[2]s && timeout 200 sh -c 'while cmp -s %[1]s %[2]s; do sleep 0.1; done'`, from, to)
}

func guestFile(t *testing.T, box *bulkhead.Sandbox, name string) []byte {
	t.Helper()
	data, err := box.FS().ReadFile(name[1:])
	require.NoError(t, err)
	return data
}

func TestTrustReachesTheStoresOfARoot(t *testing.T) {
	inLab(t, func(l *lab) {
		const hello = "hello from www.example.com"
		box := l.create(open(t, l.config()), debian(), labPolicy(t, inspectAll))
		ca := guestFile(t, box, trustedCA)
		block, _ := pem.Decode(ca)

		t.Run("the system's stores, also once they are rebuilt", func(t *testing.T) {
			assert.True(t, bytes.HasSuffix(guestFile(t, box, "/etc/ssl/certs/ca-certificates.crt"), ca))
			// With one root, the rebuild and each later client are quick.
			sh(t, box, `grep -m1 ^mozilla /etc/ca-certificates.conf >/one && update-ca-certificates --certsconf /one`)
			assert.Equal(t, "2", sh(t, box, `grep -c BEGIN $SSL_CERT_FILE`))
			assert.Equal(t, hello, sh(t, box, `env -i curl -sS https://www.example.com`))
			assert.Equal(t, hello, sh(t, box, `env -i curl -sS --cacert /usr/share/ca-certificates/$(cat /one) --capath /etc/ssl/certs https://www.example.com`))
		})
		t.Run("certifi in the image", func(t *testing.T) {
			const store = "/usr/lib/python3/dist-packages/pip/_vendor/certifi/cacert.pem"
			original, err := os.ReadFile(fixture("debian") + store)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(append(original, ca...), guestFile(t, box, store)))
		})

		// A copy must go on watching.
		box = snapFork(t, box, 1)[0]
		t.Run("certifi that is installed later", func(t *testing.T) {
			const store = "/venv/lib/python3.11/site-packages/certifi/cacert.pem"
			sh(t, box, awaitCA+`cp /usr/share/ca-certificates/$(cat /one) /cached && mkdir -p /venv/bin $(dirname `+store+`) && ln /cached `+store+` && await_ca `+store)
			assert.Equal(t, hello, sh(t, box, `env -i curl -sS --capath /none --cacert `+store+` https://www.example.com`))
			assert.NotContains(t, string(guestFile(t, box, "/cached")), string(ca))
		})
		t.Run("Java runtimes that are installed later", func(t *testing.T) {
			for _, name := range []string{"cacerts.jks", "cacerts.p12"} {
				require.NoError(t, box.CopyIn(t.Context(), "../guest/trust/testdata/"+name, "/"+name))
				store := "/opt/" + name + "/lib/security/cacerts"
				sh(t, box, addKeyStore("/"+name, store))
				assert.True(t, bytes.Contains(guestFile(t, box, store), block.Bytes), name)
			}
		})
		t.Run("SQLite reads the browsers' database", func(t *testing.T) {
			assert.Equal(t, "ok", output(t, box, "python3", "-Sc", `import _sqlite3
db = _sqlite3.connect("/etc/bulkhead-trust/nssdb/cert9.db")
open("/der", "wb").write(db.execute("SELECT a11 FROM nssPublic WHERE id = 1").fetchone()[0])
print(db.execute("PRAGMA integrity_check").fetchone()[0])`))
			assert.Equal(t, block.Bytes, guestFile(t, box, "/der"))
			assert.Contains(t, sh(t, box, `cat $PLAYWRIGHT_FIREFOX_POLICIES_JSON`), trustedCA)
		})
	})
}

func TestTrustGivesABareRootThePublicRoots(t *testing.T) {
	inLab(t, func(l *lab) {
		engine := open(t, l.config())
		box := l.create(engine, bulkhead.Spec{}, labPolicy(t, inspectAll))
		var names []string
		for block, rest := pem.Decode(guestFile(t, box, "/etc/bulkhead-ca-bundle.pem")); block != nil; block, rest = pem.Decode(rest) {
			certificate, err := x509.ParseCertificate(block.Bytes)
			require.NoError(t, err)
			names = append(names, certificate.Subject.CommonName)
		}
		assert.Greater(t, len(names), 100)
		assert.Contains(t, names, "ISRG Root X1")
		assert.Contains(t, names[len(names)-1], "Bulkhead gateway")

		offline := create(t, engine, bulkhead.Spec{})
		_, err := offline.FS().Stat("etc/bulkhead-trust")
		assert.ErrorIs(t, err, os.ErrNotExist, "a sandbox with no network is left as it is")
		assert.Empty(t, sh(t, offline, "echo $SSL_CERT_FILE$PLAYWRIGHT_FIREFOX_POLICIES_JSON"))
	})
}
