package guest

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/bulkhead-vm/bulkhead/guest/trust"
)

var (
	trustInstalled atomic.Bool
	watchingStores sync.Once
)

// installTrust makes the root's programs trust ca, and those that are installed later. A store
// that cannot be changed is only reported on the console, since the sandbox may never use it.
func installTrust(ca string) error {
	err := trust.InstallLazily([]byte(ca), func() ([]byte, error) { return readSmallFile(containerFiles.PublicRoots) })
	if errors.Is(err, trust.ErrCertificate) {
		return err
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-guest: some programs will not trust the gateway:", err)
	}
	trustInstalled.Store(true)
	watchingStores.Do(func() {
		if err := trust.Watch(disk, "upper"); err != nil {
			fmt.Fprintln(os.Stderr, "bulkhead-guest: runtimes that are installed later will not trust the gateway:", err)
		}
	})
	return nil
}

// trustEnv returns the variables that a command gets unless it has them. The engine sends only
// those that suit an agent of any release.
func trustEnv() []string {
	if !trustInstalled.Load() {
		return nil
	}
	return trust.Env()
}
