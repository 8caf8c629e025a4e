//go:build host

package vmm

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio/rng"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

func newTestMachine(t *testing.T, cpus int) *Machine {
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	require.NoError(t, err)
	m, err := New(Config{KVM: device, CPUs: cpus, Memory: MinMemory})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()); _ = device.Close() })
	return m
}

// bootCode runs a listing, each of whose lines starts with its bytes in hex.
func bootCode(t *testing.T, listing string) *Machine {
	var code []byte
	for line := range strings.Lines(strings.TrimSpace(listing)) {
		instruction, err := hex.DecodeString(strings.Fields(line)[0])
		require.NoError(t, err)
		code = append(code, instruction...)
	}
	m := newTestMachine(t, 2)
	// A whole page, so that it is mapped as a real kernel is.
	require.NoError(t, m.Boot(memoryFile(t, kernelImage(append(code, make([]byte, pageSize)...), nil)), ""))
	m.Resume()
	return m
}

func awaitConsole(t *testing.T, m *Machine, length int) {
	t.Helper()
	if assert.Eventually(t, func() bool { return len(m.Console()) >= length }, time.Minute, time.Millisecond) {
		return
	}
	m.Pause()
	s, err := m.vcpus[0].save(4096, 0)
	t.Fatalf("ended: %v; read: %v\nMP state %d\n%#v\n%#v\nMSRs %x", m.cause, err, s.mpState, s.regs, s.events, s.msrs)
}

// moved ends m, and returns a paused copy.
func moved(t *testing.T, m *Machine, layers *[]int) *Machine {
	m.Pause()
	saved, err := m.Save()
	require.NoError(t, err)
	*layers = append(*layers, saveLayer(t, m, openPagemap(t)))
	require.NoError(t, m.Close())
	next := newTestMachine(t, 2)
	require.NoError(t, next.MapLayers(*layers...))
	require.NoError(t, next.Restore(saved))
	return next
}

func restores() int {
	if os.Getenv("BULKHEAD_SOAK") != "" {
		return 200
	}
	return 25
}

func TestHostMachineSaysWhyItEnded(t *testing.T) {
	const reset = "b0fe mov al, 0xfe\ne664 out 0x64, al\n"
	assert.ErrorIs(t, bootCode(t, "0f0b ud2").Wait(), ErrTripleFault)
	assert.ErrorIs(t, bootCode(t, reset).Wait(), ErrReset)
	// KVM cannot fetch an instruction from where there is no memory.
	assert.ErrorIs(t, bootCode(t, "b800000020 mov eax, 0x20000000\nffe0 jmp rax").Wait(), ErrExit)

	listing := "66baf803 mov dx, 0x3f8\n"
	for _, b := range []byte("Kernel panic - not syncing: \x1bwhy\r\n") {
		listing += hex.EncodeToString([]byte{0xb0, b, 0xee}) + "\n"
	}
	err := bootCode(t, listing+reset).Wait()
	assert.ErrorIs(t, err, ErrPanic)
	assert.ErrorContains(t, err, `"\x1bwhy"`)
}

func TestHostPauseStopsAGuestThatNeverExits(t *testing.T) {
	m := bootCode(t, `
		66baf803 mov dx, 0x3f8
		ee       out dx, al
		fb       sti; Bochs would otherwise hold back the host's interrupts too
		48ffc3   1: inc rbx
		ebfb     jmp 1b`)
	awaitConsole(t, m, 1)
	_, err := m.Save()
	assert.ErrorContains(t, err, "not paused")
	count := func() uint64 {
		regs, err := m.vcpus[0].Regs()
		require.NoError(t, err)
		return regs.RBX
	}
	m.Pause()
	stopped := count()
	require.Equal(t, stopped, count())
	for count() == stopped {
		m.Resume()
		time.Sleep(time.Millisecond) // on one CPU it would never get a turn
		m.Pause()
	}
	require.NoError(t, m.Close())
	assert.ErrorIs(t, m.Wait(), ErrClosed)
}

// An access that is saved half done would be repeated or lost.
func TestHostRestoreLosesNoExit(t *testing.T) {
	m := bootCode(t, `
		66baff03 mov dx, 0x3ff; the UART's scratch register holds the count
		ec       1: in al, dx
		38d8     cmp al, bl
		7402     je 2f
		0f0b     ud2
		ffc3     2: inc ebx
		88d8     mov al, bl
		ee       out dx, al
		b2f8     mov dl, 0xf8
		ee       out dx, al
		b2ff     mov dl, 0xff
		31c0     xor eax, eax
		ebeb     jmp 1b`)
	var layers []int
	last := byte(0)
	for range restores() {
		awaitConsole(t, m, 3)
		old := m
		m = moved(t, m, &layers)
		log := old.Console()
		if len(log) == ConsoleSize { // its start has been overwritten
			last = log[0] - 1
		}
		for _, b := range log {
			last++
			require.Equal(t, last, b)
		}
		m.Resume()
	}
}

