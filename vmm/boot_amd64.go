package vmm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// What the guest finds in low memory, for the 64-bit protocol of Linux's
// Documentation/arch/x86/boot.rst.
const (
	mpPointerAddr = 0x0 // the first place that Linux looks
	gdtAddr       = 0x500
	mpTableAddr   = 0x600
	zeroPageAddr  = 0x7000
	cmdlineAddr   = 0x8000
	seedAddr      = 0x8800
	stackTop      = 0x9000
	pml4Addr      = 0x9000
	pdptAddr      = 0xa000
	pdAddr        = 0xb000
	lowRAMEnd     = 0x9fc00
	kernelFloor   = 1 << 20

	identityMapped = 1 << 30
	maxCmdline     = 2047 // COMMAND_LINE_SIZE, less the NUL
)

// machineArguments tell Linux what this machine is like. A reset through the
// keyboard controller is how a guest ends, after a panic too.
const machineArguments = "console=ttyS0 reboot=k panic=-1 no_timer_check tsc=reliable swiotlb=noforce noreplace-smp "

// Boot loads an uncompressed ELF kernel into a new machine. The arguments follow
// those that describe the machine. The file may be closed afterwards, but must
// not be changed in place.
func (m *Machine) Boot(kernel *os.File, arguments string) error {
	if err := m.checkPaused(); err != nil {
		return err
	}
	cmdline := machineArguments + m.deviceArguments() + arguments
	if len(cmdline) > maxCmdline || strings.ContainsRune(cmdline, 0) {
		return fmt.Errorf("the kernel's command line has a NUL or more than %d bytes", maxCmdline)
	}
	entry, segments, err := m.memory.loadKernel(int(kernel.Fd()))
	if err != nil {
		return err
	}
	m.prefaultBoot(segments)
	ram := m.memory.low()
	copy(ram[cmdlineAddr:], cmdline)
	writeMPTable(ram, len(m.vcpus))
	writePageTables(ram)
	m.writeZeroPage(ram[zeroPageAddr:])
	if err := writeSeed(ram[seedAddr:]); err != nil {
		return err
	}

	m.loaded = true
	for _, c := range m.vcpus {
		// What firmware would have set: fast string moves, and write-back memory.
		const fastStrings, enabledWriteBack = 1, 1<<11 | 6
		if err := c.setMSRs([]kvm.MSR{{Index: msrMiscEnable, Data: fastStrings}, {Index: msrMTRRDefType, Data: enabledWriteBack}}); err != nil {
			return err
		}
		if err := c.presetXCR0(findLeaf(m.cpuid, leafXSAVE, 0)); err != nil {
			return err
		}
	}
	return m.vcpus[0].enterLongMode(ram, entry)
}

// writeZeroPage fills in struct boot_params, from asm/bootparam.h.
func (m *Machine) writeZeroPage(page []byte) {
	le := binary.LittleEndian
	le.PutUint16(page[0x1fe:], 0xaa55)      // boot_flag
	copy(page[0x202:], "HdrS")              // header
	le.PutUint16(page[0x206:], 0x020f)      // version
	page[0x210] = 0xff                      // type_of_loader
	le.PutUint32(page[0x228:], cmdlineAddr) // cmd_line_ptr
	le.PutUint32(page[0x238:], maxCmdline)  // cmdline_size
	le.PutUint64(page[0x250:], seedAddr)    // setup_data

	addRAM := func(start, end uint64) {
		const e820RAM = 1
		entry := page[0x2d0+20*int(page[0x1e8]):] // e820_table[e820_entries]
		le.PutUint64(entry, start)
		le.PutUint64(entry[8:], end-start)
		le.PutUint32(entry[16:], e820RAM)
		page[0x1e8]++
	}
	addRAM(0, lowRAMEnd)
	for _, r := range m.memory.regions() {
		addRAM(max(uint64(r.Addr), kernelFloor), uint64(r.Addr)+uint64(len(r.Data)))
	}
}

// writeSeed fills in a struct setup_data, so that the guest's generator is ready
// from its first instruction.
func writeSeed(data []byte) error {
	const setupRNGSeed, size = 9, 32
	binary.LittleEndian.PutUint32(data[8:], setupRNGSeed)
	binary.LittleEndian.PutUint32(data[12:], size)
	if n, err := unix.Getrandom(data[16:][:size], 0); n != size {
		return errors.Join(errors.New("cannot get a random seed for the guest"), err)
	}
	return nil
}

func writePageTables(ram []byte) {
	const presentWritable, large = 0x03, 0x80
	binary.LittleEndian.PutUint64(ram[pml4Addr:], pdptAddr|presentWritable)
	binary.LittleEndian.PutUint64(ram[pdptAddr:], pdAddr|presentWritable)
	for i := range uint64(identityMapped >> 21) {
		binary.LittleEndian.PutUint64(ram[pdAddr+8*i:], i<<21|presentWritable|large)
	}
}

func (c *vcpu) enterLongMode(ram []byte, entry uint64) error {
	const (
		bootCS, bootDS   = 0x10, 0x18
		cr0PE, cr0PG     = 1 << 0, 1 << 31
		cr0ET, cr0NE     = 1 << 4, 1 << 5
		cr4PAE           = 1 << 5
		eferLME, eferLMA = 1 << 8, 1 << 10
	)
	binary.LittleEndian.PutUint64(ram[gdtAddr+bootCS:], 0x00af9b000000ffff)
	binary.LittleEndian.PutUint64(ram[gdtAddr+bootDS:], 0x00cf93000000ffff)

	s, err := c.Sregs()
	if err != nil {
		return err
	}
	s.GDT = kvm.DTable{Base: gdtAddr, Limit: bootDS + 7}
	s.IDT = kvm.DTable{}
	s.CS = kvm.Segment{Selector: bootCS, Limit: 0xffffffff, Type: 0xb, Present: 1, S: 1, L: 1, G: 1}
	s.DS = kvm.Segment{Selector: bootDS, Limit: 0xffffffff, Type: 0x3, Present: 1, S: 1, DB: 1, G: 1}
	s.ES, s.FS, s.GS, s.SS = s.DS, s.DS, s.DS, s.DS
	// Intel refuses to enter long mode without a busy 64-bit TSS.
	s.TR = kvm.Segment{Limit: 0xffff, Type: 0xb, Present: 1}
	s.CR0, s.CR3, s.CR4, s.EFER = cr0PE|cr0ET|cr0NE|cr0PG, pml4Addr, cr4PAE, eferLME|eferLMA
	if err := c.SetSregs(s); err != nil {
		return err
	}
	return c.SetRegs(kvm.Regs{RIP: entry, RSI: zeroPageAddr, RSP: stackTop, RFLAGS: 2})
}
