package vmm

import (
	"encoding/binary"
	"sync"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// This file works around faults in the nested SVM of QEMU's emulated CPU. None of it
// applies on hardware, or under a hypervisor that runs on hardware.

func hostCPUID(leaf uint32) (ebx, ecx, edx uint32)

// underQEMU reports whether the host's own CPU signs itself "TCGTCGTCGTCG".
var underQEMU = sync.OnceValue(func() bool {
	ebx, ecx, edx := hostCPUID(leafHypervisor)
	return ebx == 0x54474354 && ecx == 0x43544743 && edx == 0x47435447
})

// hiddenUnderQEMU is paravirtual EOI. QEMU can deliver an interrupt twice before the
// next VM exit, and without that feature each EOI causes an exit.
const hiddenUnderQEMU = "kvm_pv_eoi"

// presetXCR0 sets XCR0 as Linux is about to. QEMU does not tell KVM of the guest's
// XSETBV, which would leave the guest without AVX.
func (c *vcpu) presetXCR0(leaf kvm.CPUIDEntry) error {
	if leaf.EAX == 0 || !underQEMU() {
		return nil
	}
	xcrs := kvm.XCRs{1} // nr_xcrs; the first entry's number is 0
	binary.LittleEndian.PutUint64(xcrs[16:], uint64(leaf.EDX)<<32|uint64(leaf.EAX))
	return c.SetXCRs(xcrs)
}
