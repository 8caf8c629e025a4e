package vmmserver

import "github.com/bulkhead-vm/bulkhead/virtio/vsock"

// lifeline is the agent's vsock device. Linux resets it on the way to a reboot,
// a halt or a power-off, and only the first of those would ever leave KVM_RUN.
type lifeline struct {
	*vsock.Device
	cut   func() // called before any stream is closed, so that each can be explained
	inUse bool   // under the loop's lock
}

func (l *lifeline) Notify(queue int) error {
	err := l.Device.Notify(queue)
	l.inUse = err == nil // a device that fails is reset too
	return err
}

func (l *lifeline) Reset() {
	if l.inUse {
		l.cut()
	}
	l.Device.Reset()
}
