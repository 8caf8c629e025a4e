// Package authority keeps the certificate authorities that guests trust, and signs with them.
//
// A program reads the certificates that it trusts once. So a guest that moves to another
// host takes its authority along, and that signs for no guest but those that name it.
package authority

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"sync"
	"time"
)

const (
	authorityVersion  = 1
	maxAuthorityBytes = 64 << 10

	day           = 24 * time.Hour
	authorityLife = 30 * 365 * day // Snapshots trust it for as long as they are kept.
	backdate      = day            // for a guest whose clock is behind
)

// LeafLife is how long a certificate from Issue is good for.
const LeafLife = 30 * day

// storedAuthority is stored.
type storedAuthority struct {
	Version     int    `json:"version"`
	Certificate []byte `json:"certificate"` // DER
	Key         []byte `json:"key"`         // PKCS #8
}

// An Authority signs the certificates that guests see.
type Authority struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
	leafKey     func() (*ecdsa.PrivateKey, error)
	stored      []byte
}

func newKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// Parse reads what Stored returned.
func Parse(data []byte) (*Authority, error) {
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
	return &Authority{certificate, key, sync.OnceValues(newKey), data}, nil
}

// New makes an authority.
func New() (*Authority, error) {
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Bulkhead"}, CommonName: "Bulkhead gateway " + rand.Text()[:8]},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(authorityLife),
		KeyUsage: x509.KeyUsageCertSign, BasicConstraintsValid: true, IsCA: true, MaxPathLenZero: true,
	}
	stored := storedAuthority{Version: authorityVersion}
	if stored.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return nil, err
	}
	if stored.Key, err = x509.MarshalPKCS8PrivateKey(key); err != nil {
		return nil, err
	}
	data, err := json.Marshal(stored)
	if err != nil {
		return nil, err
	}
	return Parse(data)
}

// ID is the same wherever the authority is kept.
func (a *Authority) ID() string {
	sum := sha256.Sum256(a.certificate.Raw)
	return hex.EncodeToString(sum[:16])
}

// Stored returns the authority with its private key.
func (a *Authority) Stored() []byte { return a.stored }

// PEM returns the certificate for a guest to trust.
func (a *Authority) PEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.certificate.Raw})
}

// Issue signs a certificate for one name, so that no HTTP/2 client takes its
// connection to be good for another.
func (a *Authority) Issue(name string) (*tls.Certificate, error) {
	key, err := a.leafKey()
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"Bulkhead"}}, DNSNames: []string{name},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(LeafLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}, a.certificate, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}
