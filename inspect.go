package bulkhead

import (
	"strings"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Console returns the last 16 KiB that the kernel of a running or paused sandbox has
// written to its console, with control characters escaped. It needs nothing of the
// guest, so it works on one that has hung. It starts empty in each copy, and after a
// suspension.
func (s *Sandbox) Console() (string, error) {
	r, err := s.in("read the console of", alive...)
	if err != nil {
		return "", err
	}
	written, err := r.Console()
	lines := strings.Split(string(written), "\n")
	for i, line := range lines {
		lines[i] = protocol.Printable(strings.TrimRight(line, "\r"))
	}
	return strings.Join(lines, "\n"), err
}

// Device holds the counters of one of a sandbox's devices. They count as [Usage] does.
type Device struct {
	// Name is "agent", "root", "disk", "volume-N", "vsock", "entropy", "balloon" or "network".
	Name string `json:"name"`
	// Notifications counts the times that it was told of work, Requests the buffers
	// that it handed back, and Interrupts those that it raised.
	Notifications uint64 `json:"notifications"`
	Requests      uint64 `json:"requests"`
	Interrupts    uint64 `json:"interrupts"`
	// Failures counts the host's errors, and malformed requests that stopped the device.
	Failures    uint64 `json:"failures"`
	LastFailure string `json:"last_failure,omitempty"`
	// Held is set while a disk waits for room on the host.
	Held bool `json:"held,omitempty"`
}

// Devices reads the counters of a running or paused sandbox's devices. Like
// [Sandbox.Console], it needs nothing of the guest.
func (s *Sandbox) Devices() (devices []Device, err error) {
	r, err := s.in("measure", alive...)
	if err != nil {
		return nil, err
	}
	counted, err := r.Devices()
	for _, d := range counted {
		devices = append(devices, Device(d))
	}
	return devices, err
}
