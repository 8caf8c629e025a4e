package driver

import "unsafe"

// A ring index must be read or written by one instruction, in program order.

//go:noinline
func load16(b []byte) uint16 { return *(*uint16)(unsafe.Pointer((*[2]byte)(b))) }

//go:noinline
func store16(b []byte, v uint16) { *(*uint16)(unsafe.Pointer((*[2]byte)(b))) = v }
