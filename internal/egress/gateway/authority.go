package gateway

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	authorityFile     = "ca.json"
	authorityVersion  = 1
	maxAuthorityBytes = 64 << 10

	day           = 24 * time.Hour
	authorityLife = 30 * 365 * day // Snapshots trust it for as long as they are kept.
	leafLife      = 30 * day
	backdate      = day // for a guest whose clock is behind
	maxLeaves     = 256
)

// storedAuthority is the content of authorityFile.
type storedAuthority struct {
	Version     int    `json:"version"`
	Certificate []byte `json:"certificate"` // DER
	Key         []byte `json:"key"`         // PKCS #8
}

// An authority signs the certificates that guests see.
type authority struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
	leafKey     func() (*ecdsa.PrivateKey, error)
	stored      []byte
}

func newKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

func openAuthority(dir string) (*authority, error) {
	if dir == "" {
		return nil, errors.New("no folder is set for the certificate authority")
	}
	path := filepath.Join(dir, authorityFile)
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = createAuthority(path); err != nil {
			return nil, fmt.Errorf("make the certificate authority: %w", err)
		}
		f, err = os.Open(path)
	}
	if err != nil {
		return nil, fmt.Errorf("open the certificate authority: %w", err)
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxAuthorityBytes))
	if err != nil {
		return nil, fmt.Errorf("read the certificate authority: %w", err)
	}
	a, err := parseAuthority(data)
	if err != nil {
		return nil, fmt.Errorf("%s %w", path, err)
	}
	return a, nil
}

func parseAuthority(data []byte) (*authority, error) {
	// The causes are left out, since they could quote the key.
	damaged := errors.New("is damaged; restore it, or remove it along with the snapshots that trust it")
	var stored storedAuthority
	err := json.Unmarshal(data, &stored)
	if stored.Version > authorityVersion {
		return nil, fmt.Errorf("is version %d, and this Bulkhead reads version %d; upgrade Bulkhead", stored.Version, authorityVersion)
	}
	if err != nil || stored.Version != authorityVersion {
		return nil, damaged
	}
	certificate, err := x509.ParseCertificate(stored.Certificate)
	if err != nil {
		return nil, damaged
	}
	parsed, _ := x509.ParsePKCS8PrivateKey(stored.Key)
	key, ok := parsed.(*ecdsa.PrivateKey)
	if !ok || !key.PublicKey.Equal(certificate.PublicKey) {
		return nil, damaged
	}
	return &authority{certificate, key, sync.OnceValues(newKey), data}, nil
}

func createAuthority(path string) error {
	key, err := newKey()
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Bulkhead"}, CommonName: "Bulkhead gateway " + rand.Text()[:8]},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(authorityLife),
		KeyUsage: x509.KeyUsageCertSign, BasicConstraintsValid: true, IsCA: true, MaxPathLenZero: true,
	}
	stored := storedAuthority{Version: authorityVersion}
	if stored.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return err
	}
	if stored.Key, err = x509.MarshalPKCS8PrivateKey(key); err != nil {
		return err
	}
	data, err := json.Marshal(stored)
	if err != nil {
		return err
	}
	return storeAuthority(path, data)
}

// storeAuthority makes path whole or not at all. If another process gets there
// first, its authority stands.
func storeAuthority(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return wholefile.Write(path, data, wholefile.FirstWins)
}

func (a *authority) pem() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.certificate.Raw})
}

// issue signs a certificate for one name, so that no HTTP/2 client takes its
// connection to be good for another.
func (a *authority) issue(name string) (*tls.Certificate, error) {
	key, err := a.leafKey()
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"Bulkhead"}}, DNSNames: []string{name},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(leafLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}, a.certificate, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

// leaves caches one sandbox's certificates. A shared cache would tell a guest
// which names the others use.
type leaves struct {
	mu     sync.Mutex
	byName map[string]*tls.Certificate
}

func (l *leaves) get(a *authority, name string) (*tls.Certificate, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.byName[name]; c != nil && time.Until(c.Leaf.NotAfter) > leafLife/2 {
		return c, nil
	}
	c, err := a.issue(name)
	if err != nil {
		return nil, err
	}
	if l.byName == nil || len(l.byName) >= maxLeaves {
		l.byName = map[string]*tls.Certificate{}
	}
	l.byName[name] = c
	return c, nil
}
