package gateway

import (
	"crypto/tls"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
)

const maxLeaves = 256

// leaves caches one sandbox's certificates. A shared cache would tell a guest
// which names the others use.
type leaves struct {
	mu     sync.Mutex
	byName map[string]*tls.Certificate
}

func (l *leaves) get(a *authority.Authority, name string) (*tls.Certificate, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.byName[name]; c != nil && time.Until(c.Leaf.NotAfter) > authority.LeafLife/2 {
		return c, nil
	}
	c, err := a.Issue(name)
	if err != nil {
		return nil, err
	}
	if l.byName == nil || len(l.byName) >= maxLeaves {
		l.byName = map[string]*tls.Certificate{}
	}
	l.byName[name] = c
	return c, nil
}
