package vmm

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// Model says which CPU features a guest is offered, and so which hosts can restore it.
type Model string

// The models. Each of the psABI's levels is the same on all hosts of a vendor that can
// offer it, and adds AES, which every server of that level has.
const (
	// ModelHost has those of this host's features that are known to be safe and lasting.
	ModelHost Model = "host"
	ModelV2   Model = "x86-64-v2"
	ModelV3   Model = "x86-64-v3"
	ModelV4   Model = "x86-64-v4"
)

// Models lists them all.
func Models() []Model { return []Model{ModelHost, ModelV2, ModelV3, ModelV4} }

// ParseModel takes a model's name in either case, or a level alone, as in "v3".
func ParseModel(text string) (Model, error) {
	name := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(text)), "_", "-")
	for _, m := range Models() {
		if name == string(m) || "x86-64-"+name == string(m) {
			return m, nil
		}
	}
	return "", fmt.Errorf("CPU model %.40q: use %s, %s, %s or %s", text, ModelHost, ModelV2, ModelV3, ModelV4)
}

const (
	// KVM itself gives these, on any CPU. An asynchronous page fault is not among
	// them, since one that is pending could not be saved.
	emulatedFeatures = `hypervisor x2apic tsc_deadline_timer tsc_adjust kvmclock kvmclock2 kvmclock_stable kvm_nop_io_delay
		kvm_steal_time kvm_pv_eoi kvm_pv_unhalt kvm_pv_tlb_flush kvm_pv_ipi kvm_pv_sched_yield `

	v2Features = `fpu de pse tsc msr pae mce cx8 apic sep mtrr pge mca cmov pat pse36 clflush mmx fxsr sse sse2 syscall nx lm rdtscp
		cx16 lahf_lm popcnt pni ssse3 sse4_1 sse4_2 aes pclmulqdq `
	v3Features = v2Features + `avx avx2 bmi1 bmi2 f16c fma abm movbe xsave xsaveopt fsgsbase smep `
	v4Features = v3Features + `avx512f avx512bw avx512cd avx512dq avx512vl `

	// These are missing on purpose, since a snapshot that had one could be stranded:
	//   - Updates to microcode or to Linux have hidden hle, rtm, tsxldtrk, rdseed, xsaves,
	//     dts, dtes64 and waitpkg.
	//   - Later CPUs have dropped mpx, 3dnow, xop, fma4, tbm, avx512_vp2intersect and the
	//     Xeon Phi's parts of AVX-512.
	//   - Bits such as amd_ssb_no say that a CPU is free of a fault, until one is found.
	hostFeatures = v4Features + `vme pcid invpcid rdrand erms fsrm fzrm fsrs fsrc adx smap umip pku rdpid pdpe1gb 3dnowprefetch
		xsavec xgetbv1 clflushopt clwb cldemote movdiri movdir64b serialize wbnoinvd cmpccxadd prefetchiti
		sha_ni sha512 sm3 sm4 gfni vaes vpclmulqdq avx_vnni avx_vnni_int8 avx_vnni_int16 avx_ifma avx_ne_convert
		avx512ifma avx512vbmi avx512_vbmi2 avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16 `
	// KVM offers each vendor's speculation controls under the other's names too, but not on every kernel.
	intelFeatures = `spec_ctrl intel_stibp spec_ctrl_ssbd md_clear flush_l1d arch_capabilities `
	amdFeatures   = `amd_ibpb amd_ibrs amd_stibp amd_ssbd cmp_legacy topoext cr8_legacy sse4a misalignsse mmxext fxsr_opt clzero xsaveerptr `

	// Not even a saved guest gets these. They widen the host's attack surface, or have
	// state that Save does not carry.
	forbiddenFeatures = `vmx svm monitor pdcm perfctr_core sgx sgx_lc shstk ibt fred xfd amx_tile amx_bf16 amx_int8 amx_fp16 amx_complex
		kvm_async_pf kvm_async_pf_vmexit kvm_async_pf_int`
)

// choose returns the model's features on a host.
func (m Model) choose(host []kvm.CPUIDEntry, qemu bool) (features, error) {
	available := featuresOf(host)
	if qemu {
		available = available.without(featuresNamed(hiddenUnderQEMU))
	}
	var needed, wanted string
	switch cmp.Or(m, ModelHost) {
	case ModelV2:
		needed = v2Features
	case ModelV3:
		needed = v3Features
	case ModelV4:
		needed = v4Features
	case ModelHost:
		wanted = hostFeatures + intelFeatures
		if isAMD(host) {
			wanted = hostFeatures + amdFeatures
		}
	default:
		return features{}, fmt.Errorf("there is no CPU model %.40q", m)
	}
	chosen := featuresNamed(emulatedFeatures + needed + wanted).and(available)
	if needed == "" {
		return chosen, nil
	}
	// AMD repeats some features in a second word, which Intel leaves clear.
	if missing := featuresNamed(needed).without(featuresNamed(chosen.String())); missing != (features{}) {
		return chosen, fmt.Errorf("%w: %s, of %s; use a host that has it, or a lower CPU model", ErrCPU, missing, m)
	}
	return chosen, nil
}

// CPU is what a guest of some model is offered on this host.
type CPU struct {
	// Identity is the same on two hosts only if they offer the same make and model of
	// CPU with the same features.
	Identity string
	chosen   features
}

// Features returns Linux's names for the features, in order.
func (c CPU) Features() []string { return slices.Sorted(strings.FieldsSeq(c.chosen.String())) }

// OfferedCPU returns ErrCPU if this host cannot offer the model.
func OfferedCPU(system *kvm.System, m Model) (CPU, error) {
	host, err := readHostCPU(system)
	if err != nil {
		return CPU{}, err
	}
	chosen, err := m.choose(host, underQEMU())
	identity := fmt.Sprintf("%x %x %x", findLeaf(host, leafVendor, 0).EBX, findLeaf(host, leafFeatures, 0).EAX, chosen[:])
	return CPU{identity, chosen}, err
}
