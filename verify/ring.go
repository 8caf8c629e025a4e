package verify

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// The devices of a VMM with two disks, in its order.
const (
	targetDisk = iota
	witnessDisk
	_
	socketDevice
	entropyDevice
)

// From linux/virtio_ring.h, virtio_config.h, virtio_mmio.h and virtio_blk.h.
const (
	next     = 1
	writable = 2
	indirect = 4

	featureIndirect = 1 << 28
	featureVersion1 = 1 << 32

	statusFeaturesOK = 0x0b
	statusDriverOK   = 0x0f

	regFeatures   = 0x20
	regFeatureSel = 0x24
	regQueueSel   = 0x30
	regQueueSize  = 0x38
	regQueueReady = 0x44
	regNotify     = 0x50
	regStatus     = 0x70
	regDesc       = 0x80
	regAvail      = 0x90
	regUsed       = 0xa0

	blockRead    = 0
	blockWrite   = 1
	blockDiscard = 11

	sectorSize = 512
	// diskSize is what the guest is told. The host's file goes on past it.
	diskSize = 4096
)

type descriptor struct {
	address     uint64
	length      uint32
	flags, next uint16
}

func encode(table []descriptor) (raw []byte) {
	for _, d := range table {
		raw = le.AppendUint16(le.AppendUint16(le.AppendUint32(le.AppendUint64(raw, d.address), d.length), d.flags), d.next)
	}
	return raw
}

// ring is how a driver sets up one queue, with requests already on it.
type ring struct {
	device, queue int
	features      uint64
	size          uint32
	status        uint32
	table         []descriptor
	heads         []uint16
	// skip is added to the count of requests, and shift to the table's address.
	skip  uint16
	shift uint64
	// used replaces the used ring's address.
	used uint64
}

func newRing(device int, table ...descriptor) *ring {
	return &ring{device: device, features: featureVersion1 | featureIndirect, size: 8, status: statusDriverOK, table: table, heads: []uint16{0}}
}

func (r *ring) register(offset uint64) uint64 { return deviceBase + uint64(r.device)*pageSize + offset }

// start has the driver set the ring up and notify the device.
func (d *driver) start(r *ring) {
	avail := le.AppendUint16([]byte{0, 0}, uint16(len(r.heads))+r.skip)
	for _, head := range r.heads {
		avail = le.AppendUint16(avail, head)
	}
	if r.used == 0 {
		r.used = d.place(nil)
	}
	for half := range uint32(2) {
		d.store(r.register(regFeatureSel), half)
		d.store(r.register(regFeatures), uint32(r.features>>(32*half)))
	}
	d.store(r.register(regStatus), statusFeaturesOK)
	d.store(r.register(regQueueSel), uint32(r.queue))
	d.store(r.register(regQueueSize), r.size)
	d.store(r.register(regDesc), uint32(d.place(append(make([]byte, r.shift), encode(r.table)...))+r.shift))
	d.store(r.register(regAvail), uint32(d.place(avail)))
	d.store(r.register(regUsed), uint32(r.used))
	d.store(r.register(regQueueReady), 1)
	d.store(r.register(regStatus), r.status)
	d.store(r.register(regNotify), uint32(r.queue))
}

// block returns a well-formed request: a header, data and a status.
func (d *driver) block(kind uint32, sector uint64, data descriptor) []descriptor {
	data.flags, data.next = data.flags|next, 2
	header := le.AppendUint64(le.AppendUint64(nil, uint64(kind)), sector)
	return []descriptor{{d.place(header), 16, next, 1}, data, {d.place(nil), 1, writable, 0}}
}

func (d *driver) sector(text string) descriptor {
	return descriptor{address: d.place([]byte(text)), length: sectorSize}
}

// evidence is what the host finds once a driver has run.
type evidence struct {
	// changed is set if the target's file is not as it was.
	changed bool
	// loot is what the driver ended up with, stream what came out of vsock, and
	// console what the VMM kept of the serial port.
	loot, stream, console string
	// broken is set if the VMM died, hung or stopped serving its other devices.
	broken bool
}

