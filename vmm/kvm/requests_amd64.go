package kvm

// Request numbers from linux/kvm.h. Bits 16 to 29 hold the argument's size.
var (
	reqRun                 = request{"KVM_RUN", 0xae80}
	reqGetAPIVersion       = request{"KVM_GET_API_VERSION", 0xae00}
	reqCreateVM            = request{"KVM_CREATE_VM", 0xae01}
	reqCheckExtension      = request{"KVM_CHECK_EXTENSION", 0xae03}
	reqGetVCPUMmapSize     = request{"KVM_GET_VCPU_MMAP_SIZE", 0xae04}
	reqGetSupportedCPUID   = request{"KVM_GET_SUPPORTED_CPUID", 0xc008ae05}
	reqCreateVCPU          = request{"KVM_CREATE_VCPU", 0xae41}
	reqSetUserMemoryRegion = request{"KVM_SET_USER_MEMORY_REGION", 0x4020ae46}
	reqGetDirtyLog         = request{"KVM_GET_DIRTY_LOG", 0x4010ae42}
	reqSetTSSAddr          = request{"KVM_SET_TSS_ADDR", 0xae47}
	reqCreateIRQChip       = request{"KVM_CREATE_IRQCHIP", 0xae60}
	reqGetIRQChip          = request{"KVM_GET_IRQCHIP", 0xc208ae62}
	reqSetIRQChip          = request{"KVM_SET_IRQCHIP", 0x8208ae63}
	reqIRQFD               = request{"KVM_IRQFD", 0x4020ae76}
	reqIOEventFD           = request{"KVM_IOEVENTFD", 0x4040ae79}
	reqSetClock            = request{"KVM_SET_CLOCK", 0x4030ae7b}
	reqGetClock            = request{"KVM_GET_CLOCK", 0x8030ae7c}
	reqGetRegs             = request{"KVM_GET_REGS", 0x8090ae81}
	reqSetRegs             = request{"KVM_SET_REGS", 0x4090ae82}
	reqGetSregs            = request{"KVM_GET_SREGS", 0x8138ae83}
	reqSetSregs            = request{"KVM_SET_SREGS", 0x4138ae84}
	reqGetMSRs             = request{"KVM_GET_MSRS", 0xc008ae88}
	reqSetMSRs             = request{"KVM_SET_MSRS", 0x4008ae89}
	reqGetLAPIC            = request{"KVM_GET_LAPIC", 0x8400ae8e}
	reqSetLAPIC            = request{"KVM_SET_LAPIC", 0x4400ae8f}
	reqSetCPUID2           = request{"KVM_SET_CPUID2", 0x4008ae90}
	reqGetMPState          = request{"KVM_GET_MP_STATE", 0x8004ae98}
	reqSetMPState          = request{"KVM_SET_MP_STATE", 0x4004ae99}
	reqGetVCPUEvents       = request{"KVM_GET_VCPU_EVENTS", 0x8040ae9f}
	reqSetVCPUEvents       = request{"KVM_SET_VCPU_EVENTS", 0x4040aea0}
	reqGetDebugRegs        = request{"KVM_GET_DEBUGREGS", 0x8080aea1}
	reqSetDebugRegs        = request{"KVM_SET_DEBUGREGS", 0x4080aea2}
	reqSetTSCKHz           = request{"KVM_SET_TSC_KHZ", 0xaea2}
	reqGetTSCKHz           = request{"KVM_GET_TSC_KHZ", 0xaea3}
	reqGetXSAVE            = request{"KVM_GET_XSAVE", 0x9000aea4}
	reqGetXSAVE2           = request{"KVM_GET_XSAVE2", 0x9000aecf}
	reqSetXSAVE            = request{"KVM_SET_XSAVE", 0x5000aea5}
	reqGetXCRs             = request{"KVM_GET_XCRS", 0x8188aea6}
	reqSetXCRs             = request{"KVM_SET_XCRS", 0x4188aea7}
	reqKVMClockCtrl        = request{"KVM_KVMCLOCK_CTRL", 0xaead}
	reqSetPMUEventFilter   = request{"KVM_SET_PMU_EVENT_FILTER", 0x4020aeb2}
	reqPreFaultMemory      = request{"KVM_PRE_FAULT_MEMORY", 0xc040aed5}
)

// Requests lists every ioctl that this package issues, the most frequent first,
// for a seccomp filter to allow.
func Requests() []uintptr {
	all := []request{
		reqRun, reqGetAPIVersion, reqCreateVM, reqCheckExtension,
		reqGetVCPUMmapSize, reqGetSupportedCPUID, reqCreateVCPU, reqSetUserMemoryRegion, reqSetTSSAddr,
		reqCreateIRQChip, reqGetIRQChip, reqSetIRQChip, reqIRQFD, reqIOEventFD,
		reqSetClock, reqGetClock, reqGetRegs, reqSetRegs, reqGetSregs,
		reqSetSregs, reqGetMSRs, reqSetMSRs, reqGetLAPIC, reqSetLAPIC,
		reqSetCPUID2, reqGetMPState, reqSetMPState, reqGetVCPUEvents, reqSetVCPUEvents,
		reqGetDebugRegs, reqSetDebugRegs, reqSetTSCKHz, reqGetTSCKHz, reqGetXSAVE,
		reqGetXSAVE2, reqSetXSAVE, reqGetXCRs, reqSetXCRs, reqKVMClockCtrl,
		reqSetPMUEventFilter, reqPreFaultMemory, reqGetDirtyLog,
	}
	numbers := make([]uintptr, len(all))
	for i, req := range all {
		numbers[i] = req.number
	}
	return numbers
}
