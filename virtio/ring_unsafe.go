package virtio

import "unsafe"

// The driver changes ring indices while the device reads them, so each access
// must be one 16-bit instruction. sync/atomic has none that narrow. Keeping
// these out of line stops the compiler from moving or repeating the access.

//go:noinline
func load16(b []byte) uint16 { return *(*uint16)(unsafe.Pointer((*[2]byte)(b))) }

//go:noinline
func store16(b []byte, v uint16) { *(*uint16)(unsafe.Pointer((*[2]byte)(b))) = v }
