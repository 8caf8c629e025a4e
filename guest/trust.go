package guest

import (
	"bytes"
	"errors"
	"os"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// installTrust adds ca to the system's bundle, for programs that ignore the environment,
// and writes TrustBundle for the rest.
func installTrust(ca string) error {
	for _, path := range []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"} {
		if roots, err := readSmallFile(path); err == nil {
			// A guest that has restarted has it already.
			bundle := append(bytes.TrimSuffix(roots, []byte("\n"+ca)), "\n"+ca...)
			return errors.Join(os.WriteFile(path, bundle, 0o644), os.WriteFile(protocol.TrustBundle, bundle, 0o644))
		}
	}
	return os.WriteFile(protocol.TrustBundle, []byte(ca), 0o644)
}
