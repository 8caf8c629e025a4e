package emulate

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// A bzImage would take Bochs a minute to decompress. So the boot disk holds the
// memory that an unpacked kernel starts in, each byte at its own address, and the
// boot sector copies that in and takes the kernel's PVH entry point.
const (
	startInfoAddr = 16<<20 - 4096 // just under the kernel
	acpiTables    = 64 << 10      // the BIOS keeps the top of memory for these

	bootTableOffset = 0xf8
)

// bootCode is loaded at 0x7c00, and reads the first ATA disk a sector at a time.
var bootCode = []byte{
	0xfa,       // cli
	0x31, 0xc0, // xor ax, ax
	0x8e, 0xd8, // mov ds, ax
	0x0f, 0x01, 0x16, 0x10, 0x7d, // lgdt [GDTLimit]
	0x66, 0xb8, 1, 0, 0, 0, // mov eax, CR0_PE
	0x0f, 0x22, 0xc0, // mov cr0, eax
	0xea, 0x18, 0x7c, 8, 0, // jmp 8:next, which is 32-bit
	0xb0, 16, // mov al, 16
	0x8e, 0xd8, 0x8e, 0xc0, 0x8e, 0xd0, // mov ds, es and ss, eax
	0x8b, 0x3d, 0x18, 0x7d, 0, 0, // mov edi, [Start]
	0x89, 0xfb, // mov ebx, edi
	0x66, 0xba, 0xf2, 0x01, // sector: mov dx, SECTOR_COUNT
	0x89, 0xf8, // mov eax, edi
	0xd1, 0xe8, // shr eax, 1
	0xb0, 1, // mov al, 1; the three bytes above are the sector's number
	0xb1, 4, // mov cl, 4
	0xee, 0x42, // 1: out dx, al; inc edx
	0xc1, 0xe8, 8, // shr eax, 8
	0xfe, 0xc9, 0x75, 0xf7, // dec cl; jnz 1b
	0xb0, 0xe0, 0xee, 0x42, // mov al, LBA_MASTER; out dx, al; inc edx
	0xb0, 0x20, 0xee, // mov al, READ_SECTORS; out dx, al
	0xec, 0xa8, 0x80, 0x75, 0xfb, // 2: in al, dx; test al, BUSY; jnz 2b
	0xb2, 0xf0, // mov dl, DATA
	0xb9, 128, 0, 0, 0, // mov ecx, 128
	0xf3, 0x6d, // rep insd
	0x3b, 0x3d, 0x1c, 0x7d, 0, 0, // cmp edi, [End]
	0x72, 0xce, // jb sector
	0xff, 0x25, 0x20, 0x7d, 0, 0, // jmp [Entry]
}

// bootTable is what bootCode reads, at bootTableOffset.
type bootTable struct {
	GDT               [3]uint64
	GDTLimit          uint16
	GDTBase           uint32
	_                 uint16
	Start, End, Entry uint32
}

// startInfo is struct hvm_start_info, from xen/interface/hvm/start_info.h, and all that it points to.
type startInfo struct {
	Magic, Version, Flags, Modules       uint32
	ModuleList, Cmdline, RSDP, MemoryMap uint64
	MemoryMapEntries, _                  uint32

	Initrd struct{ Addr, Size, _, _ uint64 }
	RAM    [2]struct{ Addr, Size, Type uint64 }
	Text   [1024]byte
}

func writeBootImage(disk *os.File, kernel string, initrd []byte, arguments string, memory int64) error {
	entry, end, err := writeKernel(disk, kernel)
	if err != nil {
		return fmt.Errorf("load %s: %w", kernel, err)
	}
	initrdAddr := (end + 4<<20) &^ (2<<20 - 1)
	const ram = 1
	info := startInfo{
		Magic: 0x336ec578, Version: 1, Modules: 1, MemoryMapEntries: 2,
		ModuleList: startInfoAddr + 56, MemoryMap: startInfoAddr + 88, Cmdline: startInfoAddr + 136,
		RAM: [2]struct{ Addr, Size, Type uint64 }{{0, 0x9f000, ram}, {1 << 20, uint64(memory) - 1<<20 - acpiTables, ram}},
	}
	info.Initrd.Addr, info.Initrd.Size = initrdAddr, uint64(len(initrd))
	copy(info.Text[:], arguments)
	const flatCode, flatData = 0x00cf9b000000ffff, 0x00cf93000000ffff
	table := bootTable{
		GDT: [3]uint64{0, flatCode, flatData}, GDTLimit: 3*8 - 1, GDTBase: 0x7c00 + bootTableOffset,
		Start: startInfoAddr, End: uint32(initrdAddr) + uint32(len(initrd)), Entry: entry,
	}
	for offset, part := range map[int64]any{0: bootCode, bootTableOffset: table, 510: uint16(0xaa55), startInfoAddr: info, int64(initrdAddr): initrd} {
		if err := binary.Write(io.NewOffsetWriter(disk, offset), binary.LittleEndian, part); err != nil {
			return err
		}
	}
	return nil
}

func writeKernel(disk *os.File, path string) (entry uint32, end uint64, err error) {
	kernel, err := elf.Open(path)
	if err != nil {
		return 0, 0, errors.New("it has no PVH entry point; choose another with --linux")
	}
	defer kernel.Close()
	for _, segment := range kernel.Progs {
		data, err := io.ReadAll(segment.Open())
		if err != nil {
			return 0, 0, err
		}
		switch segment.Type {
		case elf.PT_NOTE:
			entry = max(entry, pvhEntry(data))
		case elf.PT_LOAD:
			end = max(end, segment.Paddr+segment.Memsz)
			if _, err := disk.WriteAt(data, int64(segment.Paddr)); err != nil {
				return 0, 0, err
			}
		}
	}
	return entry, end, nil
}
