// Package trust makes the programs under a root trust the gateway's certificate authority (CA),
// and undoes that. docs/trust.md lists the files.
//
// It trusts the CA that it is given, and nothing in the root: it opens only regular files, reads
// a bounded amount, and never leaves the root's own mount. So it waits on no FIFO or FUSE server,
// and changes no volume. Install and Remove need no /proc, no /dev and no other program.
//
// Its locks are changing, and then the flock of lockInstallation, which a watcher never waits for.
package trust

import (
	"bytes"
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// ownFolder holds the CA, the record, and the files that other stores refer to.
const (
	ownFolder = "/etc/bulkhead-trust"
	caName    = "bulkhead-gateway"
	caFile    = ownFolder + "/" + caName + ".crt"
)

// changing is held through each change of a root, and guards a watcher's maps.
var changing sync.Mutex

// installation is one CA in one root.
type installation struct {
	root
	ca     *certificate
	record *record
}

// Install adds ca to the stores under the process's root, in place of any CA that it added
// before. A root with no bundle gets one of publicRoots. Both are PEM.
//
// Unless the error is ErrCertificate, it lists the stores that could not be changed, and all the
// others have been.
func Install(ca, publicRoots []byte) error {
	return install("/", ca, func() ([]byte, error) { return publicRoots, nil })
}

// InstallLazily is Install for a caller that would sooner not load the public roots for nothing.
func InstallLazily(ca []byte, publicRoots func() ([]byte, error)) error {
	return install("/", ca, publicRoots)
}

// Remove takes out what Install added, also from the stores that have been rebuilt since. It
// keeps every other change. With nothing installed, it does nothing.
func Remove() error { return remove("/") }

// RemoveFrom is Remove for the root at top.
func RemoveFrom(top string) error { return remove(top) }

func install(top string, caPEM []byte, publicRoots func() ([]byte, error)) error {
	ca, err := parseCertificate(caPEM)
	if err != nil {
		return err
	}
	r, err := openRoot(top)
	if err != nil {
		return err
	}
	defer r.close()
	changing.Lock()
	defer changing.Unlock()

	in, err := load(r)
	failures := []error{err}
	if in != nil && !bytes.Equal(in.ca.der, ca.der) {
		failures = append(failures, in.remove())
		in = nil
	}
	if in == nil {
		in = newInstallation(r, ca, &record{})
	}
	// The CA goes first, so that Remove can find it in the stores after a crash.
	failures = append(failures, in.put(caFile, ca.pem, 0o644))
	failures = append(failures, in.addToSystem(publicRoots))
	failures = append(failures, in.addToSudo())
	failures = append(failures, in.addToChromium())
	failures = append(failures, in.addToNSS())
	failures = append(failures, in.addToFirefox())
	failures = append(failures, in.addToRuntimes())
	failures = append(failures, in.save())
	return errors.Join(failures...)
}

func remove(top string) error {
	r, err := openRoot(top)
	if err != nil {
		return err
	}
	defer r.close()
	changing.Lock()
	defer changing.Unlock()
	// The watcher of another process would otherwise put the CA back in each store that this changes.
	unlock, err := r.lockInstallation(unix.LOCK_EX)
	if err != nil {
		return unlessAbsent(err)
	}
	defer unlock()

	in, err := load(r)
	if in == nil {
		return err
	}
	return errors.Join(err, in.remove())
}

// lockInstallation takes an flock on ownFolder. It returns errBusy if it may not wait.
func (r root) lockInstallation(how int) (unlock func(), err error) {
	fd, err := r.open(ownFolder, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(fd, how)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, r.failure("lock", ownFolder, errBusy)
	}
	return func() {
		_ = unix.Flock(fd, unix.LOCK_UN) // a child between its fork and its exec has the descriptor too
		_ = unix.Close(fd)
	}, nil
}

func newInstallation(r root, ca *certificate, made *record) *installation {
	r.madeFolder = made.addFolder
	return &installation{r, ca, made}
}

func (in *installation) remove() error {
	failures := []error{in.restoreReplaced()}
	failures = append(failures, in.removeFromRuntimes())
	failures = append(failures, in.removeFromFirefox())
	failures = append(failures, in.removeFromNSS())
	failures = append(failures, in.removeFromChromium())
	failures = append(failures, in.unlink(sudoersFile))
	failures = append(failures, in.removeFromSystem())
	failures = append(failures, in.unlink(recordFile))
	failures = append(failures, in.unlink(caFile))
	in.removeFolders()
	return errors.Join(failures...)
}
