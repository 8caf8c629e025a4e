package egress

import (
	"encoding/pem"
	"os"
	"path/filepath"
)

// These are where crypto/x509 looks on Linux. It cannot hand over what it has found.
var (
	rootFiles = []string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
		"/etc/pki/tls/cacert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/cert.pem",
	}
	rootFolders = []string{"/etc/ssl/certs", "/etc/pki/tls/certs"}
)

// hostRoots returns the certificates that the host trusts, as PEM: those of the first
// bundle, and of the folders. What cannot be read is not trusted.
func hostRoots() []byte {
	bundles, folders := rootFiles, rootFolders
	if given := os.Getenv("SSL_CERT_FILE"); given != "" {
		bundles = []string{given}
	}
	if given := os.Getenv("SSL_CERT_DIR"); given != "" {
		folders = filepath.SplitList(given)
	}
	certificates := map[string]bool{}
	for _, bundle := range bundles {
		if readCertificates(bundle, certificates) {
			break
		}
	}
	for _, folder := range folders {
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			readCertificates(filepath.Join(folder, entry.Name()), certificates)
		}
	}
	var all []byte
	for der := range certificates {
		all = append(all, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: []byte(der)})...)
	}
	return all
}

// readCertificates takes nothing else, since such a folder may hold a private key too.
func readCertificates(path string, into map[string]bool) (found bool) {
	data, err := os.ReadFile(path)
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" && len(block.Headers) == 0 {
			into[string(block.Bytes)] = true
		}
	}
	return err == nil
}