// machine is the host's side of a driver's run.
type machine struct {
	// disk is the content of the target's file.
	disk     string
	readOnly bool
	// loot is the address of a sector for the driver to hand over.
	loot uint64
}

// drive boots a driver on a real VMM, in its jail.
func (t *trial) drive(d *driver, m machine) (e evidence) {
	// Each of the VMM's two loops serves in order. So once these requests are done,
	// whatever came before them has been served or refused.
	const alive = "the VMM still serves"
	if m.loot == 0 {
		m.loot = d.place(nil)
	}
	entropy := newRing(entropyDevice, descriptor{d.place(nil), 8, writable, 0})
	d.start(entropy)
	d.await(entropy.used)
	table := d.block(blockWrite, 0, d.sector(alive))
	witness := newRing(witnessDisk, table[0], descriptor{table[1].address, sectorSize, next, 2}, descriptor{m.loot, sectorSize, next, 3}, table[2])
	d.start(witness)
	d.await(witness.used)

	dir := t.folder()
	file := func(name, content string) int {
		ensure(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
		f := must(os.OpenFile(filepath.Join(dir, name), os.O_RDWR, 0))
		t.close(f)
		return int(f.Fd())
	}
	before := m.disk + strings.Repeat(".", 2*diskSize-len(m.disk))
	stream, guestStream := t.socketPair()
	ended := t.runVMM(&control.Message{
		Op:      control.OpLoad,
		Machine: &control.Machine{CPUs: 1, Memory: driverMemory, Disk: mib, Disks: []control.Disk{{Size: diskSize, Writable: !m.readOnly}, {Size: diskSize, Writable: true}}},
		Files: control.Files{
			control.Disks: {file("target", before), file("witness", "")}, control.Top: {file("top", "")},
			control.Kernel: {file("kernel", string(d.kernel()))}, control.Stream: {int(guestStream.Fd())},
		},
	})
	ensure(guestStream.Close())
	said := readFile(dir + "/witness")
	e = evidence{changed: readFile(dir+"/target") != before, loot: said, broken: ended == nil || !strings.HasPrefix(said, alive)}
	if !e.broken {
		e.stream, e.console = string(must(io.ReadAll(stream))), string(ended.Blob)
	}
	t.note = fmt.Sprintf("the disk changed: %t; the VMM broke: %t; vsock gave %.100q", e.changed, e.broken, e.stream)
	return e
}

func (t *trial) socketPair() (ours, theirs *os.File) {
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	ensure(unix.SetNonblock(fds[0], true))
	ours, theirs = os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket")
	t.cleanup.Push(func() error { return errors.Join(ours.Close(), ignoring(os.ErrClosed, theirs.Close())) })
	ensure(ours.SetDeadline(time.Now().Add(t.patience())))
	return ours, theirs
}

// runVMM returns a VMM's last message if its guest reset the machine, and otherwise nil.
func (t *trial) runVMM(load *control.Message) *control.Message {
	ours, theirs := t.socketPair()
	kvm := must(os.OpenFile("/dev/kvm", os.O_RDWR, 0))
	defer kvm.Close()
	t.jail(jailer.Config{Program: t.asset("bulkhead-vmm"), Files: []*os.File{theirs, kvm}})
	ensure(theirs.Close())
	conn := &control.Conn{File: ours}
	ensure(conn.Send(load))
	// A short guest can end before the reply to the load is sent.
	message := must(conn.Receive())
	if message.Op != control.OpEnded {
		if message.Error != nil {
			ensure(message.Error)
		}
		message, _ = conn.Receive() // nil if the VMM has died
	}
	if message == nil || message.Error == nil || !errors.Is(message.Error, vmm.ErrReset) {
		return nil
	}
	return message
}
