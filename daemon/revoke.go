package daemon

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// revokeEvery is how soon the removal of a key cuts its open requests.
const revokeEvery = time.Second

// A lease is shared by the open requests and the pulls of one key. It is under Server.mu.
type lease struct {
	key      keys.Key
	requests int
	revoked  context.Context
	revoke   context.CancelFunc
}

// lease returns a context that ends if the key is removed before release.
func (s *Server) lease(key keys.Key) (revoked context.Context, release func()) {
	name := key.Name + "." + key.ID
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.leases[name]
	if l == nil {
		l = &lease{key: key}
		l.revoked, l.revoke = context.WithCancel(context.Background())
		s.leases[name] = l
	}
	l.requests++
	return l.revoked, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		l.requests--
		if l.requests == 0 {
			delete(s.leases, name)
		}
	}
}

// tie makes a request end if its key is removed, until untie.
func (s *Server) tie(c *call) (untie func()) {
	if c.Name == "" {
		return func() {}
	}
	revoked, release := s.lease(c.Key)
	ctx, cancel := context.WithCancel(c.ctx)
	c.ctx, c.r = ctx, c.r.WithContext(ctx)
	var cutting sync.WaitGroup
	cutting.Add(1)
	stop := context.AfterFunc(revoked, func() {
		defer cutting.Done()
		cancel()
		// It may be waiting for its client, which a context does not end.
		control := http.NewResponseController(c.w)
		_, _ = control.SetReadDeadline(time.Now()), control.SetWriteDeadline(time.Now())
	})
	return func() {
		if !stop() {
			cutting.Wait() // the response must not be touched after its handler
		}
		cancel()
		release()
	}
}

// watchKeys looks at the keys that have requests open. Any process may remove one.
func (s *Server) watchKeys() {
	for {
		select {
		case <-s.stopping.Done():
			return
		case <-time.After(revokeEvery):
		}
		var open []*lease
		s.mu.Lock()
		for _, l := range s.leases {
			open = append(open, l)
		}
		s.mu.Unlock()
		for _, l := range open {
			if key, err := s.keys.Get(l.key.Name); errors.Is(err, keys.ErrUnknown) || err == nil && key.ID != l.key.ID {
				l.revoke()
			}
		}
	}
}
