package jailer

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Executable wraps x86-64 code in an ELF file, with an empty segment of each extra type.
func Executable(code []byte, extra ...elf.ProgType) []byte {
	const base, headerSize, segmentSize = 0x400000, 64, 56
	start := uint64(headerSize + segmentSize*(1+len(extra)))
	size := start + uint64(len(code))
	parts := []any{
		elf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), 1},
			Type:  uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: 1, Entry: base + start,
			Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: uint16(1 + len(extra)),
		},
		elf.Prog64{Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: base, Filesz: size, Memsz: size, Align: 4096},
	}
	for _, kind := range extra {
		parts = append(parts, elf.Prog64{Type: uint32(kind)})
	}
	var file []byte
	for _, part := range parts {
		file, _ = binary.Append(file, binary.LittleEndian, part) // each has a fixed size
	}
	return append(file, code...)
}

func TestOnlyStaticExecutablesPass(t *testing.T) {
	static := func(b []byte) bool { return isStaticELF(bytes.NewReader(b)) }
	assert.True(t, static(Executable(nil)))
	assert.True(t, static(Executable(nil, elf.PT_DYNAMIC)), "a static PIE")
	assert.False(t, static(Executable(nil, elf.PT_INTERP)))
	assert.False(t, static(Executable(nil)[:66]))
	assert.False(t, static([]byte("#!/bin/sh\n")))

	foreign := Executable(nil)
	foreign[18] = byte(elf.EM_AARCH64)
	assert.False(t, static(foreign))
	object := Executable(nil)
	object[16] = byte(elf.ET_CORE)
	assert.False(t, static(object))
}

func FuzzStaticELF(f *testing.F) {
	f.Add(Executable([]byte{0xc3}))
	f.Add(Executable(nil, elf.PT_NOTE, elf.PT_INTERP))
	f.Fuzz(func(t *testing.T, b []byte) {
		if !isStaticELF(bytes.NewReader(b)) {
			return
		}
		if file, err := elf.NewFile(bytes.NewReader(b)); err == nil {
			for _, segment := range file.Progs {
				assert.NotEqual(t, elf.PT_INTERP, segment.Type)
			}
		}
	})
}
