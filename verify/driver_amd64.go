package verify

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
)

// A driver is a guest kernel that does as a list of stores says. It can do to a
// device all that root in a guest could, and needs no Linux to be talked out of it.
type driver struct {
	image []byte // what the guest has from imageBase on
	code  []byte
}

const (
	driverMemory = 4 * mib
	imageBase    = 1 * mib
	codeSize     = 16 << 10
	pageSize     = 4096

	deviceBase   = 0xd000_0000
	serialPort   = 0x3f8
	keyboardPort = 0x64
)

var le = binary.LittleEndian

func newDriver() *driver {
	d := &driver{image: make([]byte, codeSize)}
	// Page tables that map RAM and the devices as they are.
	const present, large = 0x03, 0x80
	table := func(entries map[int]uint64) uint64 {
		page := make([]byte, pageSize)
		for index, entry := range entries {
			le.PutUint64(page[8*index:], entry|present)
		}
		return d.place(page)
	}
	ram := table(map[int]uint64{0: large, 1: 2*mib | large})
	devices := table(map[int]uint64{deviceBase >> 21 & 511: deviceBase | large})
	d.load(uint32(table(map[int]uint64{0: table(map[int]uint64{0: ram, 3: devices})})))
	d.emit(0x0f, 0x22, 0xd8) // mov cr3, rax
	return d
}

// place puts data in guest memory, on a page of its own.
func (d *driver) place(data []byte) (address uint64) {
	address = imageBase + uint64(len(d.image))
	d.image = append(append(d.image, data...), make([]byte, pageSize-len(data)%pageSize)...)
	return address
}

func (d *driver) emit(code ...byte) { d.code = append(d.code, code...) }

// load is mov eax, value.
func (d *driver) load(value uint32) { d.code = le.AppendUint32(append(d.code, 0xb8), value) }

func (d *driver) store(address uint64, value uint32) {
	d.load(value)
	d.code = le.AppendUint64(append(d.code, 0xa3), address) // mov [address], eax
}

func (d *driver) storeByte(address uint64, value byte) {
	d.load(uint32(value))
	d.code = le.AppendUint64(append(d.code, 0xa2), address) // mov [address], al
}

// await spins until the 32 bits at address are not zero.
func (d *driver) await(address uint64) {
	d.code = le.AppendUint64(append(d.code, 0xa1), address) // mov eax, [address]
	d.emit(0x85, 0xc0, 0x74, 0xf3)                          // test eax, eax; jz back
}

// print writes to the serial port.
func (d *driver) print(text []byte) {
	d.load(uint32(d.place(text)))
	d.emit(0x89, 0xc6) // mov esi, eax
	d.load(uint32(len(text)))
	d.emit(0x89, 0xc1) // mov ecx, eax
	d.load(serialPort)
	d.emit(0x89, 0xc2, 0xf3, 0x6e) // mov edx, eax; rep outsb
}

// kernel returns the driver as an ELF file, ending with a reset of the machine.
func (d *driver) kernel() []byte {
	d.load(0xfe)
	d.emit(0xe6, keyboardPort, 0xf4) // out keyboardPort, al; hlt
	copy(d.image[:codeSize], d.code)

	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: 1, Entry: imageBase, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	size := uint64(len(d.image))
	var file bytes.Buffer
	ensure(binary.Write(&file, le, header))
	ensure(binary.Write(&file, le, elf.Prog64{Type: uint32(elf.PT_LOAD), Off: 64 + 56, Paddr: imageBase, Filesz: size, Memsz: size}))
	return append(file.Bytes(), d.image...)
}
