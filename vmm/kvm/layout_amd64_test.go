package kvm

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStructuresHaveTheSizeInTheirRequestNumber(t *testing.T) {
	for req, value := range map[request]any{
		reqSetUserMemoryRegion: userMemoryRegion{}, reqIRQFD: irqFD{}, reqIOEventFD: ioEventFD{},
		reqGetRegs: Regs{}, reqGetSregs: Sregs{}, reqGetLAPIC: LAPIC{}, reqGetVCPUEvents: Events{},
		reqGetDebugRegs: DebugRegs{}, reqGetXCRs: XCRs{}, reqGetIRQChip: IRQChip{},
		reqSetPMUEventFilter: pmuEventFilter{}, reqPreFaultMemory: preFaultMemory{}, reqGetDirtyLog: dirtyLog{},
		reqGetClock: clockData{}, reqGetMPState: uint32(0), reqGetXSAVE: [xsaveLegacySize]byte{},
	} {
		require.Equal(t, req.number>>16&0x3fff, reflect.TypeOf(value).Size(), req.name)
	}
	require.EqualValues(t, 40, reflect.TypeFor[CPUIDEntry]().Size())
	require.EqualValues(t, 16, reflect.TypeFor[MSR]().Size())
}
