package guest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const placeholderName = "bulkhead-unnamed"

// identity is what the agent renews in each copy of the guest. It holds what it
// needs open, so that nothing the workload does to the root can get in the way.
type identity struct {
	random     int
	generation generation
	named      []*os.File // the files that hold the host name

	mu       sync.Mutex
	hostname string
	ca       string

	switching sync.Mutex
	latest    uint64 // the order of the last freeze or thaw
}

// freezeOrThaw serves the request that came on the order-th connection. One that
// the engine gave up on can get here after its successor, and must not undo it.
func (a *agent) freezeOrThaw(r *protocol.Request, order uint64) error {
	id := a.identity
	id.switching.Lock()
	defer id.switching.Unlock()
	if order < id.latest {
		return errors.New("a later request has overtaken this one")
	}
	id.latest = order
	if r.Op == protocol.OpFreeze {
		return a.workload.freeze()
	}
	if err := id.assume(r.Identity); err != nil {
		return err
	}
	return a.workload.thaw()
}

func newIdentity(network *protocol.Network) (_ *identity, err error) {
	id := &identity{hostname: placeholderName}
	if id.random, err = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, fmt.Errorf("open /dev/urandom: %w", err)
	}
	if id.generation, err = newGeneration(); err != nil {
		return nil, err
	}
	resolver := "127.0.0.1" // so that a lookup fails at once
	if network != nil {
		r := network.Resolver
		resolver = fmt.Sprintf("%d.%d.%d.%d", r[0], r[1], r[2], r[3])
	}
	if err := makeFolder("/etc"); err != nil {
		return nil, err
	}
	for _, file := range [][2]string{
		{"/etc/hostname", placeholderName + "\n"},
		{"/etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t" + placeholderName + "\n"},
		{"/etc/resolv.conf", "nameserver " + resolver + "\n"},
	} {
		f, err := bindFile(file[0], file[1])
		if err != nil {
			return nil, err
		}
		id.named = append(id.named, f)
	}
	return id, nil
}

// bindFile mounts a file in memory over path, as container runtimes do.
func bindFile(path, content string) (*os.File, error) {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		if err := errors.Join(os.RemoveAll(path), os.WriteFile(path, nil, 0o644)); err != nil {
			return nil, err
		}
	}
	source := "/dev/.bulkhead" + path[len("/etc"):]
	if err := os.MkdirAll("/dev/.bulkhead", 0o700); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(source, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	if _, err := f.WriteString(content); err != nil {
		return nil, err
	}
	return f, mount(source, path, "", unix.MS_BIND, "")
}

// assume does nothing if to is nil.
func (id *identity) assume(to *protocol.Identity) error {
	if to == nil {
		return nil
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	if now := unix.NsecToTimespec(to.UnixNano); to.UnixNano != 0 {
		if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
			return fmt.Errorf("set the clock: %w", err)
		}
	}
	if err := reseed(id.random, to.Seed); err != nil {
		return fmt.Errorf("reseed the kernel's generator: %w", err)
	}
	if err := id.generation.advance(); err != nil {
		return err
	}
	if to.Hostname != id.hostname {
		if err := id.rename(to.Hostname); err != nil {
			return fmt.Errorf("set the host name: %w", err)
		}
	}
	if to.CA != id.ca && to.CA != "" {
		if err := trust(to.CA); err != nil {
			return fmt.Errorf("install the gateway's certificate: %w", err)
		}
		id.ca = to.CA
	}
	return nil
}

// rename keeps whatever the workload has added to the files.
func (id *identity) rename(hostname string) error {
	if err := unix.Sethostname([]byte(hostname)); err != nil {
		return err
	}
	for _, f := range id.named[:2] {
		old, err := io.ReadAll(io.NewSectionReader(f, 0, 1<<20))
		if err != nil {
			return err
		}
		text := bytes.ReplaceAll(old, []byte(id.hostname), []byte(hostname))
		if _, err := f.WriteAt(text, 0); err != nil {
			return err
		}
		if len(text) < len(old) {
			if err := f.Truncate(int64(len(text))); err != nil {
				return err
			}
		}
	}
	id.hostname = hostname
	return nil
}

// trust adds ca to the system's bundle, for programs that ignore the environment,
// and writes TrustBundle for the rest.
func trust(ca string) error {
	for _, path := range []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"} {
		if roots, err := readSmallFile(path); err == nil {
			// A guest that has restarted has it already.
			bundle := append(bytes.TrimSuffix(roots, []byte("\n"+ca)), "\n"+ca...)
			return errors.Join(os.WriteFile(path, bundle, 0o644), os.WriteFile(protocol.TrustBundle, bundle, 0o644))
		}
	}
	return os.WriteFile(protocol.TrustBundle, []byte(ca), 0o644)
}
