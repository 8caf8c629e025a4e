package vmm

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// kernelImage is an ELF file with code at 1 MiB, once change has had its way.
func kernelImage(code []byte, change func(*elf.Header64, *elf.Prog64)) []byte {
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Entry: 1 << 20, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	segment := elf.Prog64{Type: uint32(elf.PT_LOAD), Off: pageSize, Paddr: 1 << 20, Filesz: uint64(len(code)), Memsz: uint64(len(code))}
	if change != nil {
		change(&header, &segment)
	}
	image := make([]byte, pageSize)
	_, _ = binary.Encode(image, binary.LittleEndian, header)
	_, _ = binary.Encode(image[64:], binary.LittleEndian, segment)
	return append(image, code...)
}

func memoryFile(t *testing.T, content []byte) *os.File {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	f := os.NewFile(uintptr(fd), "test")
	t.Cleanup(func() { _ = f.Close() })
	_, err = f.Write(content)
	require.NoError(t, err)
	return f
}

func testMemory(t *testing.T, size int64) *memory {
	m, err := newMemory(size)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, m.Close()) })
	return m
}

func TestKernelIsMappedWhereItCanBe(t *testing.T) {
	code := bytes.Repeat([]byte("code."), 2000)
	for addr, mapped := range map[uint64][]layer.Extent{1 << 20: {{Start: 1 << 20, End: 1<<20 + 2*pageSize}}, 1<<20 + 8: nil} {
		m := testMemory(t, MinMemory)
		image := kernelImage(code, func(h *elf.Header64, s *elf.Prog64) { h.Entry, s.Paddr = addr+5, addr })
		entry, _, err := m.loadKernel(int(memoryFile(t, append(image, "symbols"...)).Fd()))
		require.NoError(t, err)
		assert.Equal(t, addr+5, entry)
		assert.Equal(t, slices.Concat([]byte{0}, code, []byte{0}), m.data[addr-1:][:len(code)+2])
		assert.Equal(t, mapped, m.unsaved.extents())
	}
}

func badKernels() map[string][]byte {
	code := make([]byte, 2*pageSize)
	all := map[string][]byte{"empty": nil, "truncated": kernelImage(code, nil)[:2*pageSize]}
	for name, change := range map[string]func(*elf.Header64, *elf.Prog64){
		"32 bits":           func(h *elf.Header64, _ *elf.Prog64) { h.Ident[4] = 1 },
		"for ARM":           func(h *elf.Header64, _ *elf.Prog64) { h.Machine = uint16(elf.EM_AARCH64) },
		"many segments":     func(h *elf.Header64, _ *elf.Prog64) { h.Phnum = maxSegments + 1 },
		"table far away":    func(h *elf.Header64, _ *elf.Prog64) { h.Phoff = 1 << 63 },
		"entry outside":     func(h *elf.Header64, _ *elf.Prog64) { h.Entry-- },
		"over boot data":    func(h *elf.Header64, s *elf.Prog64) { h.Entry, s.Paddr = 0, 0 },
		"larger than RAM":   func(_ *elf.Header64, s *elf.Prog64) { s.Memsz = MinMemory },
		"size that wraps":   func(_ *elf.Header64, s *elf.Prog64) { s.Memsz = ^uint64(0) },
		"offset that wraps": func(_ *elf.Header64, s *elf.Prog64) { s.Off = ^uint64(0) },
		"more than it maps": func(_ *elf.Header64, s *elf.Prog64) { s.Memsz = 1 },
	} {
		all[name] = kernelImage(code, change)
	}
	return all
}

func TestBadKernelsAreRefused(t *testing.T) {
	for name, image := range badKernels() {
		_, _, err := testMemory(t, MinMemory).loadKernel(int(memoryFile(t, image).Fd()))
		assert.ErrorIs(t, err, ErrKernel, name)
	}
}

func FuzzKernel(f *testing.F) {
	f.Add(kernelImage([]byte{0xf4}, func(_ *elf.Header64, s *elf.Prog64) { s.Off = 0 })[:120])
	f.Add(kernelImage(make([]byte, pageSize), nil))
	f.Fuzz(func(t *testing.T, image []byte) {
		m := testMemory(t, MinMemory)
		entry, _, err := m.loadKernel(int(memoryFile(t, image).Fd()))
		if err != nil {
			require.ErrorIs(t, err, ErrKernel)
			return
		}
		require.True(t, entry >= kernelFloor && entry < MinMemory)
		for at := 0; at < MinMemory; at += pageSize {
			// A page past the end of the file would fault here.
			require.True(t, layer.IsZero(m.data[at:][:pageSize]) || at >= kernelFloor)
		}
	})
}

func TestMPTableListsEveryCPUAndInterrupt(t *testing.T) {
	le := binary.LittleEndian
	sum := func(data []byte) (total byte) {
		for _, b := range data {
			total += b
		}
		return total
	}
	for _, cpus := range []int{1, 2, MaxCPUs} {
		ram := make([]byte, zeroPageAddr)
		writeMPTable(ram, cpus)
		require.Equal(t, "_MP_", string(ram[:4]))
		assert.Zero(t, sum(ram[:16]))
		table := ram[le.Uint32(ram[4:]):]
		require.Equal(t, "PCMP", string(table[:4]))
		table = table[:le.Uint16(table[4:])]
		assert.Zero(t, sum(table))

		var flags, pins []byte
		entries := table[44:]
		for range le.Uint16(table[34:]) {
			switch entries[0] {
			case 0:
				require.EqualValues(t, len(flags), entries[1])
				flags, entries = append(flags, entries[3]), entries[12:]
			case 3:
				require.EqualValues(t, []byte{byte(len(pins)), 0, byte(len(pins))}, entries[5:8])
				pins = append(pins, entries[7])
			}
			entries = entries[8:]
		}
		assert.Empty(t, entries)
		assert.Equal(t, append([]byte{3}, bytes.Repeat([]byte{1}, cpus-1)...), flags)
		assert.Len(t, pins, 24)
	}
}

func TestMemoryMapLeavesTheHole(t *testing.T) {
	page := make([]byte, pageSize)
	(&Machine{memory: testMemory(t, 5<<30)}).writeZeroPage(page)
	type entry struct {
		Start, Size uint64
		Kind        uint32
	}
	entries := make([]entry, page[0x1e8])
	_, err := binary.Decode(page[0x2d0:], binary.LittleEndian, entries)
	require.NoError(t, err)
	assert.Equal(t, []entry{{0, 0x9fc00, 1}, {1 << 20, 3<<30 - 1<<20, 1}, {4 << 30, 2 << 30, 1}}, entries)
}
