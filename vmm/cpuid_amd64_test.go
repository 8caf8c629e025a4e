package vmm

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

const ones = ^uint32(0)

func leaf(function, index, eax, ebx, ecx, edx uint32) kvm.CPUIDEntry {
	return kvm.CPUIDEntry{Function: function, Index: index, EAX: eax, EBX: ebx, ECX: ecx, EDX: edx}
}

func fullLeaf(function, index uint32) kvm.CPUIDEntry {
	return leaf(function, index, ones, ones, ones, ones)
}

// These tables have every feature, and the topology of a large host.
func commonTable() []kvm.CPUIDEntry {
	return []kvm.CPUIDEntry{
		leaf(1, 0, 0x806f8, 0x2a800800, ones, ones), fullLeaf(6, 0), fullLeaf(7, 0), fullLeaf(7, 1), leaf(0xb, 0, 0, 0, 0, 42),
		leaf(0xd, 0, 0xe7, 2688, 2688, 0), fullLeaf(0xd, 1), leaf(0xd, 2, 256, 576, 0, 0), fullLeaf(0x4000_0001, 0),
		fullLeaf(0x8000_0001, 0), fullLeaf(0x8000_0007, 0),
	}
}

func intelTable() []kvm.CPUIDEntry {
	return append(commonTable(), leaf(0, 0, 0x1f, 0x756e6547, 0x6c65746e, 0x49656e69),
		leaf(4, 0, 0xfc004121, 0, 0, 0), leaf(4, 1, 0xfc1fc163, 0, 0, 0), leaf(4, 2, 0, 0, 0, 0),
		fullLeaf(0xa, 0), fullLeaf(0x12, 0), leaf(0x1f, 0, 1, 2, 0x100, 42), leaf(0x1f, 1, 7, 96, 0x201, 42), leaf(0x8000_0008, 0, 0x302e, ones, 0, 0))
}

func amdTable() []kvm.CPUIDEntry {
	return append(commonTable(), leaf(0, 0, 0x10, 0x68747541, 0x444d4163, 0x69746e65),
		leaf(0x8000_0008, 0, 0x3030, ones, 0x707f, 0), fullLeaf(0x8000_000a, 0), leaf(0x8000_001d, 0, 0x4121, 0, 0, 0),
		leaf(0x8000_001d, 1, 0x3c163, 0, 0, 0), leaf(0x8000_001e, 0, 42, 0x115, 0x300, 0), fullLeaf(0x8000_001f, 0), fullLeaf(0x8000_0022, 0))
}

func TestGuestsAreNotOfferedNestingOrCounters(t *testing.T) {
	for _, table := range [][]kvm.CPUIDEntry{maskCPUID(intelTable()), maskCPUID(amdTable())} {
		assert.Equal(t, ones&^0x8028, findLeaf(table, 1, 0).ECX, "MONITOR, VMX and PDCM")
		assert.Equal(t, [4]uint32{ones, ones &^ 4, ones &^ 0x4000_0080, ones &^ 0x350_0000}, registers(findLeaf(table, 7, 0)), "SGX, CET and AMX")
		assert.Equal(t, [4]uint32{ones &^ 0x22_0000, ones, ones, ones &^ 0x100}, registers(findLeaf(table, 7, 1)), "FRED and AMX")
		assert.Equal(t, ones&^0x80_0004, findLeaf(table, 0x8000_0001, 0).ECX, "SVM and its counters")
		assert.Equal(t, [4]uint32{ones &^ 0x10, ones}, registers(findLeaf(table, 0xd, 1)), "XFD, and the state that IA32_XSS turns on")
		assert.Zero(t, findLeaf(table, 0x4000_0001, 0).EAX&(1<<4|1<<10|1<<14), "asynchronous page faults")
		for _, function := range []uint32{0xa, 0x12, 0x8000_0007, 0x8000_000a, 0x8000_001f, 0x8000_0022} {
			assert.Zero(t, registers(findLeaf(table, function, 0)), "%#x", function)
		}
	}
	assert.EqualValues(t, 0x8100_0000, maskCPUID([]kvm.CPUIDEntry{{Function: 1}})[0].ECX, "the deadline timer and the hypervisor bit")
}

