// Package balloon is a virtio balloon device that does free page reporting
// only: the guest names memory that it has freed, and the host takes it back.
// It never asks the guest to give up more. It does not trust the guest.
package balloon

import (
	"github.com/bulkhead-vm/bulkhead/virtio"
)

// From linux/virtio_balloon.h.
const (
	deviceID         = 5
	featureReporting = 1 << 5
	configSize       = 16

	// Queues of features that are not offered take no index, so this one
	// follows inflate and deflate.
	queueReporting = 2
)

type device struct {
	link    *virtio.Link
	release func([]byte)
}

// New returns a balloon device. It calls release with each stretch of guest
// memory whose content no longer matters. A stretch need not be page-aligned.
func New(release func(free []byte)) virtio.Device { return &device{release: release} }

func (d *device) Describe() virtio.Description {
	return virtio.Description{
		ID: deviceID, Features: featureReporting,
		// Linux needs room for PAGE_REPORTING_CAPACITY stretches.
		QueueSizes: []uint16{2, 2, 32},
		Config:     make([]byte, configSize),
		ReadsOnly:  true,
	}
}

func (d *device) Attach(link *virtio.Link) { d.link = link }

func (d *device) Reset() {}

func (d *device) Notify(queue int) error {
	q := d.link.Queue(queue)
	for {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		if queue == queueReporting {
			for _, free := range chain.Writable {
				d.release(free)
			}
		}
		q.Push(chain.Head, 0)
	}
}
