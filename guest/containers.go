package guest

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/guest/containers"
)

// containerFiles lets the hooks of container engines find the gateway's certificate.
var containerFiles = containers.Files{Program: agentProgram, CA: ownFolder + "/ca.pem", PublicRoots: agentDisk + "/public-roots.pem"}

// offerTrust leaves ca for the containers that start from now on.
func offerTrust(ca string, first bool) error {
	if err := os.WriteFile(containerFiles.CA, []byte(ca), 0o644); err != nil || !first {
		return err
	}
	if err := containerFiles.Register(); err != nil {
		// Neither an odd root nor a full disk may stop a boot.
		fmt.Fprintln(os.Stderr, "bulkhead-guest: containers will not trust the gateway:", err)
	}
	return nil
}
