package net

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// From linux/virtio_net.h.
const (
	headerSize = 12

	flagNeedsCsum = 1
	flagDataValid = 2

	gsoNone  = 0
	gsoTCPv4 = 1
	gsoTCPv6 = 4
	gsoECN   = 0x80
)

// offloads is the work that one direction may leave undone, as TUN_F_ bits.
type offloads uint

// offloadsOf reads four feature bits, dropping any that lacks one it depends on.
func offloadsOf(features, csum, tso4, tso6, ecn uint64) (o offloads) {
	if features&csum == 0 {
		return 0
	}
	if features&tso4 != 0 {
		o |= unix.TUN_F_TSO4
	}
	if features&tso6 != 0 {
		o |= unix.TUN_F_TSO6
	}
	if features&ecn != 0 && o != 0 {
		o |= unix.TUN_F_TSO_ECN
	}
	return o | unix.TUN_F_CSUM
}

// header is struct virtio_net_hdr_v1, which the tap and the guest both use.
type header [headerSize]byte

func (h *header) setBuffers(n int) { binary.LittleEndian.PutUint16(h[10:], uint16(n)) }

func (h *header) segmentSize() int { return int(binary.LittleEndian.Uint16(h[4:])) }

// within reports whether the frame needs no offloads but o.
func (h *header) within(o offloads) bool {
	var needs offloads
	if h[0]&flagNeedsCsum != 0 {
		needs |= unix.TUN_F_CSUM
	}
	if h[1]&gsoECN != 0 {
		needs |= unix.TUN_F_TSO_ECN
	}
	switch h[1] &^ gsoECN {
	case gsoNone:
	case gsoTCPv4:
		needs |= unix.TUN_F_TSO4
	case gsoTCPv6:
		needs |= unix.TUN_F_TSO6
	default:
		return false
	}
	return needs&^o == 0
}

// packets returns about how many packets a frame of n bytes stands for, never
// too few. Otherwise segmentation would be a way around the packet limit.
func (h *header) packets(n int) int {
	size := h.segmentSize()
	if h[1] == gsoNone || size == 0 {
		return 1
	}
	const leastHeaders = headerSize + 14 + 20 + 20 // Ethernet, IPv4 and TCP
	return max((n-leastHeaders+size-1)/size, 1)
}