func TestHostRestoreKeepsTimerAndVectors(t *testing.T) {
	m := bootCode(t, `
		0f20e0               mov rax, cr4
		0d00020400           or eax, OSFXSR | OSXSAVE
		0f22e0               mov cr4, rax
		b80d000000           mov eax, 0xd; the state components that there are
		31c9                 xor ecx, ecx
		0fa2                 cpuid
		31c9                 xor ecx, ecx
		0f01d1               xsetbv
		c5fe6f042500001000   vmovdqu ymm0, [0x100000]
		b91b000000           mov ecx, IA32_APIC_BASE
		0f32                 rdmsr
		0d000c0000           or eax, ENABLE | X2APIC
		0f30                 wrmsr
		31d2                 xor edx, edx
		b90f080000           mov ecx, X2APIC_SVR
		b8ff010000           mov eax, ENABLE | 0xff
		0f30                 wrmsr
		b932080000           mov ecx, X2APIC_LVT_TIMER
		b820000400           mov eax, TSC_DEADLINE | 32
		0f30                 wrmsr
		488d0535000000       lea rax, [rip + tick]
		6689042500020200     mov [0x20200], ax; the gate of vector 32
		c70425020202001000008e mov dword [0x20202], INTERRUPT_GATE << 16 | 0x10
		c604250602020010     mov byte [0x20206], 0x10
		66c7042500100200ff0f mov word [0x21000], 0xfff
		c604250410020002     mov byte [0x21004], 2
		0f011c2500100200     lidt [0x21000]
		bc00900000           tick: mov esp, 0x9000
		b90b080000           mov ecx, X2APIC_EOI
		31c0                 xor eax, eax
		31d2                 xor edx, edx
		0f30                 wrmsr
		c5fe7f042500200200   vmovdqu [0x22000], ymm0
		0f31                 rdtsc
		0500001000           add eax, 1 << 20
		83d200               adc edx, 0
		b9e0060000           mov ecx, IA32_TSC_DEADLINE
		0f30                 wrmsr
		66baf803             mov dx, 0x3f8
		ee                   out dx, al
		fb                   sti
		f4                   1: hlt
		ebfd                 jmp 1b`)
	var layers []int
	for range restores() {
		awaitConsole(t, m, 3)
		m = moved(t, m, &layers)
		clear(m.memory.data[0x22000:][:32])
		m.Resume()
		awaitConsole(t, m, 2)
		m.Pause()
		require.True(t, bytes.Equal(m.memory.data[1<<20:][:32], m.memory.data[0x22000:][:32]), "both halves of YMM0")
		m.Resume()
	}
}

// Each page holds the count of passes, so those of a true copy differ by at most one step.
func TestHostDraftKeepsUpWithAGuestThatWrites(t *testing.T) {
	const start, end = 0x30000, 0x90000
	m := bootCode(t, `
		66baf803       mov dx, 0x3f8
		ee             out dx, al
		fb             sti; Bochs would otherwise hold back the host's interrupts too
		bf00000300     1: mov edi, 0x30000
		ff07           2: inc dword [rdi]
		81c700100000   add edi, 0x1000
		81ff00000900   cmp edi, 0x90000
		72f0           jb 2b
		ebe9           jmp 1b`)
	awaitConsole(t, m, 1)
	pagemap := openPagemap(t)
	passes := func(m *Machine, at int) uint32 { return binary.LittleEndian.Uint32(m.memory.data[at:]) }
	var layers []int
	for range layer.MaxDepth {
		draft, out := m.NewDraft(), int(memoryFile(t, nil).Fd())
		require.NoError(t, draft.Copy(out, pagemap))
		for before := passes(m, start); passes(m, start) < before+2; {
			time.Sleep(time.Millisecond)
		}
		m.Pause()
		require.NoError(t, draft.Finish(out, pagemap))
		layers = append(layers, out)
		child := memoryOnly(t, m.memory.size())
		require.NoError(t, child.MapLayers(layers...))
		require.True(t, bytes.Equal(m.memory.data, child.memory.data))
		require.LessOrEqual(t, passes(child, start)-passes(child, end-pageSize), uint32(1))

		rebase, err := draft.Rebase(nil, out)
		require.NoError(t, err)
		m.Resume()
		require.NoError(t, draft.Close())
		for !rebase.Done() {
			require.NoError(t, rebase.Step(pagemap))
		}
	}
}

