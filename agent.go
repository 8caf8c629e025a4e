package bulkhead

import (
	"context"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// stream sends a request to the agent, and waits for the first reply.
func (s *Sandbox) stream(ctx context.Context, request *protocol.Request) (*machine.Call, *protocol.Reply, error) {
	call, err := s.inner().Open(ctx, request)
	if err != nil {
		return nil, nil, err
	}
	reply, err := call.Reply()
	if err != nil {
		_ = call.Close()
		return nil, nil, err
	}
	return call, reply, nil
}

// ask makes a request that has one reply.
func (s *Sandbox) ask(ctx context.Context, request *protocol.Request) (*protocol.Reply, error) {
	call, reply, err := s.stream(ctx, request)
	if err == nil {
		_ = call.Close()
	}
	return reply, err
}

// collect gathers replies until pick finds nothing in one, within limits on their
// number and on the bytes that pick says each takes.
func collect[T any](ctx context.Context, s *Sandbox, request *protocol.Request, most int, pick func(*protocol.Reply) (item T, size int, ok bool)) (items []T, err error) {
	const maxBytes = 256 << 20
	call, reply, err := s.stream(ctx, request)
	if err != nil {
		return nil, err
	}
	defer call.Close()
	for total := 0; err == nil; reply, err = call.Reply() {
		item, size, ok := pick(reply)
		if !ok {
			return items, nil
		}
		total += size
		if len(items) == most || total > maxBytes {
			return nil, fmt.Errorf("the list has more than %d entries or %d bytes: %w", most, maxBytes, ErrLimit)
		}
		items = append(items, item)
	}
	return nil, err
}
