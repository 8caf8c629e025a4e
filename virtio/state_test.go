package virtio_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

func TestRestoreRepeatsALostKick(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	d.Queues[0].Add(ping("x"))
	d.Queues[0].Kick()
	d.Migrate(&echo{})
	d.Settle()
	require.Len(t, d.Queues[0].TakeAll(), 1)
}

func TestRestoreRepeatsALostInterruptButNotTheRequest(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	d.Queues[0].Add(ping("x"))
	d.Queues[0].Kick()
	_, err := d.Loop.Step()
	require.NoError(t, err)
	e := &echo{}
	d.Migrate(e)
	d.Settle()
	require.Len(t, d.Queues[0].TakeAll(), 1)
	require.Zero(t, e.served)
}

func TestAGuestSavedDuringSetUpCarriesOn(t *testing.T) {
	d := driver.New(t, &echo{})
	d.Prepare(driver.Options{})
	d.Migrate(&echo{})
	d.Ready()
	requireEcho(d)
}

func TestAFailedDeviceStaysFailedWhenRestored(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	d.Queues[0].Publish(echoSize)
	d.Queues[0].Kick()
	d.RequireFailure(virtio.ErrMalformed)
	d.Migrate(&echo{})
	require.Error(t, d.Transport.Err())
	d.Start(driver.Options{})
	requireEcho(d)
}

func TestACorruptStateIsRefused(t *testing.T) {
	for name, corrupt := range map[string]func(*virtio.State){
		"queue missing":   func(s *virtio.State) { s.Queues = s.Queues[:1] },
		"unknown feature": func(s *virtio.State) { s.DriverFeatures |= 1 << 40 },
		"never agreed":    func(s *virtio.State) { s.Status &^= driver.StatusFeaturesOK },
		"queue too large": func(s *virtio.State) { s.Queues[1].Size = 4 },
		"ring outside":    func(s *virtio.State) { s.Queues[1].Used = 1 << 40 },
		"indices apart":   func(s *virtio.State) { s.Queues[0].NextUsed++ },
	} {
		t.Run(name, func(t *testing.T) {
			d := driver.Boot(t, &echo{}, driver.Options{})
			state := d.Transport.Save()
			corrupt(&state)
			d.Plug(&echo{})
			require.Error(t, d.Transport.Restore(state))
			require.Zero(t, d.Get(driver.RegStatus))
		})
	}
}

func TestARunningTransportCannotBeRestored(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	require.ErrorContains(t, d.Transport.Restore(d.Transport.Save()), "only a new")
}

func FuzzState(f *testing.F) {
	seed, err := json.Marshal(driver.Boot(f, &echo{}, driver.Options{}).Transport.Save())
	require.NoError(f, err)
	f.Add(seed)
	f.Add([]byte(`{"Status":64,"Interrupts":7,"QueueSel":9,"Queues":[{"Ready":true},{}]}`))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var state virtio.State
		if json.Unmarshal(encoded, &state) != nil {
			return
		}
		d := driver.Boot(t, &echo{}, driver.Options{})
		d.Queues[0].Add(ping("x"))
		d.Plug(&echo{})
		if d.Transport.Restore(state) == nil {
			state.Interrupts &= 3
			require.Equal(t, state, d.Transport.Save())
		}
		d.Settle()
		d.Start(driver.Options{})
		requireEcho(d)
	})
}
