// Package driver plays a guest in tests of virtio devices. It shares no
// constants with them: its own come from the virtio 1.2 specification.
//
// Like Linux, it notifies a device only when the device asks for that, and looks
// at a used ring only after an interrupt, so a lost wake-up fails a test.
package driver

import (
	"encoding/binary"
	"errors"
	"math/bits"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio"
)

// Registers, from section 4.2.2.
const (
	RegMagic             = 0x00
	RegVersion           = 0x04
	RegDeviceID          = 0x08
	RegDeviceFeatures    = 0x10
	RegDeviceFeaturesSel = 0x14
	RegDriverFeatures    = 0x20
	RegDriverFeaturesSel = 0x24
	RegQueueSel          = 0x30
	RegQueueNumMax       = 0x34
	RegQueueNum          = 0x38
	RegQueueReady        = 0x44
	RegQueueNotify       = 0x50
	RegInterruptStatus   = 0x60
	RegInterruptAck      = 0x64
	RegStatus            = 0x70
	RegQueueDesc         = 0x80
	RegQueueDriver       = 0x90
	RegQueueDevice       = 0xa0
	RegSHMLen            = 0xb0
	RegConfig            = 0x100
)

// Status and feature bits, from sections 2.1 and 6.
const (
	StatusFound      = 1 | 2 // ACKNOWLEDGE and DRIVER
	StatusDriverOK   = 4
	StatusFeaturesOK = 8
	StatusNeedsReset = 64

	FeatureIndirect = 1 << 28
	FeatureEventIdx = 1 << 29
	FeatureVersion1 = 1 << 32
)

// The rings are in RAM at address 0, and the buffers in RAM above a hole.
const (
	LowSize  = 64 << 10
	HighAddr = 1 << 32
	HighSize = 128 << 20

	ringSpace = 8 << 10
)

// T is a *testing.T, a *testing.B or a *rapid.T.
type T interface {
	require.TestingT
	Cleanup(func())
	Helper()
}

// Options say how a driver differs from one that takes all it is offered.
type Options struct {
	// Decline holds feature bits to leave out.
	Decline uint64
	// QueueSize, unless zero, caps the size of each queue.
	QueueSize int
}

// Driver is a guest with one device. Unless Background is called, the device
// runs only inside Settle, so a test sees it at rest.
type Driver struct {
	T         T
	Loop      *virtio.Loop
	Transport *virtio.MMIO
	Memory    *virtio.Memory
	Features  uint64
	Queues    []*Queue
	// Interrupts counts those that the driver has handled.
	Interrupts int

	next virtio.Addr
	free [32][]virtio.Addr // by the logarithm of the size
}

// New plugs in a device and leaves it alone.
func New(t T, device virtio.Device) *Driver {
	// Outside Go's heap, as in a VMM. The race detector cannot follow the rings' protocol.
	ram, err := unix.Mmap(-1, 0, LowSize+HighSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(ram)) })
	d := &Driver{T: t, next: HighAddr}
	d.Memory = virtio.NewMemory(virtio.Region{Data: ram[:LowSize]}, virtio.Region{Addr: HighAddr, Data: ram[LowSize:]})
	d.Plug(device)
	return d
}

// Boot plugs in a device and starts it.
func Boot(t T, device virtio.Device, o Options) *Driver {
	d := New(t, device)
	d.Start(o)
	return d
}

// Plug closes the transport, if there is one, and puts device on a new one.
func (d *Driver) Plug(device virtio.Device) {
	if d.Transport != nil {
		require.NoError(d.T, errors.Join(d.Transport.Close(), d.Loop.Close()))
	}
	loop, err := virtio.NewLoop()
	require.NoError(d.T, err)
	transport, err := virtio.NewMMIO(loop, d.Memory, device)
	require.NoError(d.T, err)
	d.T.Cleanup(func() { require.NoError(d.T, errors.Join(transport.Close(), loop.Close())) })
	d.Loop, d.Transport = loop, transport
}

// Migrate moves the guest to a new device by way of a saved state. Pending
// notifications and interrupts stay behind.
func (d *Driver) Migrate(device virtio.Device) {
	state := d.Transport.Save()
	d.Plug(device)
	require.NoError(d.T, d.Transport.Restore(state))
}

// Get reads a register.
func (d *Driver) Get(register uint64) uint32 {
	var b [4]byte
	d.Transport.Read(register, b[:])
	return binary.LittleEndian.Uint32(b[:])
}

// Set writes a register.
func (d *Driver) Set(register uint64, value uint32) {
	d.Transport.Write(register, binary.LittleEndian.AppendUint32(nil, value))
}

// Set64 writes a pair of registers.
func (d *Driver) Set64(register uint64, value virtio.Addr) {
	d.Set(register, uint32(value))
	d.Set(register+4, uint32(value>>32))
}

// Offered returns the device's features.
func (d *Driver) Offered() (features uint64) {
	for half := range uint32(2) {
		d.Set(RegDeviceFeaturesSel, half)
		features |= uint64(d.Get(RegDeviceFeatures)) << (32 * half)
	}
	return features
}