func TestHostRestoreKeepsTheTSCOfAYoungGuest(t *testing.T) {
	tsc := func(m *Machine) uint64 {
		msrs, err := m.vcpus[1].getMSRs([]kvm.MSR{{Index: msrTSC}})
		require.NoError(t, err)
		return msrs[0].Data
	}
	m := bootCode(t, "f4 hlt")
	m.Pause()
	saved, err := m.Save()
	require.NoError(t, err)
	s, err := decodeState(saved)
	require.NoError(t, err)

	// After one write, a later KVM treats the next as an older one treats the first.
	next := newTestMachine(t, 2)
	require.NoError(t, next.vcpus[0].setMSRs([]kvm.MSR{{Index: msrTSC, Data: 1}}))
	young := tsc(next) + uint64(s.tscKHz)*900
	for _, c := range s.vcpus {
		c.msrs[0].Data = young
	}
	require.NoError(t, next.Restore(s.encode()))
	assert.GreaterOrEqual(t, tsc(next), young)
}

func TestHostDevicesComeBeforeTheGuestAndWithinTheLimit(t *testing.T) {
	m := newTestMachine(t, 1)
	assert.ErrorContains(t, m.AddDevices(make([]Device, MaxDevices+1)...), "the limit")
	require.NoError(t, m.AddDevices(Device{Device: rng.New()}))
	require.NoError(t, m.AddDevices(Device{Device: rng.New()}))
	assert.Contains(t, m.deviceArguments(), "0xd0001000:6")
	m = bootCode(t, "f4 hlt")
	m.Pause()
	assert.ErrorContains(t, m.AddDevices(Device{Device: rng.New()}), "no more")
}

func TestHostRestoreRefusesAnotherMachine(t *testing.T) {
	m := bootCode(t, "f4 hlt")
	m.Pause()
	saved, err := m.Save()
	require.NoError(t, err)
	assert.ErrorIs(t, newTestMachine(t, 1).Restore(saved), ErrCorrupt)

	s, err := decodeState(saved)
	require.NoError(t, err)
	assert.EqualValues(t, msrTSC, s.vcpus[0].msrs[0].Index)
	assert.EqualValues(t, msrTSCDeadline, s.vcpus[0].msrs[len(s.vcpus[0].msrs)-1].Index)
	for i := range s.cpuid {
		if s.cpuid[i].Function == leafFeatures {
			s.cpuid[i].ECX |= 1 << 16 // reserved
		}
	}
	assert.ErrorIs(t, newTestMachine(t, 2).Restore(s.encode()), ErrCPU)
}

// Format 1 may hold every MSR that KVM listed. On Intel that includes one that KVM
// reads out and will not take back.
func TestHostStateWithKVMsWholeListRestores(t *testing.T) {
	m := bootCode(t, "f4 hlt")
	m.Pause()
	saved, err := m.Save()
	require.NoError(t, err)
	s, err := decodeState(saved)
	require.NoError(t, err)
	const perfCapabilities, unknown = 0x345, 0xdead
	for i := range s.vcpus {
		c := &s.vcpus[i]
		c.msrs = slices.Insert(c.msrs, 1, kvm.MSR{Index: perfCapabilities, Data: 0x2000}, kvm.MSR{Index: unknown, Data: 1})
	}
	assert.NoError(t, newTestMachine(t, 2).Restore(s.encode()))
}

func TestHostRestoreKeepsTheMSRsThatLinuxSets(t *testing.T) {
	set := []kvm.MSR{
		{Index: 0x174, Data: 0x10}, {Index: 0x175, Data: 0x1000}, {Index: 0x176, Data: 0x2000}, // SYSENTER
		{Index: 0xc000_0081, Data: 0x23 << 48}, {Index: 0xc000_0082, Data: 0x3000}, {Index: 0xc000_0083, Data: 0x4000}, {Index: 0xc000_0084, Data: 0x200}, // SYSCALL
		{Index: 0xc000_0102, Data: 0x5000}, {Index: 0xc000_0103, Data: 7}, {Index: 0x277, Data: 0x0407050600070106}, {Index: 0x20f, Data: 0x800},
		{Index: 0x4b56_4d01, Data: 0x30001}, {Index: 0x4b56_4d03, Data: 0x31001}, {Index: 0x4b56_4d04, Data: 0x32001},
	}
	m := bootCode(t, "f4 hlt")
	m.Pause()
	require.NoError(t, m.vcpus[1].setMSRs(set))
	got := make([]kvm.MSR, len(set))
	for i := range set {
		got[i].Index = set[i].Index
	}
	got, err := moved(t, m, new([]int)).vcpus[1].getMSRs(got)
	require.NoError(t, err)
	assert.Equal(t, set, got)
}

func TestHostOnlyQEMUHidesParavirtualEOI(t *testing.T) {
	cpuinfo, err := os.ReadFile("/proc/cpuinfo")
	require.NoError(t, err)
	cpu, err := OfferedCPU(newTestMachine(t, 1).system, ModelHost)
	require.NoError(t, err)
	assert.Equal(t, !bytes.Contains(cpuinfo, []byte("QEMU TCG CPU")), slices.Contains(cpu.Features(), "kvm_pv_eoi"))
}

func TestHostWrittenPagesAreFound(t *testing.T) { TestWrittenPagesAreFound(t) }
