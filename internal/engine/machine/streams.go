package machine

import (
	"fmt"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
)

// Strangers can open connections to a guest's ports, and must not crowd out its owner's
// commands. Those must not crowd out a snapshot or a kill.
const (
	maxDials = vsock.MaxStreams - 256
	maxCalls = vsock.MaxStreams - 24
)

// streams counts the calls that are open.
type streams struct {
	mu           sync.Mutex
	calls, dials int
}

// take counts a call until release, which may be called twice.
func (s *streams) take(op protocol.Op) (release func(), err error) {
	dial := 0
	switch op {
	case protocol.OpFreeze, protocol.OpThaw, protocol.OpSync, protocol.OpFinish, protocol.OpKill, protocol.OpSignal:
		return func() {}, nil
	case protocol.OpDial:
		dial = 1
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dials+dial > maxDials {
		return nil, fmt.Errorf("%w of %d connections to one sandbox's ports", api.ErrLimit, maxDials)
	}
	if s.calls == maxCalls {
		return nil, fmt.Errorf("%w of %d commands, files, watches and connections that are open to one sandbox", api.ErrLimit, maxCalls)
	}
	s.calls, s.dials = s.calls+1, s.dials+dial
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.calls, s.dials = s.calls-1, s.dials-dial
	}), nil
}
