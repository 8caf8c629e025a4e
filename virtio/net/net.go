// Package net is a virtio network device on a tap. It trusts the tap, and not
// the guest. It filters no traffic: that is for whoever made the tap.
//
// The device has no state of its own to save. A restored guest may be given
// any tap, whose offloads are then set to what the guest's driver accepted.
package net

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/ratelimit"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

// SetOffloadRequest is the one ioctl that the device makes, for seccomp filters.
const SetOffloadRequest = unix.TUNSETOFFLOAD

// From linux/virtio_net.h.
const (
	deviceID = 1
	queueRX  = 0
	queueTX  = 1

	featureCsum      = 1 << 0
	featureGuestCsum = 1 << 1
	featureMAC       = 1 << 5
	featureGuestTSO4 = 1 << 7
	featureGuestTSO6 = 1 << 8
	featureGuestECN  = 1 << 9
	featureHostTSO4  = 1 << 11
	featureHostTSO6  = 1 << 12
	featureHostECN   = 1 << 13
	featureMrgRxbuf  = 1 << 15
)

const (
	// Linux fills the receive queue when the link goes up, with 1.5 to 4 KiB an entry.
	queueSize = 256
	// maxFrame is the largest IP packet behind the virtio, Ethernet and VLAN headers.
	maxFrame = headerSize + 18 + 65535
	// turnBytes ends a turn, so that the guest starts on a batch while the next is moved.
	turnBytes = 256 << 10
	// changesPerSecond limits TUNSETOFFLOAD. It takes a lock that the whole host
	// shares, and a guest can ask for it by resetting the device.
	changesPerSecond = 20
)

// Config describes a device.
type Config struct {
	// Tap was made with IFF_TAP, IFF_NO_PI and IFF_VNET_HDR, and has a header
	// size of 12. The device makes it non-blocking. The caller keeps it open
	// until the transport is closed, and must not call its Fd method meanwhile.
	Tap *os.File
	// MAC is the guest's address.
	MAC [6]byte
	// BytesPerSecond and PacketsPerSecond limit each direction on its own. Zero
	// means no limit. An offloaded packet counts as the segments it stands for.
	BytesPerSecond, PacketsPerSecond int64
}

type device struct {
	Config
	fd          int
	link        *virtio.Link
	setOffloads func(offloads) error

	forget  func() // set while a driver is being served
	changes ratelimit.Limiter
	rx      receiver
	tx      transmitter
}

// New returns a network device.
func New(c Config) (virtio.Device, error) {
	if c.Tap == nil {
		return nil, errors.New("a network device needs a tap")
	}
	if c.MAC == [6]byte{} || c.MAC[0]&1 != 0 {
		return nil, fmt.Errorf("MAC address % x is not a unicast address", c.MAC)
	}
	if c.BytesPerSecond < 0 || c.PacketsPerSecond < 0 {
		return nil, errors.New("a network's rate limit cannot be negative")
	}
	d := &device{Config: c, fd: int(c.Tap.Fd()), changes: ratelimit.Limiter{OpsPerSecond: changesPerSecond}}
	if err := unix.SetNonblock(d.fd, true); err != nil {
		return nil, fmt.Errorf("make the tap non-blocking: %w", err)
	}
	d.setOffloads = func(o offloads) error { return unix.IoctlSetInt(d.fd, SetOffloadRequest, int(o)) }
	limiter := ratelimit.Limiter{BytesPerSecond: c.BytesPerSecond, OpsPerSecond: c.PacketsPerSecond}
	d.rx = receiver{tap: d.fd, limiter: limiter}
	d.tx = transmitter{tap: d.fd, limiter: limiter}
	return d, nil
}

func (d *device) Describe() virtio.Description {
	return virtio.Description{
		ID: deviceID,
		Features: featureMAC | featureMrgRxbuf |
			featureCsum | featureHostTSO4 | featureHostTSO6 | featureHostECN |
			featureGuestCsum | featureGuestTSO4 | featureGuestTSO6 | featureGuestECN,
		QueueSizes: []uint16{queueSize, queueSize},
		Config:     d.MAC[:],
	}
}

func (d *device) Attach(link *virtio.Link) {
	d.link = link
	d.rx.wake = func() { link.Kick(queueRX) }
	d.tx.wake = func() { link.Kick(queueTX) }
}

func (d *device) Reset() {
	if d.forget != nil {
		d.forget()
	}
	d.forget, d.rx.parked = nil, nil
}

func (d *device) Notify(queue int) error {
	if d.forget == nil {
		if !d.changes.Admit(d.wake) {
			return nil
		}
		if err := d.start(); err != nil {
			return err
		}
	}
	if queue == queueTX {
		return d.tx.serve(d.link.Queue(queueTX))
	}
	return d.rx.serve(d.link.Queue(queueRX))
}

func (d *device) wake() {
	d.rx.wake()
	d.tx.wake()
}

// start runs for each new driver and after each restore.
func (d *device) start() (err error) {
	f := d.link.Features()
	d.tx.offloads = offloadsOf(f, featureCsum, featureHostTSO4, featureHostTSO6, featureHostECN)
	d.rx.offloads = offloadsOf(f, featureGuestCsum, featureGuestTSO4, featureGuestTSO6, featureGuestECN)
	d.rx.mergeable = f&featureMrgRxbuf != 0
	d.changes.Charge(1, 0)
	if err := d.setOffloads(d.rx.offloads); err != nil {
		return fmt.Errorf("set the tap's offloads: %w", err)
	}
	d.forget, err = d.link.Watch(d.fd, unix.EPOLLIN|unix.EPOLLOUT, d.onTapEvent)
	return err
}

func (d *device) onTapEvent(events uint32) error {
	if q := d.link.Queue(queueTX); q != nil && d.tx.blocked {
		if err := d.tx.serve(q); err != nil {
			return err
		}
	}
	d.rx.readable = d.rx.readable || events != unix.EPOLLOUT
	if q := d.link.Queue(queueRX); q != nil {
		return d.rx.serve(q)
	}
	return nil
}