// Linux 6.1 on Sapphire Rapids offers XCR0 bits 0x202e7, which XSETBV refuses.
func TestHalfOfAMXIsNotOffered(t *testing.T) {
	table := maskCPUID([]kvm.CPUIDEntry{leaf(0xd, 0, 0x202e7, 2816, 2816, 0), leaf(0xd, 17, 64, 2752, 2, 0), fullLeaf(0x1d, 1), fullLeaf(0x1e, 0)})
	assert.EqualValues(t, 0x2e7, table[0].EAX)
	for _, e := range table[1:] {
		assert.Zero(t, registers(e), "%#x.%d", e.Function, e.Index)
	}
}

func TestTopologyIsOneSocketOfCores(t *testing.T) {
	for count, width := range map[uint32]uint32{1: 0, 2: 1, 3: 2, 8: 3, 32: 5} {
		id, span := count-1, uint32(1)<<width
		intel, amd := withTopology(intelTable(), id, count), withTopology(amdTable(), id, count)
		levels := func(table []kvm.CPUIDEntry, function uint32) (all [][4]uint32) {
			for _, e := range table {
				if e.Function == function {
					require.EqualValues(t, kvm.CPUIDSignificantIndex, e.Flags)
					all = append(all, registers(e))
				}
			}
			return all
		}
		want := [][4]uint32{{0, 1, 0x100, id}, {width, count, 0x201, id}, {0, 0, 2, id}}
		for _, table := range [][]kvm.CPUIDEntry{intel, amd} {
			assert.Equal(t, id<<24|span<<16|0x800, findLeaf(table, 1, 0).EBX)
			assert.Equal(t, count > 1, findLeaf(table, 1, 0).EDX&(1<<28) != 0)
			assert.Equal(t, want, levels(table, 0xb))
		}
		assert.Equal(t, want, levels(intel, 0x1f))
		assert.Equal(t, (span-1)<<26|0x121, findLeaf(intel, 4, 0).EAX, "a core's own cache")
		assert.Equal(t, (span-1)<<26|(span-1)<<14|0x163, findLeaf(intel, 4, 1).EAX, "the shared cache")
		assert.Zero(t, findLeaf(intel, 4, 2).EAX)
		assert.Zero(t, findLeaf(intel, 0x8000_0008, 0).ECX)

		assert.Equal(t, width<<12|(count-1), findLeaf(amd, 0x8000_0008, 0).ECX)
		assert.EqualValues(t, 0x121, findLeaf(amd, 0x8000_001d, 0).EAX)
		assert.Equal(t, (span-1)<<14|0x163, findLeaf(amd, 0x8000_001d, 1).EAX)
		assert.Equal(t, [4]uint32{id, id}, registers(findLeaf(amd, 0x8000_001e, 0)))
	}
}

func TestCPUThatLacksAFeatureIsRefused(t *testing.T) {
	changed := func(function, index uint32, change func(*kvm.CPUIDEntry)) []kvm.CPUIDEntry {
		table := intelTable()
		change(&table[slices.IndexFunc(table, func(e kvm.CPUIDEntry) bool { return e.Function == function && e.Index == index })])
		return table
	}
	lesser := changed(7, 0, func(e *kvm.CPUIDEntry) { e.EBX &^= 1 << 16 })
	assert.NoError(t, checkCPUID(lesser, intelTable()), "a better host will do")
	assert.NoError(t, checkCPUID(intelTable(), changed(1, 0, func(e *kvm.CPUIDEntry) { e.EAX++ })), "and so will another model")
	for want, host := range map[string][]kvm.CPUIDEntry{
		"vendor":            amdTable(),
		"0x7.0, EBX bit 16": lesser,
		"0x1.0, ECX bit 28": changed(1, 0, func(e *kvm.CPUIDEntry) { e.ECX &^= 1 << 28 }),
		"0x7.1, EAX bit 0":  changed(7, 1, func(e *kvm.CPUIDEntry) { e.Function = 0x99 }),
		"0xd.0, EAX bit 5":  changed(0xd, 0, func(e *kvm.CPUIDEntry) { e.EAX = 7 }),
		"XSAVE component 2": changed(0xd, 2, func(e *kvm.CPUIDEntry) { e.EBX += 64 }),
	} {
		err := checkCPUID(intelTable(), host)
		assert.ErrorIs(t, err, ErrCPU)
		assert.ErrorContains(t, err, want)
	}
}
