package virtio_test

import (
	"bytes"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

const echoSize = 16

// echo is a device that copies what it reads to where it may write.
type echo struct {
	link   *virtio.Link
	served int
	resets int
	after  func() // called after each chain
}

func (e *echo) Describe() virtio.Description {
	return virtio.Description{ID: 42, Features: 1, QueueSizes: []uint16{echoSize, 2}, Config: []byte{1, 2, 3, 4, 5, 6}}
}

func (e *echo) Attach(link *virtio.Link) { e.link = link }

func (e *echo) Reset() { e.resets++ }

func (e *echo) Notify(queue int) error {
	q := e.link.Queue(queue)
	for {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		data := make([]byte, min(chain.Readable.Len(), chain.Writable.Len(), 1<<16))
		chain.Readable.Take(data)
		chain.Writable.Put(data)
		q.Push(chain.Head, len(data))
		e.served++
		if e.after != nil {
			e.after()
		}
	}
}

func ping(text string) driver.Request {
	return driver.Request{Read: [][]byte{[]byte(text)}, Write: []int{len(text)}}
}

func requireEcho(d *driver.Driver) {
	d.T.Helper()
	require.Equal(d.T, "hello", string(d.Queues[0].Do(ping("hello")).Data))
}

func join(parts [][]byte) []byte { return bytes.Join(parts, nil) }
