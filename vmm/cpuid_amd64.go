package vmm

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// ErrCPU means that this host's CPU cannot stand in for a saved guest's.
var ErrCPU = errors.New("this host's CPU lacks what the saved guest uses")

// Leaves and bits, from Intel's SDM volume 2A, AMD's APM volume 3 appendix E and
// Linux's Documentation/virt/kvm/x86/cpuid.rst.
const (
	leafVendor      = 0x0
	leafFeatures    = 0x1
	leafIntelCache  = 0x4
	leafPower       = 0x6
	leafExtFeatures = 0x7
	leafPMU         = 0xa
	leafTopology    = 0xb
	leafXSAVE       = 0xd
	leafSGX         = 0x12
	leafTiles       = 0x1d
	leafTileMath    = 0x1e
	leafTopologyV2  = 0x1f
	leafKVMFeatures = 0x4000_0001
	leafAMDFeatures = 0x8000_0001
	leafAMDPower    = 0x8000_0007
	leafAMDSizes    = 0x8000_0008
	leafAMDSVM      = 0x8000_000a
	leafAMDCache    = 0x8000_001d
	leafAMDTopology = 0x8000_001e
	leafAMDSEV      = 0x8000_001f
	leafAMDPMU      = 0x8000_0022

	vendorAMD, vendorHygon = 0x68747541, 0x6f677948 // EBX of leafVendor
)

// offeredCPUID returns what a new guest is told, apart from its topology.
func offeredCPUID(system *kvm.System) ([]kvm.CPUIDEntry, error) {
	supported, err := system.SupportedCPUID()
	return maskCPUID(supported), err
}

// maskCPUID hides what widens the host's attack surface, such as nesting and
// performance counters, and what has state that Save does not carry.
//
// AMX goes whole. A process must ask the host for its tile data, and without that
// some kernels still offer its configuration, which alone XCR0 refuses.
func maskCPUID(entries []kvm.CPUIDEntry) []kvm.CPUIDEntry {
	for i := range entries {
		e := &entries[i]
		switch e.Function {
		case leafFeatures:
			const monitor, vmx, pdcm, tscDeadline, hypervisor = 1 << 3, 1 << 5, 1 << 15, 1 << 24, 1 << 31
			e.ECX = e.ECX&^(monitor|vmx|pdcm) | tscDeadline | hypervisor
		case leafPower:
			const arat = 1 << 2
			e.EAX, e.EBX, e.ECX, e.EDX = arat, 0, 0, 0
		case leafExtFeatures:
			const sgx, shadowStack, sgxLaunch, branchTracking = 1 << 2, 1 << 7, 1 << 30, 1 << 20
			const amx, amxFP16, amxComplex = 1<<22 | 1<<24 | 1<<25, 1 << 21, 1 << 8
			const fred = 1 << 17
			switch e.Index {
			case 0:
				e.EBX &^= sgx
				e.ECX &^= shadowStack | sgxLaunch
				e.EDX &^= branchTracking | amx
			case 1:
				e.EAX &^= amxFP16 | fred
				e.EDX &^= amxComplex
			}
		case leafXSAVE:
			const tileConfig, tileData, xfd = 17, 18, 1 << 4
			switch e.Index {
			case 0:
				e.EAX &^= 1<<tileConfig | 1<<tileData
			case 1:
				e.EAX &^= xfd
				e.ECX, e.EDX = 0, 0 // supervisor state
			case tileConfig, tileData:
				e.EAX, e.EBX, e.ECX, e.EDX = 0, 0, 0, 0
			}
		case leafTiles, leafTileMath:
			e.EAX, e.EBX, e.ECX, e.EDX = 0, 0, 0, 0
		case leafKVMFeatures:
			// The clock, no I/O delay, steal time, unhalt, TLB flush, IPI, yield.
			// A fault that is pending asynchronously could not be saved. An EOI
			// with no exit gains nothing on a virtualised APIC, and an emulated
			// SVM may repeat an injected interrupt at any time until the next exit.
			e.EAX &= 1<<0 | 1<<1 | 1<<3 | 1<<5 | 1<<7 | 1<<9 | 1<<11 | 1<<13 | 1<<24
		case leafAMDFeatures:
			const svm, perfCounters = 1 << 2, 1 << 23
			e.ECX &^= svm | perfCounters
		case leafAMDPower, leafPMU, leafSGX, leafAMDSVM, leafAMDSEV, leafAMDPMU:
			// Without an invariant TSC Linux keeps time by kvmclock, which stays
			// right on a host of another speed.
			e.EAX, e.EBX, e.ECX, e.EDX = 0, 0, 0, 0
		}
	}
	return entries
}

