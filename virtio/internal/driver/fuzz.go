package driver

import (
	"encoding/binary"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/virtio"
)

// A script is a fuzzer's bytes, read as a series of these steps.
const (
	stepRequest = iota // queue, split, length, room, then the data
	stepPoke           // queue, offset in its rings, value
	stepSet            // register, value
	stepSettle
	stepCount

	maxSteps = 200
)

// Seed returns the script for one request with data to read and room to write.
// Scripts can be joined.
func Seed(queue int, data []byte, room int) []byte {
	script := []byte{stepRequest, byte(queue), 0}
	script = binary.LittleEndian.AppendUint16(script, uint16(len(data)))
	script = binary.LittleEndian.AppendUint16(script, uint16(room))
	return append(append(script, data...), stepSettle)
}

// SeedPoke returns the script that overwrites a byte of a queue's rings.
func SeedPoke(queue, offset int, value byte) []byte {
	return []byte{stepPoke, byte(queue), byte(offset), byte(offset >> 8), value}
}

// SeedSet returns the script that writes a register.
func SeedSet(register int, value uint32) []byte {
	return binary.LittleEndian.AppendUint32([]byte{stepSet, byte(register / 4)}, value)
}

type script []byte

func (s *script) bytes(n int) (b []byte) {
	n = min(n, len(*s))
	b, *s = (*s)[:n], (*s)[n:]
	return b
}

func (s *script) number(width int) int {
	var b [4]byte
	copy(b[:], s.bytes(width))
	return int(binary.LittleEndian.Uint32(b[:]))
}

// Play runs a script against a started device. The device must come to rest
// after each step, and show a failure in its status exactly when it has one.
func (d *Driver) Play(input []byte) {
	s := script(input)
	for step := 0; len(s) > 0 && step < maxSteps; step++ {
		switch s.number(1) % stepCount {
		case stepRequest:
			q := d.Queues[s.number(1)%len(d.Queues)]
			split, length, room := s.number(1), s.number(2), s.number(2)
			data := s.bytes(length)
			r := Request{
				Read:  [][]byte{data[:min(split, len(data))], data[min(split, len(data)):]},
				Write: []int{min(split, room), room - min(split, room)},
			}
			if q.Free() >= 4 || q.Free() > 0 && d.Features&FeatureIndirect != 0 {
				q.Add(r)
				q.Kick()
			}
		case stepPoke:
			q := d.Queues[s.number(1)%len(d.Queues)]
			d.Bytes(q.Desc+virtio.Addr(s.number(2)%ringSpace), 1)[0] = byte(s.number(1))
			d.Set(RegQueueNotify, q.index)
		case stepSet:
			d.Set(uint64(4*s.number(1)), uint32(s.number(4)))
		case stepSettle:
			d.Settle()
		}
	}
	d.Settle()
	require.Equal(d.T, d.Transport.Err() != nil, d.Get(RegStatus)&StatusNeedsReset != 0)
}
