package vmm

import (
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// From asm/msr-index.h and asm/kvm_para.h.
const (
	msrTSC                 = 0x10
	msrTSCAdjust           = 0x3b
	msrSpecCtrl            = 0x48
	msrUmwaitControl       = 0xe1
	msrMiscFeaturesEnables = 0x140
	msrSysenterCS          = 0x174
	msrSysenterESP         = 0x175
	msrSysenterEIP         = 0x176
	msrMiscEnable          = 0x1a0
	msrDebugCtl            = 0x1d9
	msrMTRRBase0           = 0x200
	msrPAT                 = 0x277
	msrMTRRDefType         = 0x2ff
	msrTSCDeadline         = 0x6e0
	msrKVMSystemTime       = 0x4b56_4d01
	msrKVMStealTime        = 0x4b56_4d03
	msrKVMPVEOI            = 0x4b56_4d04
	msrSTAR                = 0xc000_0081
	msrLSTAR               = 0xc000_0082
	msrCSTAR               = 0xc000_0083
	msrSyscallMask         = 0xc000_0084
	msrKernelGSBase        = 0xc000_0102
	msrTSCAux              = 0xc000_0103
	msrVirtSpecCtrl        = 0xc001_011f
)

// savedMSRs lists what a guest can set through the features that it is offered, in
// the order to restore them. The special registers hold EFER, the APIC's base and the
// bases of FS and GS.
//
// KVM's own list grows with each kernel, and has MSRs that describe the host, which
// another host or even the same one may refuse to take back.
var savedMSRs = [...]uint32{
	msrTSC, msrTSCAdjust, msrTSCAux,
	msrSysenterCS, msrSysenterESP, msrSysenterEIP, msrSTAR, msrLSTAR, msrCSTAR, msrSyscallMask, msrKernelGSBase,
	msrMiscEnable, msrMiscFeaturesEnables, msrDebugCtl, msrSpecCtrl, msrVirtSpecCtrl,
	msrUmwaitControl, // no new guest is offered it, but a stored one may have been
	msrKVMSystemTime, msrKVMStealTime, msrKVMPVEOI,
	msrPAT, msrMTRRDefType,
	// A base and a mask for each of eight ranges.
	msrMTRRBase0, 0x201, 0x202, 0x203, 0x204, 0x205, 0x206, 0x207, 0x208, 0x209, 0x20a, 0x20b, 0x20c, 0x20d, 0x20e, 0x20f,
	// The deadline goes last: KVM arms the timer against the TSC it has at that moment.
	msrTSCDeadline,
}

func (c *vcpu) saveMSRs() ([]kvm.MSR, error) {
	msrs := make([]kvm.MSR, len(savedMSRs))
	for i, index := range savedMSRs {
		msrs[i].Index = index
	}
	msrs, err := c.getMSRs(msrs)
	// A deadline that has just fired reads as zero, with the interrupt in neither
	// it nor the APIC. Firing once more is harmless; never firing hangs the guest.
	if last := len(msrs) - 1; last > 0 && msrs[last] == (kvm.MSR{Index: msrTSCDeadline}) {
		msrs[last].Data = msrs[0].Data
	}
	return msrs, err
}

// restoreMSRs passes over any that are not in savedMSRs. A stored state may hold all
// that its host's KVM listed.
func (c *vcpu) restoreMSRs(stored []kvm.MSR) error {
	return c.setMSRs(slices.DeleteFunc(slices.Clone(stored), func(m kvm.MSR) bool { return !slices.Contains(savedMSRs[:], m.Index) }))
}

// getMSRs leaves out those that KVM refuses: they are for features that this
// host or this guest lacks.
func (c *vcpu) getMSRs(msrs []kvm.MSR) ([]kvm.MSR, error) {
	for done := 0; done < len(msrs); {
		n, err := c.GetMSRs(msrs[done:])
		if err != nil {
			return nil, err
		}
		done += n
		if done < len(msrs) && n < kvm.MaxMSRs {
			msrs = slices.Delete(msrs, done, done+1)
		}
	}
	return msrs, nil
}

// setMSRs lets KVM refuse only zeros, which mean that a feature is not in use.
func (c *vcpu) setMSRs(msrs []kvm.MSR) error {
	for len(msrs) > 0 {
		n, err := c.SetMSRs(msrs)
		if err != nil {
			return err
		}
		msrs = msrs[n:]
		if len(msrs) > 0 && n < kvm.MaxMSRs {
			if msrs[0].Data != 0 {
				return fmt.Errorf("%w: MSR %#x cannot be set to %#x", ErrCPU, msrs[0].Index, msrs[0].Data)
			}
			msrs = msrs[1:]
		}
	}
	return nil
}
