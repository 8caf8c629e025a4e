package vmm

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// sampleState is what testdata/state-format-1 holds, which must never be made anew.
func sampleState() *state {
	return &state{
		memory: 128 << 20, cpuid: []kvm.CPUIDEntry{leaf(1, 2, 3, 4, 5, 6)}, tscKHz: 2_500_000, clock: 7,
		chips:  [kvm.IRQChips]kvm.IRQChip{{0}, {1}, {2, 519: 8}},
		serial: serialState{[8]byte{9}, [2]byte{10}, iirTHRI},
		vcpus: []vcpuState{{
			mpState: 3, regs: kvm.Regs{RAX: 11, RFLAGS: 12}, sregs: kvm.Sregs{CR3: 13},
			xsave: bytes.Repeat([]byte{14}, 11008), // as with AMX
			xcrs:  kvm.XCRs{15}, debug: kvm.DebugRegs{16}, lapic: kvm.LAPIC{17}, msrs: []kvm.MSR{{Index: 18, Data: 19}}, events: kvm.Events{20},
		}},
		transports: []virtio.State{{
			Status: 21, DriverFeatures: 22, DeviceFeatureSel: 23, DriverFeatureSel: 24, QueueSel: 25, Interrupts: 26,
			Queues: []virtio.QueueState{{Ready: true, Size: 27, Desc: 28, Avail: 29, Used: 30, NextAvail: 31, NextUsed: 32}},
		}},
	}
}

func TestFormat1StateOpens(t *testing.T) {
	data, err := os.ReadFile("testdata/state-format-1")
	require.NoError(t, err)
	got, err := decodeState(data)
	require.NoError(t, err)
	assert.Equal(t, sampleState(), got)
}

func TestDamagedStateIsRefused(t *testing.T) {
	data := sampleState().encode()
	for n := len(data) - 1; n >= 0; n -= 1 + (len(data)-n)/50 {
		_, err := decodeState(data[:n])
		require.ErrorIs(t, err, ErrCorrupt, "%d bytes", n)
	}
	_, err := decodeState(append(bytes.Clone(data), 0))
	assert.ErrorIs(t, err, ErrCorrupt)
	for offset, want := range map[int]error{0: ErrCorrupt, 8: ErrVersion, 27: ErrCorrupt} {
		damaged := bytes.Clone(data)
		damaged[offset] = 0xff
		_, err := decodeState(damaged)
		assert.ErrorIs(t, err, want, "byte %d", offset)
	}
}

func FuzzState(f *testing.F) {
	small := sampleState()
	small.vcpus[0].xsave = nil
	f.Add(small.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if s, err := decodeState(data); err == nil {
			require.Equal(t, data, s.encode())
		}
	})
}