// Negotiate resets the device and reports whether it agrees to features.
func (d *Driver) Negotiate(features uint64) bool {
	d.Set(RegStatus, 0)
	d.Set(RegStatus, StatusFound)
	for half := range uint32(2) {
		d.Set(RegDriverFeaturesSel, half)
		d.Set(RegDriverFeatures, uint32(features>>(32*half)))
	}
	d.Set(RegStatus, StatusFound|StatusFeaturesOK)
	d.Features = features
	return d.Get(RegStatus)&StatusFeaturesOK != 0
}

// Prepare resets the device and does all of its set-up but the last step.
func (d *Driver) Prepare(o Options) {
	require.True(d.T, d.Negotiate(d.Offered()&^o.Decline))
	clear(d.Bytes(0, LowSize))
	d.Queues, d.next, d.free = nil, HighAddr, [32][]virtio.Addr{}
	for index := uint32(0); ; index++ {
		d.Set(RegQueueSel, index)
		size := int(d.Get(RegQueueNumMax))
		if size == 0 {
			return
		}
		if o.QueueSize != 0 {
			size = min(size, o.QueueSize)
		}
		q := newQueue(d, index, size)
		d.Set(RegQueueNum, uint32(size))
		d.Set64(RegQueueDesc, q.Desc)
		d.Set64(RegQueueDriver, q.Avail)
		d.Set64(RegQueueDevice, q.Used)
		d.Set(RegQueueReady, 1)
		d.Queues = append(d.Queues, q)
	}
}

// Ready is the last step of set-up.
func (d *Driver) Ready() { d.Set(RegStatus, StatusFound|StatusFeaturesOK|StatusDriverOK) }

// Start resets the device and sets it up.
func (d *Driver) Start(o Options) {
	d.Prepare(o)
	d.Ready()
	d.Settle()
	require.NoError(d.T, d.Transport.Err())
}

// Settle runs the device until it has nothing to do, and then handles any
// interrupt. A device that never rests fails the test.
func (d *Driver) Settle() {
	for rounds := 0; d.Step(); rounds++ {
		if rounds == 10000 {
			require.FailNow(d.T, "the device never rests")
		}
	}
}

// Step gives the device one round, and reports whether it had anything to do.
func (d *Driver) Step() bool {
	busy, err := d.Loop.Step()
	if err != nil {
		require.NoError(d.T, err)
	}
	d.handleInterrupt()
	return busy
}

// Background runs the device on its own goroutine until the test ends. Use
// Wait in place of Settle from then on.
func (d *Driver) Background() {
	loop, done := d.Loop, make(chan error)
	go func() { done <- loop.Run() }()
	d.T.Cleanup(func() {
		loop.Stop()
		require.NoError(d.T, <-done)
	})
}

// Wait blocks until an interrupt, and handles it.
func (d *Driver) Wait() {
	for !d.handleInterrupt() {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(d.Transport.InterruptFD()), Events: unix.POLLIN}}, 60_000)
		if !errors.Is(err, unix.EINTR) && n != 1 {
			require.FailNow(d.T, "no interrupt came", "poll: %v; device: %v", err, d.Transport.Err())
		}
	}
}

func (d *Driver) handleInterrupt() bool {
	var count [8]byte
	if _, err := unix.Read(d.Transport.InterruptFD(), count[:]); err != nil {
		return false
	}
	d.Interrupts++
	status := d.Get(RegInterruptStatus)
	d.Set(RegInterruptAck, status)
	for _, q := range d.Queues {
		q.awake = q.awake || status&1 != 0
	}
	return true
}

// RequireFailure settles the device, which must then have failed with cause.
func (d *Driver) RequireFailure(cause error) {
	d.T.Helper()
	d.Settle()
	require.ErrorIs(d.T, d.Transport.Err(), cause)
	require.NotZero(d.T, d.Get(RegStatus)&StatusNeedsReset)
}

// Bytes returns guest memory.
func (d *Driver) Bytes(addr virtio.Addr, n int) []byte {
	b, err := d.Memory.Slice(addr, uint32(n))
	if err != nil {
		require.NoError(d.T, err)
	}
	return b
}

func sizeClass(n int) int { return bits.Len(uint(max(n, 16) - 1)) }

// Alloc returns the address of n bytes that nothing else uses.
func (d *Driver) Alloc(n int) (addr virtio.Addr) {
	class := sizeClass(n)
	if last := len(d.free[class]) - 1; last >= 0 {
		addr, d.free[class] = d.free[class][last], d.free[class][:last]
		return addr
	}
	addr = d.next
	d.next += 1<<class + 16 // a gap, so that a device that overruns a buffer misses the next
	return addr
}

func (d *Driver) release(addr virtio.Addr, n int) {
	d.free[sizeClass(n)] = append(d.free[sizeClass(n)], addr)
}
