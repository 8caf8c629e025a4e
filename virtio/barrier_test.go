package virtio

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// Each side stores its own index and then loads the other's, as a device and a driver do
// before they sleep. In no round may both miss. It takes two CPUs to see a fault.
func TestAFenceLetsNoUpdateBeMissedByBothSides(t *testing.T) {
	const rounds = 1 << 15
	var turns, indices [2][128]byte // a cache line or more each
	var seen [2][rounds]uint16
	var sides sync.WaitGroup
	for own := range 2 {
		sides.Go(func() {
			for round := uint16(1); round < rounds; round++ {
				storeRelease(turns[own][:], round)
				for spins := 1; loadAcquire(turns[1-own][:]) < round; spins++ {
					if spins%1024 == 0 {
						runtime.Gosched()
					}
				}
				seen[own][round] = publishAndLook(indices[own][:], indices[1-own][:], round)
			}
		})
	}
	sides.Wait()
	for round := 1; round < rounds; round++ {
		if int(max(seen[0][round], seen[1][round])) < round {
			require.Failf(t, "both sides missed the other's update", "in round %d", round)
		}
	}
}

//go:norace
func publishAndLook(own, other []byte, index uint16) uint16 {
	storeRelease(own, index)
	fence()
	return loadAcquire(other)
}
