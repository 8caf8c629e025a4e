package vmm

import "encoding/binary"

// writeMPTable lists the CPUs and interrupt lines, as version 1.4 of Intel's
// MultiProcessor Specification lays them out.
func writeMPTable(ram []byte, cpus int) {
	const (
		entryCPU, entryBus, entryIOAPIC, entryIOInterrupt, entryLocalInterrupt = 0, 1, 2, 3, 4
		vectored, nmi, external                                                = 0, 1, 3
		enabled, bootstrap                                                     = 1, 2
		lapicVersion, ioapicVersion                                            = 0x14, 0x11
		ioapicID                                                               = 0
		revision                                                               = 4
	)
	le := binary.LittleEndian
	table := make([]byte, 44)
	entries := uint16(0)
	add := func(entry ...byte) { table, entries = append(table, entry...), entries+1 }

	for id := range byte(cpus) {
		cpu := [20]byte{entryCPU, id, lapicVersion, enabled}
		if id == 0 {
			cpu[3] |= bootstrap
		}
		add(cpu[:]...)
	}
	add(entryBus, 0, 'I', 'S', 'A', ' ', ' ', ' ')
	add(le.AppendUint32([]byte{entryIOAPIC, ioapicID, ioapicVersion, enabled}, ioapicBase)...)
	for irq := range byte(lastDeviceIRQ + 1) {
		add(entryIOInterrupt, vectored, 0, 0, 0, irq, ioapicID, irq)
	}
	add(entryLocalInterrupt, external, 0, 0, 0, 0, 0, 0)
	add(entryLocalInterrupt, nmi, 0, 0, 0, 0, 0xff, 1)

	copy(table, "PCMP")
	le.PutUint16(table[4:], uint16(len(table)))
	table[6] = revision
	copy(table[8:], "BULKHEADMICROVM     ")
	le.PutUint16(table[34:], entries)
	le.PutUint32(table[36:], lapicBase)
	table[7] = checksum(table)
	copy(ram[mpTableAddr:], table)

	pointer := ram[mpPointerAddr:][:16]
	copy(pointer, "_MP_")
	le.PutUint32(pointer[4:], mpTableAddr)
	pointer[8], pointer[9] = 1, revision
	pointer[10] = checksum(pointer)
}

// checksum returns the byte that makes data sum to zero.
func checksum(data []byte) (sum byte) {
	for _, b := range data {
		sum -= b
	}
	return sum
}
