package kvm

// The structures of arch/x86/include/uapi/asm/kvm.h. Those that a VMM only
// carries from a Get to a Set are plain bytes.

// Regs is struct kvm_regs.
type Regs struct {
	RAX, RBX, RCX, RDX, RSI, RDI, RSP, RBP uint64
	R8, R9, R10, R11, R12, R13, R14, R15   uint64
	RIP, RFLAGS                            uint64
}

// Segment is struct kvm_segment.
type Segment struct {
	Base                                           uint64
	Limit                                          uint32
	Selector                                       uint16
	Type, Present, DPL, DB, S, L, G, AVL, Unusable uint8
	_                                              uint8
}

// DTable is struct kvm_dtable.
type DTable struct {
	Base  uint64
	Limit uint16
	_     [3]uint16
}

// Sregs is struct kvm_sregs.
type Sregs struct {
	CS, DS, ES, FS, GS, SS, TR, LDT         Segment
	GDT, IDT                                DTable
	CR0, CR2, CR3, CR4, CR8, EFER, APICBase uint64
	InterruptBitmap                         [4]uint64
}

// CPUIDEntry is struct kvm_cpuid_entry2.
type CPUIDEntry struct {
	Function, Index, Flags uint32
	EAX, EBX, ECX, EDX     uint32
	_                      [3]uint32
}

// CPUIDSignificantIndex is the flag of an entry that holds for its Index only.
const CPUIDSignificantIndex = 1

// MSR is struct kvm_msr_entry.
type MSR struct {
	Index uint32
	_     uint32
	Data  uint64
}

// IRQChip is struct kvm_irqchip. Its first byte selects the chip.
type IRQChip [520]byte

// IRQChips counts the in-kernel chips: two PICs and the I/O APIC.
const IRQChips = 3

// LAPIC is struct kvm_lapic_state.
type LAPIC [1024]byte

// Events is struct kvm_vcpu_events.
type Events [64]byte

// DebugRegs is struct kvm_debugregs.
type DebugRegs [128]byte

// XCRs is struct kvm_xcrs.
type XCRs [392]byte

// MaxCPUIDEntries and MaxMSRs are the most that KVM takes in one call.
const (
	MaxCPUIDEntries = 256
	MaxMSRs         = 255
)

type cpuidTable struct {
	count   uint32
	_       uint32
	entries [MaxCPUIDEntries]CPUIDEntry
}

type msrTable struct {
	count   uint32
	_       uint32
	entries [MaxMSRs]MSR
}

// pmuEventFilter is struct kvm_pmu_event_filter. All zeros allows no event.
type pmuEventFilter [32]byte

type clockData struct {
	clock uint64
	_     [40]byte
}
