// Package blk is a virtio block device. It trusts its Disk, and not the guest.
package blk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/sys/ratelimit"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

// From linux/virtio_blk.h.
const (
	deviceID = 2

	featureSizeMax = 1 << 1
	featureSegMax  = 1 << 2
	featureRO      = 1 << 5
	featureBlkSize = 1 << 6
	featureFlush   = 1 << 9
	featureDiscard = 1 << 13

	typeIn      = 0
	typeOut     = 1
	typeFlush   = 4
	typeDiscard = 11

	statusOK     = 0
	statusIOErr  = 1
	statusUnsupp = 2

	sectorSize  = 512
	headerSize  = 16
	discardSize = 16
)

const (
	queueSize = 128
	// maxTransfer bounds how long one request holds the loop. A driver that
	// keeps to maxSegment stays below it.
	maxTransfer       = 32 << 20
	maxSegment        = maxTransfer / queueSize
	maxDiscardSectors = 1 << 21
	// turnBytes ends a turn, so that the guest hears of finished requests and
	// a pause does not wait for a whole queue of large ones.
	turnBytes = 2 << 20

	// statusHeld never reaches the guest. The request is tried again after holdTime.
	statusHeld = 0xff
	holdTime   = 250 * time.Millisecond
)

// Disk is what a device stores to. The device passes only whole blocks that
// lie within the disk. The buffers are guest memory.
//
// A write or a flush that fails with ENOSPC or EDQUOT is made again until there is room,
// and the guest waits. An error would leave its file system damaged or read-only.
type Disk interface {
	ReadAt(bufs [][]byte, offset int64) error
	WriteAt(bufs [][]byte, offset int64) error
	// Flush makes earlier writes durable.
	Flush() error
	// Discard frees a range, whose content is then unspecified.
	Discard(offset, length int64) error
}

// Config describes a device.
type Config struct {
	Disk Disk
	// Size is the disk's size in bytes, a multiple of BlockSize.
	Size int64
	// BlockSize is 512, the default, or 4096.
	BlockSize int
	ReadOnly  bool
	// BytesPerSecond and OpsPerSecond limit the guest. Zero means no limit.
	BytesPerSecond, OpsPerSecond int64
	// Held, if set, hears when the guest starts and stops waiting for room.
	Held func(bool)
}

type device struct {
	Config
	link    *virtio.Link
	limiter ratelimit.Limiter
	wake    func()
	held    bool
	retry   *time.Timer
}

// New returns a block device.
func New(c Config) (virtio.Device, error) {
	if c.BlockSize == 0 {
		c.BlockSize = sectorSize
	}
	if c.BlockSize != sectorSize && c.BlockSize != 4096 {
		return nil, fmt.Errorf("block size %d is neither 512 nor 4096", c.BlockSize)
	}
	if c.Size <= 0 || c.Size%int64(c.BlockSize) != 0 {
		return nil, fmt.Errorf("disk size %d is not a positive multiple of %d", c.Size, c.BlockSize)
	}
	if c.Disk == nil {
		return nil, errors.New("a block device needs a disk")
	}
	if c.BytesPerSecond < 0 || c.OpsPerSecond < 0 {
		return nil, errors.New("a disk's rate limit cannot be negative")
	}
	return &device{Config: c, limiter: ratelimit.Limiter{BytesPerSecond: c.BytesPerSecond, OpsPerSecond: c.OpsPerSecond}}, nil
}

func (d *device) Describe() virtio.Description {
	features := uint64(featureSizeMax | featureSegMax | featureBlkSize)
	if d.ReadOnly {
		features |= featureRO
	} else {
		features |= featureFlush | featureDiscard
	}
	config := make([]byte, 48) // struct virtio_blk_config
	binary.LittleEndian.PutUint64(config[0:], uint64(d.Size/sectorSize))
	binary.LittleEndian.PutUint32(config[8:], maxSegment)
	binary.LittleEndian.PutUint32(config[12:], queueSize-2) // seg_max: the header and status take two
	binary.LittleEndian.PutUint32(config[20:], uint32(d.BlockSize))
	binary.LittleEndian.PutUint32(config[36:], maxDiscardSectors)
	binary.LittleEndian.PutUint32(config[40:], 1) // max_discard_seg
	binary.LittleEndian.PutUint32(config[44:], uint32(d.BlockSize/sectorSize))
	return virtio.Description{ID: deviceID, Features: features, QueueSizes: []uint16{queueSize}, Config: config}
}

