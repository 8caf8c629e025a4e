package emulate

import (
	"bytes"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMailboxChannelsAreExactAndHoldBackNoOther(t *testing.T) {
	disk, err := memoryFile(nil)
	require.NoError(t, err)
	defer disk.Close()
	near, far, err := socketPair()
	require.NoError(t, err)
	defer far.Close()
	boxes := [2]*mailbox{newMailbox(outside, disk, near), newMailbox(inside, disk, far)}
	open := func(channel int) (ends [2]*os.File) {
		for i, box := range boxes {
			ends[i], err = box.carry(channel)
			require.NoError(t, err)
			t.Cleanup(func() { ends[i].Close() })
		}
		return ends
	}
	data := randomBytes(8*slotSize + 1)
	stuck, busy := open(0), open(channelCount-1)
	go stuck[0].Write(data)      //nolint:errcheck // it is read last
	go busy[0].Write(data)       //nolint:errcheck // a failure shows in what comes back
	go io.Copy(busy[1], busy[1]) //nolint:errcheck // the same
	for _, end := range []*os.File{busy[0], stuck[1]} {
		got := make([]byte, len(data))
		_, err = io.ReadFull(end, got)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
	}

	require.NoError(t, near.Close())
	_, err = busy[1].Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF, "the channels end with the bell")
}
