package vmm

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// ErrCPU means that this host's CPU cannot stand in for a saved guest's, or for a Model.
var ErrCPU = api.ErrCPU

// Leaves and bits, from Intel's SDM volume 2A, AMD's APM volume 3 appendix E and
// Linux's Documentation/virt/kvm/x86/cpuid.rst.
const (
	leafVendor      = 0x0
	leafFeatures    = 0x1
	leafIntelTLB    = 0x2
	leafIntelCache  = 0x4
	leafPower       = 0x6
	leafExtFeatures = 0x7
	leafTopology    = 0xb
	leafXSAVE       = 0xd
	leafTopologyV2  = 0x1f
	leafHypervisor  = 0x4000_0000
	leafKVMFeatures = 0x4000_0001
	leafAMDVendor   = 0x8000_0000
	leafAMDFeatures = 0x8000_0001
	leafAMDL2Cache  = 0x8000_0006
	leafAMDSizes    = 0x8000_0008
	leafAMDCache    = 0x8000_001d
	leafAMDTopology = 0x8000_001e

	vendorAMD, vendorHygon = 0x68747541, 0x6f677948 // EBX of leafVendor
)

func isAMD(entries []kvm.CPUIDEntry) bool {
	vendor := findLeaf(entries, leafVendor, 0).EBX
	return vendor == vendorAMD || vendor == vendorHygon
}

// readHostCPU returns all that KVM can give a guest here.
func readHostCPU(system *kvm.System) ([]kvm.CPUIDEntry, error) {
	entries, err := system.SupportedCPUID()
	for i := range entries {
		if entries[i].Function == leafFeatures {
			// KVM has both, and older kernels list neither.
			const tscDeadline, hypervisor = 1 << 24, 1 << 31
			entries[i].ECX |= tscDeadline | hypervisor
		}
	}
	return entries, err
}

// describeCPU returns the leaves for a guest that is to have chosen, apart from its
// topology. It leaves out every leaf and bit that it does not know, so a new host or a
// new kernel offers nothing by itself.
func describeCPU(host []kvm.CPUIDEntry, chosen features) []kvm.CPUIDEntry {
	components := componentsFor(chosen)
	entries := make([]kvm.CPUIDEntry, 0, len(host))
	for _, e := range host {
		if !describeLeaf(&e, host, components) {
			continue
		}
		for i, w := range featureWords {
			if w.function == e.Function && w.index == e.Index {
				*registers(&e)[w.register] = chosen[i]
			}
		}
		entries = append(entries, e)
	}
	return entries
}

// describeLeaf sets what is not a feature, and reports whether a guest is to see the leaf.
func describeLeaf(e *kvm.CPUIDEntry, host []kvm.CPUIDEntry, components uint64) bool {
	blank := kvm.CPUIDEntry{Function: e.Function, Index: e.Index, Flags: e.Flags}
	switch e.Function {
	case leafVendor, leafIntelTLB, leafIntelCache, leafAMDCache, leafHypervisor:
	case leafFeatures:
		e.EBX &= 0xffff // the rest tells of the host's CPU that asked
	case leafPower:
		const arat = 1 << 2
		*e = blank
		e.EAX = arat
	case leafExtFeatures:
		blank.EAX = min(e.EAX, 1) // the last subleaf; in subleaf 1 it is features
		*e = blank
		return e.Index <= 1
	case leafTopology, leafTopologyV2, leafAMDTopology, leafKVMFeatures:
		*e = blank
		return e.Index == 0
	case leafXSAVE:
		if e.Index > 1 {
			return components&(1<<e.Index) != 0
		}
		*e = blank
		if e.Index == 0 {
			e.EAX, e.ECX = uint32(components), xsaveSize(host, components)
			e.EBX = e.ECX
		}
		return components != 0
	case leafAMDSizes:
		const fourLevels = 48 << 8
		e.EAX, e.ECX, e.EDX = e.EAX&^0xff00|fourLevels, 0, 0
	default:
		// The name and the caches. With no leaf for an invariant TSC, Linux keeps time
		// by kvmclock, which stays right on a host of another speed.
		return e.Function >= leafAMDVendor && e.Function <= leafAMDL2Cache
	}
	return true
}

// componentsFor returns the bits of XCR0 that a set of features needs.
func componentsFor(chosen features) (components uint64) {
	for _, c := range [...]struct {
		function   uint32
		register   int
		bit        uint32
		components uint64
	}{
		{leafFeatures, ecx, 26, 0x03},    // xsave: x87 and SSE
		{leafFeatures, ecx, 28, 0x04},    // avx
		{leafExtFeatures, ebx, 16, 0xe0}, // avx512f
		{leafExtFeatures, ecx, 3, 0x200}, // pku
	} {
		word := slices.IndexFunc(featureWords[:], func(w featureWord) bool { return w.function == c.function && w.register == c.register })
		if chosen[word]&(1<<c.bit) != 0 {
			components |= c.components
		}
	}
	return components
}

func xsaveSize(host []kvm.CPUIDEntry, components uint64) uint32 {
	size := uint32(xstateBVOffset + 64)
	for _, e := range host {
		if e.Function == leafXSAVE && e.Index > 1 && components&(1<<e.Index) != 0 {
			size = max(size, e.EBX+e.EAX)
		}
	}
	return size
}

// xsaveComponents returns those that a guest has. Even one without XSAVE has x87 and SSE.
func xsaveComponents(entries []kvm.CPUIDEntry) uint64 {
	leaf := findLeaf(entries, leafXSAVE, 0)
	return uint64(leaf.EDX)<<32 | uint64(leaf.EAX) | 0x03
}

// withTopology describes vCPU id of one socket with count cores, of a thread each.
func withTopology(offered []kvm.CPUIDEntry, id, count uint32) []kvm.CPUIDEntry {
	width := uint32(bits.Len32(count - 1))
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
			if isAMD(offered) {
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
	if width := findLeaf(m.hostCPU, leafAMDSizes, 0).EAX & 0xff; m.memory.size()+holeEnd-holeStart > 1<<min(max(width, 36), 52) {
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

// checkCPUID names what a saved guest has been offered and the host lacks. That may be
// more than a new guest would be offered.
func checkCPUID(saved, host []kvm.CPUIDEntry) error {
	if findLeaf(saved, leafVendor, 0).EBX != findLeaf(host, leafVendor, 0).EBX {
		return fmt.Errorf("%w: it is from another vendor", ErrCPU)
	}
	if missing := featuresOf(saved).without(featuresOf(host).without(featuresNamed(forbiddenFeatures))); missing != (features{}) {
		return fmt.Errorf("%w: %s; use a host that has it", ErrCPU, missing)
	}
	if missing := xsaveComponents(saved) &^ xsaveComponents(host); missing != 0 {
		return fmt.Errorf("%w: XSAVE component %d; use a host that has it", ErrCPU, bits.TrailingZeros64(missing))
	}
	for _, e := range saved {
		if have := findLeaf(host, leafXSAVE, e.Index); e.Function == leafXSAVE && e.Index >= 2 && e.EBX != 0 && (e.EAX != have.EAX || e.EBX != have.EBX) {
			return fmt.Errorf("%w: XSAVE component %d is laid out differently", ErrCPU, e.Index)
		}
	}
	return nil
}