func (d *device) Attach(link *virtio.Link) {
	d.link = link
	d.wake = func() { link.Kick(0) }
}

func (d *device) Reset() { d.setHeld(false) }

func (d *device) setHeld(held bool) {
	if d.retry != nil {
		d.retry.Stop()
	}
	d.retry = nil
	if held {
		d.retry = time.AfterFunc(holdTime, d.wake)
	}
	if held != d.held && d.Held != nil {
		d.Held(held)
	}
	d.held = held
}

func (d *device) Notify(int) error {
	q := d.link.Queue(0)
	for moved := 0; d.limiter.Admit(d.wake); {
		if moved >= turnBytes {
			d.wake()
			break
		}
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		var header [headerSize]byte
		room := chain.Writable.Len()
		if !chain.Readable.Take(header[:]) || room == 0 {
			return fmt.Errorf("%w: block request without a header or status", virtio.ErrMalformed)
		}
		last := chain.Writable[len(chain.Writable)-1]
		chain.Writable.Truncate(room - 1)
		size := min(chain.Readable.Len()+room-1, maxTransfer)
		d.limiter.Charge(1, size)
		moved += size
		kind := binary.LittleEndian.Uint32(header[:])
		if kind == typeFlush || kind == typeDiscard || kind == typeOut && d.writesThrough() {
			moved = turnBytes // these can be slow whatever their size
		}

		status, written := d.serve(kind, binary.LittleEndian.Uint64(header[8:]), chain)
		d.setHeld(status == statusHeld)
		if d.held {
			q.Unpop(1)
			break
		}
		last[len(last)-1] = status
		// The length counts from the first byte, so the status after a gap is left out.
		if written == room-1 {
			written++
		}
		q.Push(chain.Head, written)
	}
	return nil
}

// writesThrough reports whether the driver, having no flush, takes each write to be durable.
func (d *device) writesThrough() bool { return d.link.Features()&featureFlush == 0 }

func (d *device) serve(kind uint32, sector uint64, chain *virtio.Chain) (status byte, written int) {
	switch kind {
	case typeIn:
		n := chain.Writable.Len()
		offset, ok := d.locate(sector, int64(n))
		if !ok || n > maxTransfer || !d.worked("read", d.Disk.ReadAt(chain.Writable, offset)) {
			return statusIOErr, 0
		}
		return statusOK, n
	case typeOut:
		n := chain.Readable.Len()
		offset, ok := d.locate(sector, int64(n))
		if !ok || n > maxTransfer || d.ReadOnly {
			return statusIOErr, 0
		}
		status = d.stored("write", d.Disk.WriteAt(chain.Readable, offset))
		if status != statusOK || !d.writesThrough() {
			return status, 0
		}
		return d.stored("flush", d.Disk.Flush()), 0
	case typeFlush:
		if d.ReadOnly {
			return statusOK, 0
		}
		return d.stored("flush", d.Disk.Flush()), 0
	case typeDiscard:
		return d.discard(chain.Readable), 0
	}
	return statusUnsupp, 0
}

func (d *device) discard(request virtio.Buffers) byte {
	var segment [discardSize]byte
	if request.Len() != discardSize || !request.Take(segment[:]) {
		return statusIOErr
	}
	if flags := binary.LittleEndian.Uint32(segment[12:]); flags != 0 {
		return statusUnsupp
	}
	sectors := int64(binary.LittleEndian.Uint32(segment[8:]))
	offset, ok := d.locate(binary.LittleEndian.Uint64(segment[:]), sectors*sectorSize)
	ok = ok && !d.ReadOnly && sectors > 0 && sectors <= maxDiscardSectors
	return statusOf(ok && d.worked("discard", d.Disk.Discard(offset, sectors*sectorSize)))
}

// locate returns the offset of sector, if length bytes there are whole blocks of the disk.
func (d *device) locate(sector uint64, length int64) (int64, bool) {
	if sector > uint64(d.Size/sectorSize) {
		return 0, false
	}
	offset, block := int64(sector)*sectorSize, int64(d.BlockSize)
	return offset, length <= d.Size-offset && offset%block == 0 && length%block == 0
}

// worked reports the host's error, of which the driver learns only that there was one.
func (d *device) worked(action string, err error) bool {
	if err != nil {
		d.link.Report(fmt.Errorf("%s: %w", action, err))
	}
	return err == nil
}

func (d *device) stored(action string, err error) byte {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return statusHeld
	}
	return statusOf(d.worked(action, err))
}

func statusOf(ok bool) byte {
	if ok {
		return statusOK
	}
	return statusIOErr
}
