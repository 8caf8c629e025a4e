// Package rng is a virtio entropy device fed by the host kernel. It does not
// trust the guest.
package rng

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio"
)

const (
	deviceID  = 4 // VIRTIO_ID_RNG
	queueSize = 8
	// maxRequest is the most that getrandom(2) promises to give whole and
	// uninterrupted. The device may give less than a driver asks for.
	maxRequest = 256
)

type device struct{ link *virtio.Link }

// New returns an entropy device.
func New() virtio.Device { return &device{} }

func (d *device) Describe() virtio.Description {
	return virtio.Description{ID: deviceID, QueueSizes: []uint16{queueSize}}
}

func (d *device) Attach(link *virtio.Link) { d.link = link }

func (d *device) Reset() {}

func (d *device) Notify(int) error {
	q := d.link.Queue(0)
	for {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		var random [maxRequest]byte
		n, err := unix.Getrandom(random[:min(chain.Writable.Len(), maxRequest)], 0)
		if err != nil {
			return fmt.Errorf("read host entropy: %w", err)
		}
		chain.Writable.Put(random[:n])
		q.Push(chain.Head, n)
	}
}
