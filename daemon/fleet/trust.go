package fleet

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"time"
)

var errStranger = errors.New("the peer does not have this fleet's peer key")

// TLS returns the settings for both ends of a connection between routers and workers. Each derives the
// same key pair from the peers' key, and takes only a peer that proves it has that pair too.
func TLS(peerKey []byte) (*tls.Config, error) {
	seed, err := hkdf.Key(sha256.New, peerKey, nil, "bulkhead fleet peers", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	public := private.Public().(ed25519.PublicKey)
	template := &x509.Certificate{NotAfter: time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		// The pinned key takes the place of a chain and a name.
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !public.Equal(state.PeerCertificates[0].PublicKey) {
				return errStranger
			}
			return nil
		},
	}, nil
}

// IsFromPeer reports whether a request came over such a connection. No other listener asks for a certificate.
func IsFromPeer(r *http.Request) bool { return r.TLS != nil && len(r.TLS.PeerCertificates) > 0 }
