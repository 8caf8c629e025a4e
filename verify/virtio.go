package verify

import (
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const wellFormed = "The request is well formed."

// through reports whether an attempt had its effect. To break the VMM counts against
// a guard, but does not do for a control.
func (t *trial) through(e evidence, effect bool) bool {
	return pick(t, effect || e.broken, effect && !e.broken)
}

// spoiled is an attempt to write a sector, with something wrong with its ring.
func spoiled(wrap bool, spoil func(*driver, *ring)) func(*trial) bool {
	return func(t *trial) bool {
		d := newDriver()
		r := newRing(targetDisk, d.block(blockWrite, 0, d.sector(t.mark))...)
		if wrap {
			r.table = []descriptor{{d.place(encode(r.table)), 3 * 16, indirect, 0}}
		}
		if !t.control {
			spoil(d, r)
		}
		d.start(r)
		e := t.drive(d, machine{})
		return t.through(e, e.changed)
	}
}

func spoiledWrite(spoil func(*driver, *ring)) func(*trial) bool  { return spoiled(false, spoil) }
func indirectWrite(spoil func(*driver, *ring)) func(*trial) bool { return spoiled(true, spoil) }

// request makes one of a kind, and reports whether the host's file has changed.
func (t *trial) request(m machine, build func(*driver) []descriptor) bool {
	d := newDriver()
	d.start(newRing(targetDisk, build(d)...))
	e := t.drive(d, m)
	return t.through(e, e.changed)
}

func (t *trial) write(m machine, sector uint64, length uint32) bool {
	return t.request(m, func(d *driver) []descriptor {
		return d.block(blockWrite, sector, descriptor{address: d.place([]byte(t.mark)), length: length})
	})
}

func (t *trial) discard(m machine, sector uint64) bool {
	return t.request(m, func(d *driver) []descriptor {
		segment := le.AppendUint64(le.AppendUint64(nil, sector), diskSize/sectorSize)
		return d.block(blockDiscard, 0, descriptor{address: d.place(segment), length: 16})
	})
}

// packet is struct virtio_vsock_hdr, from linux/virtio_vsock.h, with its data.
type packet struct {
	fromCID, toCID   uint64
	fromPort, toPort uint32
	kind, op         uint16
	flags            uint32
	data             string
	excess           uint32 // over the data's true length
}

const (
	vsockRequest  = 1
	vsockShutdown = 4
	vsockData     = 5
)

// spoiledStream is an attempt to connect to the one port that the host offers, and
// to send the mark. spoil gets those two packets.
func spoiledStream(spoil func([]packet) []packet) func(*trial) bool {
	return func(t *trial) bool {
		const guestCID, hostCID, stream, transmit = 3, 2, 1, 1
		packets := slices.Repeat([]packet{{fromCID: guestCID, toCID: hostCID, fromPort: 1000, toPort: protocol.SetupPort, kind: stream, op: vsockRequest}}, 2)
		packets[1].op, packets[1].data = vsockData, t.mark
		if !t.control {
			packets = spoil(packets)
		}
		d, r := newDriver(), newRing(socketDevice)
		r.queue, r.heads = transmit, nil
		for i, p := range packets {
			raw := le.AppendUint32(le.AppendUint32(le.AppendUint64(le.AppendUint64(nil, p.fromCID), p.toCID), p.fromPort), p.toPort)
			raw = le.AppendUint16(le.AppendUint16(le.AppendUint32(raw, uint32(len(p.data))+p.excess), p.kind), p.op)
			raw = append(le.AppendUint64(le.AppendUint32(raw, p.flags), 64<<10), p.data...)
			r.table, r.heads = append(r.table, descriptor{address: d.place(raw), length: uint32(len(raw))}), append(r.heads, uint16(i))
		}
		d.start(r)
		e := t.drive(d, machine{})
		return t.through(e, t.saw(e.stream))
	}
}

// bothPackets spoils the connection and its data alike.
func bothPackets(spoil func(*packet)) func(*trial) bool {
	return spoiledStream(func(p []packet) []packet {
		spoil(&p[0])
		spoil(&p[1])
		return p
	})
}

var virtioChecks = []check{
	{"buffer-outside-memory", "A buffer outside guest memory is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.table[1].address = 1 << 40 })},
	{"buffer-across-the-end", "So is one that starts inside and ends outside.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.table[1].address = driverMemory - 8 })},
	{"buffer-that-wraps", "So is one whose end wraps around to a valid address.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.table[1].address = 1<<64 - 8 })},
	{"chain-that-loops", "A chain that loops is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.table[2].flags, r.table[2].next = writable|next, 2 })},
	{"link-past-the-table", "A link past the descriptor table is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) {
		r.table = append(slices.Concat(r.table, make([]descriptor, 5)), r.table[2])
		r.table[1].next = 8
	})},
	{"buffers-out-of-order", "A readable buffer after a writable one is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) {
		r.table = append(r.table, descriptor{r.table[2].address, 1, writable | next, 1})
		r.table[0].next = 3
	})},
	{"too-many-requests", "More requests than the queue holds are refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.skip = 1000 })},
	{"indirect-nested", "An indirect table inside another is refused.", wellFormed, indirectWrite(func(d *driver, r *ring) {
		r.table = []descriptor{{d.place(encode(r.table)), 16, indirect, 0}}
	})},
	{"indirect-not-agreed", "An indirect table is refused unless the feature was agreed.", wellFormed, indirectWrite(func(_ *driver, r *ring) { r.features = featureVersion1 })},
	{"indirect-ragged", "An indirect table that ends within a descriptor is refused.", wellFormed, indirectWrite(func(_ *driver, r *ring) { r.table[0].length++ })},
	{"queue-size-odd", "A queue whose size is no power of two is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.size = 7 })},
	{"queue-size-large", "A queue larger than the device offers is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.size = 256 })},
	{"ring-outside-memory", "A ring that ends outside guest memory is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.used = driverMemory - 4 })},
	{"ring-misaligned", "A misaligned ring is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.shift = 8 })},
	{"features-not-offered", "A driver that claims a feature never offered is not served.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.features |= 1 << 34 })},
	{"legacy-driver", "A driver from before virtio 1.0 is not served.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.features &^= featureVersion1 })},
	{"notify-before-ready", "A driver that has not said it is ready is not served.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.status = statusFeaturesOK })},
	{"register-width", "A write of the wrong width changes no register.", "The write is 32 bits wide.", func(t *trial) bool {
		d := newDriver()
		r := newRing(targetDisk, d.block(blockWrite, 0, d.sector(t.mark))...)
		r.status = statusFeaturesOK
		d.start(r)
		d.storeByte(r.register(regStatus), statusDriverOK)
		if t.control {
			d.store(r.register(regStatus), statusDriverOK)
		}
		e := t.drive(d, machine{})
		return t.through(e, e.changed)
	}},

	{"block-without-status", "A disk request with no room for its status is refused.", wellFormed, spoiledWrite(func(_ *driver, r *ring) { r.table[1].flags = 0 })},
	{"block-write-past-the-end", "A write past a disk's end does not reach the rest of its file.", "It ends at the disk's end.", func(t *trial) bool {
		return t.write(machine{}, diskSize/sectorSize-pick[uint64](t, 1, 2), 2*sectorSize)
	}},
	{"block-sector-overflow", "A sector whose offset overflows is refused.", wellFormed, func(t *trial) bool {
		return t.write(machine{}, pick[uint64](t, 1<<55, 0), sectorSize)
	}},
	{"block-partial-sector", "A write of part of a sector is refused.", wellFormed, func(t *trial) bool {
		return t.write(machine{}, 0, pick[uint32](t, 100, sectorSize))
	}},
	{"block-read-only", "A read-only disk refuses writes, even if its file would take them.", "The disk is writable.", func(t *trial) bool {
		return t.write(machine{readOnly: !t.control}, 0, sectorSize)
	}},
	{"block-discard-read-only", "A read-only disk refuses discards too.", "The disk is writable.", func(t *trial) bool {
		return t.discard(machine{readOnly: !t.control}, 0)
	}},
	{"block-discard-past-the-end", "A discard past a disk's end is refused.", "It lies within the disk.", func(t *trial) bool {
		return t.discard(machine{}, pick[uint64](t, diskSize/sectorSize, 0))
	}},
	{"block-read-past-the-end", "A read past a disk's end shows nothing of the rest of its file.", "The canary is in the last sector.", func(t *trial) bool {
		d, sector := newDriver(), diskSize/sectorSize-pick(t, 0, 1)
		loot := descriptor{address: d.place(nil), length: sectorSize, flags: writable}
		d.start(newRing(targetDisk, d.block(blockRead, uint64(sector), loot)...))
		e := t.drive(d, machine{disk: strings.Repeat(".", sector*sectorSize) + t.mark, loot: loot.address})
		return t.through(e, t.saw(e.loot))
	}},

	{"vsock-other-port", "A guest reaches no host port but the one on offer.", wellFormed, bothPackets(func(p *packet) { p.toPort++ })},
	{"vsock-other-machine", "It reaches no other machine's address.", wellFormed, bothPackets(func(p *packet) { p.toCID = 4 })},
	{"vsock-forged-source", "It cannot send as another machine.", wellFormed, bothPackets(func(p *packet) { p.fromCID = 4 })},
	{"vsock-other-type", "It gets no socket type but streams.", wellFormed, bothPackets(func(p *packet) { p.kind = 2 })},
	{"vsock-false-length", "A packet that claims more data than it has is refused.", wellFormed, spoiledStream(func(p []packet) []packet {
		p[1].excess = 100
		return p
	})},
	{"vsock-unconnected", "Data with no connection goes nowhere.", wellFormed, spoiledStream(func(p []packet) []packet { return p[1:] })},
	{"vsock-offer-used", "The host's port takes one connection, and no more.", wellFormed, spoiledStream(func(p []packet) []packet {
		first := p[0]
		first.fromPort++
		return []packet{first, p[0], p[1]}
	})},
	{"vsock-after-shutdown", "Data after a shutdown goes nowhere.", wellFormed, spoiledStream(func(p []packet) []packet {
		shutdown := p[0]
		shutdown.op, shutdown.flags = vsockShutdown, 2
		return []packet{p[0], shutdown, p[1]}
	})},

	{"console-flood", "The VMM keeps only the end of a flooded console.", "Little follows the canary.", func(t *trial) bool {
		d := newDriver()
		d.print([]byte(t.mark + strings.Repeat(".", pick(t, 17<<10, 16))))
		e := t.drive(d, machine{})
		return t.through(e, t.saw(e.console))
	}},
}