// withTopology describes vCPU id of one socket with count cores, of a thread each.
func withTopology(offered []kvm.CPUIDEntry, id, count uint32) []kvm.CPUIDEntry {
	width := uint32(bits.Len32(count - 1))
	vendor := findLeaf(offered, leafVendor, 0).EBX
	entries := make([]kvm.CPUIDEntry, 0, len(offered)+4)
	for _, e := range offered {
		switch e.Function {
		case leafFeatures:
			const htt = 1 << 28
			e.EBX = e.EBX&0xffff | 1<<width<<16 | id<<24
			e.EDX &^= htt
			if count > 1 {
				e.EDX |= htt
			}
		case leafIntelCache, leafAMDCache:
			e.EAX &= 0x3fff
			if level := e.EAX >> 5 & 7; level >= 3 {
				e.EAX |= (1<<width - 1) << 14
			}
			if e.Function == leafIntelCache && e.EAX&0x1f != 0 {
				e.EAX |= (1<<width - 1) << 26
			}
		case leafTopology, leafTopologyV2:
			if e.Index == 0 {
				const thread, core = 1 << 8, 2 << 8
				level := kvm.CPUIDEntry{Function: e.Function, Flags: kvm.CPUIDSignificantIndex, EDX: id}
				for i, r := range [][3]uint32{{0, 1, thread}, {width, count, core}, {}} {
					level.Index, level.EAX, level.EBX, level.ECX = uint32(i), r[0], r[1], r[2]|uint32(i)
					entries = append(entries, level)
				}
			}
			continue
		case leafAMDSizes:
			if vendor == vendorAMD || vendor == vendorHygon {
				e.ECX = width<<12 | (count - 1)
			}
		case leafAMDTopology:
			e.EAX, e.EBX, e.ECX = id, id, 0
		}
		entries = append(entries, e)
	}
	return entries
}

func (m *Machine) setCPUID(offered []kvm.CPUIDEntry) error {
	// Physical addresses must reach the top of RAM.
	if width := findLeaf(offered, leafAMDSizes, 0).EAX & 0xff; m.memory.size()+holeEnd-holeStart > 1<<min(max(width, 36), 52) {
		return fmt.Errorf("this host's CPU has %d address bits, too few for %d GiB of guest memory", width, m.memory.size()>>30)
	}
	m.cpuid = offered
	for _, c := range m.vcpus {
		if err := c.SetCPUID(withTopology(offered, uint32(c.id), uint32(len(m.vcpus)))); err != nil {
			return err
		}
	}
	return nil
}

// findLeaf returns zeros for a leaf that is absent.
func findLeaf(entries []kvm.CPUIDEntry, function, index uint32) kvm.CPUIDEntry {
	if i := slices.IndexFunc(entries, func(e kvm.CPUIDEntry) bool { return e.Function == function && e.Index == index }); i >= 0 {
		return entries[i]
	}
	return kvm.CPUIDEntry{}
}

// featureWords lists the registers in which each bit is a feature.
var featureWords = []struct {
	function, index uint32
	masks           [4]uint32 // of EAX, EBX, ECX and EDX
}{
	{leafFeatures, 0, [4]uint32{2: ^uint32(0), 3: ^uint32(0)}},
	{leafExtFeatures, 0, [4]uint32{1: ^uint32(0), 2: ^uint32(0), 3: ^uint32(0)}},
	{leafExtFeatures, 1, [4]uint32{0: ^uint32(0), 3: ^uint32(0)}},
	{leafXSAVE, 0, [4]uint32{0: ^uint32(0), 3: ^uint32(0)}},
	{leafXSAVE, 1, [4]uint32{0: ^uint32(0)}},
	{leafKVMFeatures, 0, [4]uint32{0: ^uint32(0)}},
	{leafAMDFeatures, 0, [4]uint32{2: ^uint32(0), 3: ^uint32(0)}},
	{leafAMDSizes, 0, [4]uint32{1: ^uint32(0)}},
}

func registers(e kvm.CPUIDEntry) [4]uint32 { return [4]uint32{e.EAX, e.EBX, e.ECX, e.EDX} }

// checkCPUID names the first thing in saved that a host which offers offered lacks.
func checkCPUID(saved, offered []kvm.CPUIDEntry) error {
	if findLeaf(saved, leafVendor, 0).EBX != findLeaf(offered, leafVendor, 0).EBX {
		return fmt.Errorf("%w: it is from another vendor", ErrCPU)
	}
	for _, w := range featureWords {
		want, have := registers(findLeaf(saved, w.function, w.index)), registers(findLeaf(offered, w.function, w.index))
		for r, mask := range w.masks {
			if missing := want[r] &^ have[r] & mask; missing != 0 {
				bit := bits.TrailingZeros32(missing)
				return fmt.Errorf("%w: %s (CPUID leaf %#x.%d, E%cX bit %d); use a host that has it",
					ErrCPU, featureName(w.function, w.index, r, bit), w.function, w.index, 'A'+r, bit)
			}
		}
	}
	for _, e := range saved {
		if have := findLeaf(offered, leafXSAVE, e.Index); e.Function == leafXSAVE && e.Index >= 2 && e.EBX != 0 && (e.EAX != have.EAX || e.EBX != have.EBX) {
			return fmt.Errorf("%w: XSAVE component %d is laid out differently", ErrCPU, e.Index)
		}
	}
	return nil
}

// CPUFeatures returns text that is the same on two hosts only if they offer a
// guest the same model of CPU with the same features.
func CPUFeatures(system *kvm.System) (string, error) {
	offered, err := offeredCPUID(system)
	text := fmt.Sprintf("%x %x", findLeaf(offered, leafVendor, 0).EBX, findLeaf(offered, leafFeatures, 0).EAX)
	for _, w := range featureWords {
		for r, value := range registers(findLeaf(offered, w.function, w.index)) {
			text += fmt.Sprintf(" %x", value&w.masks[r])
		}
	}
	return text, err
}
