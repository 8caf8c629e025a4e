package gateway

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// retryDelay follows an error such as EMFILE, which an immediate retry would repeat.
const retryDelay = 50 * time.Millisecond

var dnsAddr = netip.AddrPortFrom(routerAddr, dnsPort)

type udpKey struct{ guest, remote netip.AddrPort }

// A udpFlow is a connected socket on the host, so only the address that the
// guest wrote to can answer.
type udpFlow struct {
	net.Conn
	used atomic.Int64 // when, in Unix nanoseconds
}

func (f *udpFlow) touch() {
	now := time.Now()
	f.used.Store(now.UnixNano())
	_ = f.SetReadDeadline(now.Add(udpTimeout))
}

type udpFlows struct {
	mu    sync.Mutex
	byKey map[udpKey]*udpFlow
}

func (t *udpFlows) get(key udpKey) *udpFlow {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byKey[key]
}

// add makes room by closing the flow unused for longest: nothing says when a
// UDP flow is over, so most in a full table are.
func (t *udpFlows) add(key udpKey, f *udpFlow, limit int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byKey == nil {
		t.byKey = map[udpKey]*udpFlow{}
	}
	if len(t.byKey) >= limit {
		var oldest udpKey
		for k, other := range t.byKey {
			if !oldest.guest.IsValid() || other.used.Load() < t.byKey[oldest].used.Load() {
				oldest = k
			}
		}
		_ = t.byKey[oldest].Close()
		delete(t.byKey, oldest)
	}
	t.byKey[key] = f
}

func (t *udpFlows) remove(key udpKey, f *udpFlow) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_ = f.Close()
	if t.byKey[key] == f {
		delete(t.byKey, key)
	}
}

func (t *udpFlows) closeAll() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, f := range t.byKey {
		_ = f.Close()
	}
}

func (n *Network) receiveUDP() {
	defer n.udp.closeAll()
	for {
		d, err := n.packets.Receive()
		switch {
		case err != nil:
			if !n.pause(retryDelay) {
				return
			}
		case d.Remote == dnsAddr:
			n.answerUDP(d)
		default:
			n.sendUDP(d)
		}
	}
}

func (n *Network) sendUDP(d netfilter.Datagram) {
	key := udpKey{d.Guest, d.Remote}
	f := n.udp.get(key)
	if f == nil {
		f = n.openUDP(key)
		if f == nil {
			return
		}
	}
	f.touch()
	// One slow destination must not hold up the others, or DNS.
	_ = f.SetWriteDeadline(time.Now().Add(retryDelay))
	sent, _ := f.Write(d.Payload)
	n.audit.sent.Add(uint64(max(sent, 0)))
}

func (n *Network) openUDP(key udpKey) *udpFlow {
	if d := n.datagrams.take(); !d.Allowed {
		n.audit.record(target{protocol: "udp", addr: key.remote}.event(api.EventConnect).decided(d))
		return nil
	}
	defer n.datagrams.give()
	t := n.target("udp", key.remote)
	e := t.event(api.EventConnect)
	if d := t.decide(n.currentRules()); !d.Allowed {
		n.audit.record(e.decided(d))
		return nil
	}
	conn, err := n.gateway.dial(n.ctx, "udp", key.remote.String())
	if err != nil {
		n.audit.record(e.failed(err.Error()))
		return nil
	}
	f := &udpFlow{Conn: conn}
	f.touch()
	n.udp.add(key, f, n.limits.Connections)
	g := &grant{event: e, check: t.decide, cut: func() { n.udp.remove(key, f) }}
	d := n.admit(g)
	n.audit.record(e.decided(d))
	if !d.Allowed {
		g.cut()
		return nil
	}
	n.workers.Go(func() {
		defer n.release(g)
		defer g.cut()
		buffer := buffers.Get()
		defer buffers.Put(buffer)
		for {
			size, err := f.Read(buffer)
			if errors.Is(err, syscall.ECONNREFUSED) {
				continue // an ICMP error for an earlier datagram
			} else if err != nil {
				return
			}
			f.touch()
			n.audit.received.Add(uint64(size))
			_ = n.packets.Send(netfilter.Datagram{Guest: key.guest, Remote: key.remote, Payload: buffer[:size]})
		}
	})
	return f
}
