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

func values(e kvm.CPUIDEntry) [4]uint32 { return [4]uint32{e.EAX, e.EBX, e.ECX, e.EDX} }

// These tables have every feature, and the topology of a large host.
func commonTable() []kvm.CPUIDEntry {
	return []kvm.CPUIDEntry{
		leaf(1, 0, 0x806f8, 0x2a800800, ones, ones), fullLeaf(6, 0), fullLeaf(7, 0), fullLeaf(7, 1), leaf(0xb, 0, 0, 0, 0, 42),
		leaf(0xd, 0, 0x602ff, 11008, 11008, 0), fullLeaf(0xd, 1), leaf(0xd, 2, 256, 576, 0, 0), leaf(0xd, 3, 64, 960, 0, 0),
		leaf(0xd, 7, 1024, 1664, 0, 0), leaf(0xd, 9, 8, 2688, 0, 0), leaf(0xd, 17, 64, 2752, 2, 0), fullLeaf(0x4000_0001, 0),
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

func TestTopologyIsOneSocketOfCores(t *testing.T) {
	for count, width := range map[uint32]uint32{1: 0, 2: 1, 3: 2, 8: 3, 32: 5} {
		id, span := count-1, uint32(1)<<width
		intel, amd := withTopology(intelTable(), id, count), withTopology(amdTable(), id, count)
		levels := func(table []kvm.CPUIDEntry, function uint32) (all [][4]uint32) {
			for _, e := range table {
				if e.Function == function {
					require.EqualValues(t, kvm.CPUIDSignificantIndex, e.Flags)
					all = append(all, values(e))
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
		assert.Equal(t, [4]uint32{id, id}, values(findLeaf(amd, 0x8000_001e, 0)))
	}
}

// changed returns a copy of a table with one leaf changed.
func changed(table []kvm.CPUIDEntry, function, index uint32, change func(*kvm.CPUIDEntry)) []kvm.CPUIDEntry {
	table = slices.Clone(table)
	change(&table[slices.IndexFunc(table, func(e kvm.CPUIDEntry) bool { return e.Function == function && e.Index == index })])
	return table
}

func TestCPUThatLacksAFeatureIsRefused(t *testing.T) {
	host := intelTable()
	guest := offer(t, ModelHost, host)
	assert.NoError(t, checkCPUID(guest, changed(host, 1, 0, func(e *kvm.CPUIDEntry) { e.EAX++ })), "another model will do")
	for want, host := range map[string][]kvm.CPUIDEntry{
		"vendor":            amdTable(),
		"avx512f;":          changed(host, 7, 0, func(e *kvm.CPUIDEntry) { e.EBX &^= 1 << 16 }),
		"aes avx;":          changed(host, 1, 0, func(e *kvm.CPUIDEntry) { e.ECX &^= 1<<28 | 1<<25 }),
		"avx_vnni":          changed(host, 7, 1, func(e *kvm.CPUIDEntry) { e.Function = 0x99 }),
		"XSAVE component 5": changed(host, 0xd, 0, func(e *kvm.CPUIDEntry) { e.EAX = 7 }),
		"XSAVE component 2": changed(host, 0xd, 2, func(e *kvm.CPUIDEntry) { e.EBX += 64 }),
	} {
		err := checkCPUID(guest, host)
		assert.ErrorIs(t, err, ErrCPU)
		assert.ErrorContains(t, err, want)
	}
}

func TestSavedGuestKeepsWhatANewOneIsNotOffered(t *testing.T) {
	const rtm, vmx = 1 << 11, 1 << 5
	host := intelTable()
	guest := offer(t, ModelHost, host)
	withTSX := changed(guest, 7, 0, func(e *kvm.CPUIDEntry) { e.EBX |= rtm })
	assert.NoError(t, checkCPUID(withTSX, host))
	assert.ErrorContains(t, checkCPUID(withTSX, guest), "rtm")
	assert.ErrorContains(t, checkCPUID(changed(guest, 1, 0, func(e *kvm.CPUIDEntry) { e.ECX |= vmx }), host), "vmx", "but not what is forbidden")
}
