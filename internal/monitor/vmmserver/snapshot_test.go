package vmmserver

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

const format1Streams = "\x09\x00\x00\x00\x01\x00\x00\x00\x08\x00\x00\x00\x07\x00\x00\x00rest"

func TestFormat1StreamsOpen(t *testing.T) {
	state, rest, err := cutStreams([]byte(format1Streams))
	require.NoError(t, err)
	require.Equal(t, vsock.State{LastHostPort: 9, Streams: []vsock.Ports{{Host: 8, Guest: 7}}}, state)
	require.Equal(t, "rest", string(rest))
}

func FuzzStreams(f *testing.F) {
	f.Add([]byte(format1Streams))
	f.Add([]byte(format1Streams[:15]))
	f.Fuzz(func(t *testing.T, data []byte) {
		state, rest, err := cutStreams(data)
		if err != nil {
			require.ErrorIs(t, err, vmm.ErrCorrupt)
			return
		}
		require.Equal(t, data, append(appendStreams(nil, state), rest...))
	})
}
