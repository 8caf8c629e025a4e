package trust

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	debianBundle = "/etc/ssl/certs/ca-certificates.crt"
	venvStore    = "/srv/app/.venv/lib/python3.13/site-packages/certifi/cacert.pem"
)

// newCA returns a certificate like the gateway's, as PEM.
func newCA(t *testing.T, name string) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject:  pkix.Name{Organization: []string{"Bulkhead"}, CommonName: name},
		NotAfter: time.Now().Add(time.Hour), KeyUsage: x509.KeyUsageCertSign, BasicConstraintsValid: true, IsCA: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func derOf(ca string) string {
	block, _ := pem.Decode([]byte(ca))
	return string(block.Bytes)
}

func testdata(t testing.TB, name string) string {
	data, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	return string(data)
}

// testRoot is a folder that stands for a root, with a CA to install in it.
type testRoot struct {
	t               *testing.T
	top, ca, public string
}

// files maps paths to contents. A path that ends in a slash is a folder, and a content that
// starts with "-> " is a symbolic link.
type files map[string]string

func newRoot(t *testing.T, content files) *testRoot {
	r := &testRoot{t, t.TempDir(), testdata(t, "gateway.pem"), newCA(t, "public")}
	r.write(content)
	return r
}

func (r *testRoot) write(content files) {
	for name, text := range content {
		require.NoError(r.t, os.MkdirAll(filepath.Dir(r.top+name), 0o755))
		if target, ok := strings.CutPrefix(text, "-> "); ok {
			require.NoError(r.t, os.Symlink(target, r.top+name))
		} else if !strings.HasSuffix(name, "/") {
			require.NoError(r.t, os.WriteFile(r.top+name, []byte(text), 0o644))
		}
	}
}

// read follows links as a process inside the root would.
func (r *testRoot) read(name string) string {
	r.t.Helper()
	inside, err := openRoot(r.top)
	require.NoError(r.t, err)
	defer inside.close()
	data, err := inside.read(name)
	require.NoError(r.t, err)
	return string(data)
}

func (r *testRoot) tryInstall() error {
	return install(r.top, []byte(r.ca), func() ([]byte, error) { return []byte(r.public), nil })
}

func (r *testRoot) install() {
	r.t.Helper()
	require.NoError(r.t, r.tryInstall())
}

func (r *testRoot) remove() {
	r.t.Helper()
	require.NoError(r.t, remove(r.top))
}

// walk describes each thing in the root.
func (r *testRoot) walk(describe func(info fs.FileInfo, content string) string) files {
	all := files{}
	require.NoError(r.t, filepath.Walk(r.top, func(name string, info fs.FileInfo, err error) error {
		content, inside := "", strings.TrimPrefix(name, r.top)
		switch {
		case err != nil:
		case info.IsDir():
			inside += "/"
		case info.Mode().IsRegular():
			var data []byte
			data, err = os.ReadFile(name)
			content = string(data)
		case info.Mode()&fs.ModeSymlink != 0:
			content, err = os.Readlink(name)
			content = "-> " + content
		}
		all[inside] = describe(info, content)
		return err
	}))
	return all
}

func (r *testRoot) contents() files {
	return r.walk(func(_ fs.FileInfo, content string) string { return content })
}

// state has all that an image's layer would, but for the times of folders.
func (r *testRoot) state() files {
	return r.walk(func(info fs.FileInfo, content string) string {
		if info.IsDir() {
			return info.Mode().String()
		}
		return fmt.Sprint(info.Mode(), info.ModTime(), content)
	})
}

// holders lists the files that hold a certificate, in any of the encodings.
func (r *testRoot) holders(ca string) (names []string) {
	for name, content := range r.contents() {
		if strings.Contains(content, derOf(ca)) || strings.Contains(content, strings.Split(ca, "\n")[1]) {
			names = append(names, name)
		}
	}
	return names
}

// fullRoot has one of each kind of store.
func fullRoot(t *testing.T) *testRoot {
	own := newCA(t, "the image's")
	return newRoot(t, files{
		debianBundle:                    own,
		"/etc/ssl/cert.pem":             "-> certs/ca-certificates.crt",
		"/etc/ssl/certs/java/cacerts":   testdata(t, "cacerts.jks"),
		"/opt/jdk/lib/security/cacerts": testdata(t, "cacerts.p12"),
		"/srv/app/.venv/pyvenv.cfg":     "",
		venvStore:                       strings.TrimSpace(own),
		firefoxPolicies:                 `{"policies":{"DisableTelemetry":true}}`,
		"/root/.pki/nssdb/pkcs11.txt":   "library=\nname=NSS Internal PKCS #11 Module\n",
		"/home/ada/":                    "",

		"/usr/lib/jvm/default/lib/security/cacerts": "-> /etc/ssl/certs/java/cacerts",
	})
}
