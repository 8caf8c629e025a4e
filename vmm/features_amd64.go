package vmm

import (
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

const (
	eax = iota
	ebx
	ecx
	edx
)

// featureWord is a register of CPUID in which each bit is a feature.
type featureWord struct {
	function, index uint32
	register        int
	// names has one for each bit, from bit 0 on. They are those of Linux's
	// asm/cpufeatures.h, where that has one.
	names string
}

var featureWords = [...]featureWord{
	{leafFeatures, 0, ecx, "pni pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 cid sdbg fma cx16 xtpr pdcm - pcid dca sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave osxsave avx f16c rdrand hypervisor"},
	{leafFeatures, 0, edx, "fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov pat pse36 pn clflush - dts acpi mmx fxsr sse sse2 ss ht tm ia64 pbe"},
	{leafExtFeatures, 0, ebx, "fsgsbase tsc_adjust sgx bmi1 hle avx2 fdp_excptn_only smep bmi2 erms invpcid rtm cqm zero_fcs_fds mpx rdt_a avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb intel_pt avx512pf avx512er avx512cd sha_ni avx512bw avx512vl"},
	{leafExtFeatures, 0, ecx, "- avx512vbmi umip pku ospke waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq avx512_vnni avx512_bitalg tme avx512_vpopcntdq - la57 - - - - - rdpid - bus_lock_detect cldemote - movdiri movdir64b enqcmd sgx_lc"},
	{leafExtFeatures, 0, edx, "- - avx512_4vnniw avx512_4fmaps fsrm - - - avx512_vp2intersect srbds_ctrl md_clear rtm_always_abort - tsx_force_abort serialize hybrid_cpu tsxldtrk - pconfig arch_lbr ibt - amx_bf16 avx512_fp16 amx_tile amx_int8 spec_ctrl intel_stibp flush_l1d arch_capabilities core_capabilities spec_ctrl_ssbd"},
	{leafExtFeatures, 1, eax, "sha512 sm3 sm4 - avx_vnni avx512_bf16 - cmpccxadd arch_perfmon_ext - fzrm fsrs fsrc - - - - fred lkgs wrmsrns - amx_fp16 - avx_ifma - - lam"},
	{leafExtFeatures, 1, edx, "- - - - avx_vnni_int8 avx_ne_convert - - amx_complex - avx_vnni_int16 - - - prefetchiti - - - - avx10"},
	{leafXSAVE, 1, eax, "xsaveopt xsavec xgetbv1 xsaves xfd"},
	{leafKVMFeatures, 0, eax, "kvmclock kvm_nop_io_delay - kvmclock2 kvm_async_pf kvm_steal_time kvm_pv_eoi kvm_pv_unhalt - kvm_pv_tlb_flush kvm_async_pf_vmexit kvm_pv_ipi kvm_poll_control kvm_pv_sched_yield kvm_async_pf_int - - - - - - - - - kvmclock_stable"},
	{leafAMDFeatures, 0, ecx, "lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw ibs xop skinit wdt - lwp fma4 tce - nodeid_msr - tbm topoext perfctr_core perfctr_nb - bpext ptsc perfctr_llc mwaitx"},
	{leafAMDFeatures, 0, edx, "fpu vme de pse tsc msr pae mce cx8 apic - syscall mtrr pge mca cmov pat pse36 - mp nx - mmxext mmx fxsr fxsr_opt pdpe1gb rdtscp - lm 3dnowext 3dnow"},
	{leafAMDSizes, 0, ebx, "clzero irperf xsaveerptr - rdpru - - - - wbnoinvd - - amd_ibpb - amd_ibrs amd_stibp - amd_stibp_always_on - - - - - amd_ppin amd_ssbd virt_ssbd amd_ssb_no cppc amd_psfd btc_no amd_ibpb_ret brs"},
}

// features is a set, with a word for each of featureWords.
type features [len(featureWords)]uint32

func registers(e *kvm.CPUIDEntry) [4]*uint32 { return [4]*uint32{&e.EAX, &e.EBX, &e.ECX, &e.EDX} }

func featuresOf(entries []kvm.CPUIDEntry) (set features) {
	for i, w := range featureWords {
		leaf := findLeaf(entries, w.function, w.index)
		set[i] = *registers(&leaf)[w.register]
	}
	return set
}

// featuresNamed reads names with space between them.
func featuresNamed(names string) (set features) {
	listed := map[string]bool{}
	for name := range strings.FieldsSeq(names) {
		listed[name] = true
	}
	for i, w := range featureWords {
		bit := uint32(1)
		for name := range strings.FieldsSeq(w.names) {
			if listed[name] {
				set[i] |= bit
			}
			bit <<= 1
		}
	}
	return set
}

func (f features) and(other features) features {
	for i := range f {
		f[i] &= other[i]
	}
	return f
}

func (f features) without(other features) features {
	for i := range f {
		f[i] &^= other[i]
	}
	return f
}

// String gives the place of a feature that has no name.
func (f features) String() string {
	var list []string
	for i, w := range featureWords {
		names := strings.Fields(w.names)
		for bit := range 32 {
			switch {
			case f[i]&(1<<bit) == 0:
			case bit >= len(names) || names[bit] == "-":
				list = append(list, fmt.Sprintf("CPUID[%#x.%d].E%cX[%d]", w.function, w.index, 'A'+w.register, bit))
			case !slices.Contains(list, names[bit]):
				list = append(list, names[bit])
			}
		}
	}
	return strings.Join(list, " ")
}
