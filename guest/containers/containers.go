// Package containers gives the containers that Docker and Podman start in a guest the guest's own
// trust in the gateway. Each gets it as it is created and loses it as it is deleted, so no layer
// that a build makes holds the certificate.
//
// It runs in the guest, and trusts the engines. A container's root is only touched from inside a chroot.
package containers

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/trust"
)

// hookJobs has the job for each stage of a container's life.
var hookJobs = map[string]string{"createRuntime": jobTrust, "poststop": jobUntrust}

// The jobs of the agent's program, each named by its first argument.
const (
	jobRuntime = "runc"    // stands in front of runc, for Docker
	jobTrust   = "trust"   // is a container's first hook
	jobUntrust = "untrust" // is its last
)

// Files says where the agent keeps what the jobs need.
type Files struct {
	// Program calls Main when it is given arguments.
	Program string
	// CA and PublicRoots are PEM.
	CA, PublicRoots string
}

// Main does the job that args name.
func (f Files) Main(args []string) error {
	switch {
	case len(args) >= 2 && args[0] == jobRuntime:
		return f.runRuntime(args[1], args[2:])
	case len(args) == 1 && (args[0] == jobTrust || args[0] == jobUntrust):
		root, err := rootOfState(os.Stdin)
		if err == nil {
			err = f.changeTrust(args[0], root)
		}
		// A hook that fails would stop a container that may need no network.
		if err != nil {
			fmt.Fprintf(os.Stderr, "bulkhead: %s the gateway: %v\n", args[0], err)
		}
		return nil
	}
	return errors.New("this program is a sandbox's first process, and is not meant to be run by hand")
}

func (f Files) changeTrust(job, root string) error {
	ca, err := os.ReadFile(f.CA)
	if err != nil {
		return err
	}
	roots, err := os.ReadFile(f.PublicRoots)
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Chroot(root), unix.Chdir("/")); err != nil {
		return err
	}
	unix.Umask(0o022)
	if job == jobUntrust {
		return trust.Remove()
	}
	return trust.Install(ca, roots)
}
