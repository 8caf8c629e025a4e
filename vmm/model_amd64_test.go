package vmm

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

func offer(t *testing.T, m Model, host []kvm.CPUIDEntry) []kvm.CPUIDEntry {
	t.Helper()
	chosen, err := m.choose(host, false)
	require.NoError(t, err)
	return describeCPU(host, chosen)
}

// lacking returns a host without the named features.
func lacking(host []kvm.CPUIDEntry, names string) []kvm.CPUIDEntry {
	gone := featuresNamed(names)
	for i, w := range featureWords {
		host = changed(host, w.function, w.index, func(e *kvm.CPUIDEntry) { *registers(e)[w.register] &^= gone[i] })
	}
	return host
}

func namesIn(table []kvm.CPUIDEntry) []string { return strings.Fields(featuresOf(table).String()) }

func TestEveryListedFeatureHasABit(t *testing.T) {
	for name := range strings.FieldsSeq(emulatedFeatures + hostFeatures + intelFeatures + amdFeatures + forbiddenFeatures + " " + hiddenUnderQEMU) {
		assert.NotZero(t, featuresNamed(name), name)
	}
	// From the vendors' manuals, at the far end of their words.
	table := offer(t, ModelHost, intelTable())
	for name, bit := range map[string]uint32{
		"rdrand": findLeaf(table, 1, 0).ECX >> 30, "avx512vl": findLeaf(table, 7, 0).EBX >> 31, "movdir64b": findLeaf(table, 7, 0).ECX >> 28,
		"avx_ifma": findLeaf(table, 7, 1).EAX >> 23, "prefetchiti": findLeaf(table, 7, 1).EDX >> 14, "lm": findLeaf(table, 0x8000_0001, 0).EDX >> 29,
	} {
		assert.EqualValues(t, 1, bit&1, name)
	}
	assert.EqualValues(t, 0x0100_2aeb, findLeaf(table, 0x4000_0001, 0).EAX)
}

func TestGuestsAreOfferedOnlyWhatIsChosen(t *testing.T) {
	future := []kvm.CPUIDEntry{fullLeaf(7, 2), fullLeaf(0x1d, 0), fullLeaf(0x24, 0), fullLeaf(0x8000_0021, 0), fullLeaf(0xc000_0001, 0)}
	for _, host := range [][]kvm.CPUIDEntry{intelTable(), amdTable()} {
		table := offer(t, "", append(host, future...))
		offered := namesIn(table)
		assert.NotContains(t, strings.Join(offered, " "), "CPUID[", "a bit that has no name")
		for name := range strings.FieldsSeq(forbiddenFeatures + " hle rtm tsxldtrk rdseed xsaves dts dtes64 mpx 3dnow xop amd_ssb_no la57") {
			assert.NotContains(t, offered, name)
		}
		for _, e := range append(future, leaf(0xa, 0, 0, 0, 0, 0), leaf(0x12, 0, 0, 0, 0, 0), leaf(0x8000_0007, 0, 0, 0, 0, 0), leaf(0x8000_000a, 0, 0, 0, 0, 0)) {
			assert.Zero(t, findLeaf(table, e.Function, e.Index), "%#x.%d", e.Function, e.Index)
		}
		// Linux 6.1 on Sapphire Rapids offers half of AMX's state, which XSETBV refuses.
		assert.Equal(t, [4]uint32{0x2e7, 2696, 2696}, values(findLeaf(table, 0xd, 0)))
		assert.Equal(t, [4]uint32{0x7}, values(findLeaf(table, 0xd, 1)), "no state that IA32_XSS turns on")
		assert.Zero(t, findLeaf(table, 0xd, 17))
	}
}

func TestAnUpdateThatHidesFeaturesStrandsNothing(t *testing.T) {
	for _, host := range [][]kvm.CPUIDEntry{intelTable(), amdTable()} {
		updated := lacking(host, "hle rtm tsxldtrk rdseed xsaves dts dtes64 waitpkg mpx amd_ssb_no")
		assert.NoError(t, checkCPUID(offer(t, ModelHost, host), updated))
	}
}

func TestALevelIsTheSameOnEveryHostThatHasIt(t *testing.T) {
	newest := intelTable()
	older := newest
	for _, c := range []struct {
		model, above Model
		dropped      string
		components   uint32
	}{
		{ModelV4, "", "avx_vnni avx512_fp16 sha_ni gfni pku fsrm", 0xe7},
		{ModelV3, ModelV4, "avx512f avx512bw avx512cd avx512dq avx512vl adx smap xsavec", 0x7},
		{ModelV2, ModelV3, "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave xsaveopt fsgsbase smep rdrand pdpe1gb", 0},
	} {
		older = lacking(older, c.dropped)
		guest := offer(t, c.model, newest)
		assert.Equal(t, guest, offer(t, c.model, older), c.model)
		assert.NoError(t, checkCPUID(guest, older), c.model)
		assert.ErrorIs(t, checkCPUID(offer(t, ModelHost, newest), older), ErrCPU)
		assert.Equal(t, c.components, findLeaf(guest, 0xd, 0).EAX)
		if c.above != "" {
			_, err := c.above.choose(older, false)
			assert.ErrorIs(t, err, ErrCPU)
			assert.ErrorContains(t, err, strings.Fields(c.dropped)[0]+" ")
		}
	}
}

func TestALevelNeedsNoneOfAMDsRepeatedBits(t *testing.T) {
	host := changed(intelTable(), 0x8000_0001, 0, func(e *kvm.CPUIDEntry) { e.EDX = 0x2c10_0800 })
	assert.Contains(t, namesIn(offer(t, ModelV2, host)), "fpu")
}

func TestTheHostCPUThatAsksMakesNoDifference(t *testing.T) {
	other := changed(intelTable(), 1, 0, func(e *kvm.CPUIDEntry) { e.EBX += 1 << 24 })
	other = changed(changed(other, 0xb, 0, func(e *kvm.CPUIDEntry) { e.EDX++ }), 0x1f, 0, func(e *kvm.CPUIDEntry) { e.EDX++ })
	assert.Equal(t, offer(t, ModelHost, intelTable()), offer(t, ModelHost, other))
}

func TestParavirtualEOIIsHiddenOnlyUnderQEMU(t *testing.T) {
	for _, qemu := range []bool{false, true} {
		chosen, err := ModelHost.choose(amdTable(), qemu)
		require.NoError(t, err)
		assert.Equal(t, !qemu, slices.Contains(CPU{chosen: chosen}.Features(), "kvm_pv_eoi"))
	}
}

func TestParseModel(t *testing.T) {
	for text, want := range map[string]Model{"host": ModelHost, "v3": ModelV3, "X86_64-V2": ModelV2, " x86-64-v4\r\n": ModelV4} {
		got, err := ParseModel(text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, text := range []string{"", "v1", "x86-64", "skylake"} {
		_, err := ParseModel(text)
		assert.ErrorContains(t, err, "use host, x86-64-v2")
	}
}
