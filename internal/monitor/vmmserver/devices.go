package vmmserver

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/balloon"
	"github.com/bulkhead-vm/bulkhead/virtio/blk"
	"github.com/bulkhead-vm/bulkhead/virtio/net"
	"github.com/bulkhead-vm/bulkhead/virtio/rng"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// The agent's disk and the root have lane 0, and each other disk the next.
const (
	fast         = -1
	writableLane = 1
)

// devices lists them in an order that saved guests depend on.
func (s *server) devices() (devices []vmm.Device, err error) {
	c := &s.config
	if len(c.Disks) < 2 || len(c.Disks) != len(s.files[control.Disks]) || len(c.RootDeltas) != len(s.files[control.RootDeltas]) ||
		len(s.files[control.Tap]) > 0 && len(c.MAC) != 6 {
		return nil, errors.New("the machine does not match its files")
	}
	chain, err := layer.OpenChain(c.Disk, s.files[control.DiskLayers])
	if err != nil {
		return nil, err
	}
	s.disk = layer.NewDisk(chain, s.files.One(control.Top))
	add := func(name string, device virtio.Device, lane int) {
		s.names = append(s.names, name)
		devices = append(devices, vmm.Device{Device: device, Slow: lane != fast, Lane: lane, Failed: s.ringAlarm})
	}
	var disks []blk.Config
	for i, d := range c.Disks {
		disks = append(disks, blk.Config{Disk: blk.File(s.wrap(s.files[control.Disks][i])), Size: d.Size, ReadOnly: !d.Writable})
	}
	disks[0].Disk = &sharedDisk{disks[0].Disk, s.machine, layer.NewStack(s.files[control.Disks][0], disks[0].Size)}
	root, err := s.stackRoot()
	if err != nil {
		return nil, err
	}
	disks[1].Disk, disks[1].Size = &sharedDisk{disks[1].Disk, s.machine, root}, root.Size
	for i, config := range slices.Insert(disks, 2, blk.Config{Disk: s.disk, Size: c.Disk, BlockSize: layer.BlockSize}) {
		config.BytesPerSecond, config.OpsPerSecond = c.DiskBytes, c.DiskOps
		config.Held = func(held bool) {
			s.held[i].Store(held)
			s.ringAlarm()
		}
		device, err := blk.New(config)
		if err != nil {
			return nil, err
		}
		add(diskName(i), device, max(i-1, 0))
	}
	s.vsock = vsock.New()
	add("vsock", &lifeline{Device: s.vsock, cut: func() { s.end(vmm.ErrReset) }}, fast)
	add("entropy", rng.New(), fast)
	add("balloon", balloon.New(func(free []byte) { s.machine.Release(free) }), writableLane)
	for _, tap := range s.files[control.Tap] {
		device, err := net.New(net.Config{Tap: s.wrap(tap), MAC: [6]byte(c.MAC), BytesPerSecond: c.NetworkBytes, PacketsPerSecond: c.NetworkPackets})
		if err != nil {
			return nil, err
		}
		add("network", device, fast)
	}
	return devices, nil
}

// sharedDisk is only ever read, and is mapped into the guest where it can be.
type sharedDisk struct {
	blk.Disk
	machine *vmm.Machine
	stack   *layer.Stack
}

func (d *sharedDisk) ReadAt(buffers [][]byte, offset int64) error {
	for i, b := range buffers {
		for len(b) > 0 {
			file, at, n := d.stack.Locate(offset, int64(len(b)))
			if at == layer.Erased || !d.machine.Share(b[:n], file, at) {
				return d.stack.Read(append([][]byte{b}, buffers[i+1:]...), offset)
			}
			b, offset = b[n:], offset+n
		}
	}
	return nil
}

// stackRoot lays the root's deltas over it.
func (s *server) stackRoot() (stack *layer.Stack, err error) {
	stack = layer.NewStack(s.files[control.Disks][1], s.config.Disks[1].Size)
	for i, length := range s.config.RootDeltas {
		if stack, err = stack.With(s.files[control.RootDeltas][i], length); err != nil {
			return nil, err
		}
	}
	return stack, nil
}

// takeMarks follows each new top.
func (s *server) takeMarks(files control.Files) {
	control.CloseAll(s.marks)
	s.marks = files.Take(control.Marks)
	for _, fd := range s.marks {
		s.disk.KeepMarks(fd)
	}
}

// wrap makes a file that stays open for good.
func (s *server) wrap(fd int) *os.File {
	f := os.NewFile(uintptr(fd), "")
	s.wrapped = append(s.wrapped, f)
	return f
}

func diskName(i int) string {
	if fixed := [...]string{"agent", "root", "disk"}; i < len(fixed) {
		return fixed[i]
	}
	return "volume-" + strconv.Itoa(i-3)
}

func (s *server) describeDevices() (devices []control.Device) {
	for i, c := range s.machine.Devices() {
		d := control.Device{Name: s.names[i], Notifications: c.Notifications, Requests: c.Requests, Interrupts: c.Interrupts, Failures: c.Failures}
		d.Held = s.held[i].Load()
		if c.LastFailure != nil {
			d.LastFailure = fmt.Sprintf("%.200s", c.LastFailure) // so that all fit in a message
		}
		devices = append(devices, d)
	}
	return devices
}

// takeAlarm rings a new engine's alarm at once if a device has failed, or is held.
func (s *server) takeAlarm(files control.Files) {
	for _, fd := range files.Take(control.Alarm) {
		_ = s.alarm.Swap(os.NewFile(uintptr(fd), "alarm")).Close() // there may be no old one
		if s.loaded && slices.ContainsFunc(s.describeDevices(), func(d control.Device) bool { return d.Failures > 0 || d.Held }) {
			s.ringAlarm()
		}
	}
}

// ringAlarm never waits. If it fails, the engine is away or has yet to hear the last.
func (s *server) ringAlarm() {
	if alarm, err := s.alarm.Load().SyscallConn(); err == nil {
		_ = alarm.Control(func(fd uintptr) { _, _ = unix.Write(int(fd), []byte{0}) })
	}
}
