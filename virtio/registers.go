package virtio

import "encoding/binary"

// MMIOSize is the size of a transport's register window, and MMIONotify the
// offset of its QueueNotify register.
const (
	MMIOSize   = 0x1000
	MMIONotify = 0x50
)

// From linux/virtio_mmio.h.
const (
	regMagic            = 0x00
	regVersion          = 0x04
	regDeviceID         = 0x08
	regDeviceFeatures   = 0x10
	regDeviceFeatureSel = 0x14
	regDriverFeatures   = 0x20
	regDriverFeatureSel = 0x24
	regQueueSel         = 0x30
	regQueueNumMax      = 0x34
	regQueueNum         = 0x38
	regQueueReady       = 0x44
	regInterruptStatus  = 0x60
	regInterruptAck     = 0x64
	regStatus           = 0x70
	regQueueDesc        = 0x80
	regQueueAvail       = 0x90
	regQueueUsed        = 0xa0
	regSHMLen           = 0xb0
	regSHMBase          = 0xb8
	regConfig           = 0x100

	mmioMagic   = 0x74726976 // "virt"
	mmioVersion = 2
)

// Read answers the guest's read at offset in the register window. What is not
// a register reads as zero.
func (t *MMIO) Read(offset uint64, data []byte) {
	clear(data)
	switch {
	case offset >= regConfig:
		if at := offset - regConfig; at < uint64(len(t.desc.Config)) {
			copy(data, t.desc.Config[at:])
		}
	case len(data) != 4:
	case offset == regInterruptStatus:
		binary.LittleEndian.PutUint32(data, t.interrupts.Load())
	default:
		t.loop.mu.Lock()
		defer t.loop.mu.Unlock()
		binary.LittleEndian.PutUint32(data, t.readRegister(offset))
	}
}

func (t *MMIO) readRegister(offset uint64) uint32 {
	switch offset {
	case regMagic:
		return mmioMagic
	case regVersion:
		return mmioVersion
	case regDeviceID:
		return t.desc.ID
	case regDeviceFeatures:
		if sel := t.state.DeviceFeatureSel; sel < 2 {
			return uint32(t.desc.Features >> (32 * sel))
		}
	case regQueueNumMax:
		if t.selected() != nil {
			return uint32(t.desc.QueueSizes[t.state.QueueSel])
		}
	case regQueueReady:
		if q := t.selected(); q != nil && q.Ready {
			return 1
		}
	case regStatus:
		return t.state.Status
	case regSHMLen, regSHMLen + 4, regSHMBase, regSHMBase + 4:
		return 0xffffffff // no such shared memory region
	}
	return 0
}

func (t *MMIO) selected() *QueueState {
	if t.state.QueueSel >= uint32(len(t.state.Queues)) {
		return nil
	}
	return &t.state.Queues[t.state.QueueSel]
}

// Write takes the guest's write at offset in the register window. Writes that
// the protocol does not allow are ignored.
func (t *MMIO) Write(offset uint64, data []byte) {
	if len(data) != 4 {
		return
	}
	value := binary.LittleEndian.Uint32(data)
	switch offset {
	case regInterruptAck:
		t.interrupts.And(^value)
	case MMIONotify:
		if value < uint32(len(t.notifyFDs)) {
			t.kick(int(value))
		}
	default:
		t.loop.mu.Lock()
		defer t.loop.mu.Unlock()
		if !t.closed {
			t.writeRegister(offset, value)
		}
	}
}

func (t *MMIO) writeRegister(offset uint64, value uint32) {
	switch offset {
	case regDeviceFeatureSel:
		t.state.DeviceFeatureSel = value
	case regDriverFeatureSel:
		t.state.DriverFeatureSel = value
	case regDriverFeatures:
		if sel := t.state.DriverFeatureSel; sel < 2 && t.state.Status&statusFeaturesOK == 0 {
			setHalf(&t.state.DriverFeatures, sel == 1, value)
		}
	case regQueueSel:
		t.state.QueueSel = value
	case regStatus:
		t.writeStatus(value)
	default:
		switch q := t.selected(); {
		case q == nil:
		case t.state.Status&statusDriverOK == 0:
			writeQueueRegister(q, offset, value)
		case offset == regQueueReady && value == 0:
			// The driver may free the rings now. Only a reset starts them again.
			q.Ready, t.queues[t.state.QueueSel] = false, nil
		}
	}
}

func writeQueueRegister(q *QueueState, offset uint64, value uint32) {
	switch high := offset&4 != 0; offset {
	case regQueueNum:
		q.Size = value
	case regQueueReady:
		q.Ready = value == 1
	case regQueueDesc, regQueueDesc + 4:
		setHalf(&q.Desc, high, value)
	case regQueueAvail, regQueueAvail + 4:
		setHalf(&q.Avail, high, value)
	case regQueueUsed, regQueueUsed + 4:
		setHalf(&q.Used, high, value)
	}
}

func setHalf[T ~uint64](word *T, high bool, value uint32) {
	if high {
		*word = *word&0xffffffff | T(value)<<32
	} else {
		*word = *word&^0xffffffff | T(value)
	}
}

func (t *MMIO) writeStatus(value uint32) {
	if value == 0 {
		t.reset()
		return
	}
	added := value & 0xff &^ t.state.Status &^ statusNeedsReset
	if !t.featuresAcceptable() {
		added &^= statusFeaturesOK
	}
	t.state.Status |= added
	if added&statusDriverOK != 0 && t.failure == nil {
		if err := t.start(); err != nil {
			t.fail(err)
		}
	}
}
