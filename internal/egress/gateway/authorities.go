package gateway

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// A program reads the certificates that it trusts once. So a guest that moves to another
// host takes its authority along, and that signs for no guest but those that name it.

// ErrNoAuthority means that the gateway has no authority of that ID.
var ErrNoAuthority = errors.New("no such certificate authority")

func (a *authority) id() string {
	sum := sha256.Sum256(a.certificate.Raw)
	return hex.EncodeToString(sum[:16])
}

// Authority returns the ID of the gateway's own.
func (g *Gateway) Authority() string { return g.authority.id() }

func (g *Gateway) authorityPath(id string) string { return filepath.Join(g.dir, "ca-"+id+".json") }

// ExportAuthority returns an authority with its private key, for ImportAuthority.
func (g *Gateway) ExportAuthority(id string) ([]byte, error) {
	if id == g.Authority() {
		return g.authority.stored, nil
	}
	if _, err := hex.DecodeString(id); err != nil {
		return nil, ErrNoAuthority
	}
	data, err := os.ReadFile(g.authorityPath(id))
	if errors.Is(err, fs.ErrNotExist) {
		err = ErrNoAuthority
	}
	return data, err
}

// ImportAuthority keeps another gateway's authority.
func (g *Gateway) ImportAuthority(data []byte) error {
	a, err := parseAuthority(data)
	if err != nil {
		return fmt.Errorf("another host's certificate authority %w", err)
	}
	return storeAuthority(g.authorityPath(a.id()), data)
}

// findAuthority takes no ID for the gateway's own.
func (g *Gateway) findAuthority(id string) (*authority, error) {
	if id == "" || id == g.Authority() {
		return g.authority, nil
	}
	data, err := g.ExportAuthority(id)
	if err != nil {
		return nil, err
	}
	a, err := parseAuthority(data)
	if err != nil {
		return nil, fmt.Errorf("%s %w", g.authorityPath(id), err)
	}
	return a, nil
}

// CA returns the certificate that a started network's guest must trust, as PEM.
func (n *Network) CA() []byte { return n.authority.pem() }
