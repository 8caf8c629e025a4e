package fake

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// gatewayProcess is one life of the gateway.
type gatewayProcess struct {
	// kill shuts its socket.
	kill  func()
	ended chan struct{}
}

// StartGateway implements [egress.Host].
func (h *Host) StartGateway() (_ egress.Process, socket, log *os.File, err error) {
	if err := h.step("gateway.start", nil); err != nil {
		return nil, nil, nil, err
	}
	if log, err = silentLog(); err != nil {
		return nil, nil, nil, err
	}
	socket, theirs, err := socketPair()
	if err != nil {
		return nil, nil, nil, errors.Join(err, log.Close())
	}
	spare, err := net.FileConn(theirs)
	if err != nil {
		return nil, nil, nil, errors.Join(err, log.Close(), socket.Close(), theirs.Close())
	}
	p := &gatewayProcess{ended: make(chan struct{})}
	p.kill = sync.OnceFunc(func() {
		stream := spare.(*net.UnixConn)
		_, _, _ = stream.CloseRead(), stream.CloseWrite(), stream.Close() // the other end may have gone
	})
	go func() {
		defer close(p.ended)
		defer p.kill()
		_ = gateway.Serve(theirs, h.sockets) // the engine sees its end
	}()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.gateway = p
	return p, socket, log, nil
}

// KillGateway kills the latest, without waiting.
func (h *Host) KillGateway() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.gateway != nil {
		h.gateway.kill()
	}
}

func (p *gatewayProcess) Kill() error {
	p.kill()
	return nil
}

func (p *gatewayProcess) Close() error { return p.Kill() }

func (p *gatewayProcess) Wait() (jailer.Exit, error) {
	<-p.ended
	return jailer.Exit{Signal: unix.SIGKILL}, nil
}

// sockets are those of one link, in one gateway. Only datagrams come to them.
type sockets struct {
	net.Listener
	queries chan netfilter.Datagram
	answers chan []byte
	closed  chan struct{}
	close   func()
}

func (h *Host) sockets(files []*os.File) (net.Listener, gateway.PacketConn, error) {
	id, err := linkID(int(files[0].Fd()))
	if err != nil {
		return nil, nil, err
	}
	s := &sockets{queries: make(chan netfilter.Datagram), answers: make(chan []byte, 1), closed: make(chan struct{})}
	s.close = sync.OnceFunc(func() { close(s.closed) })
	h.link(id).sockets.Store(s)
	return s, s, nil
}

func (s *sockets) Accept() (net.Conn, error) {
	<-s.closed
	return nil, net.ErrClosed
}

func (s *sockets) Receive() (netfilter.Datagram, error) {
	select {
	case d := <-s.queries:
		return d, nil
	case <-s.closed:
		return netfilter.Datagram{}, net.ErrClosed
	}
}

func (s *sockets) Send(d netfilter.Datagram) error {
	s.answers <- slices.Clone(d.Payload)
	return nil
}

func (s *sockets) Close() error {
	s.close()
	return nil
}

// ErrOffline means that no gateway serves a guest just now.
var ErrOffline = errors.New("the guest has no network")

// Lookup has the guest ask for a name's address. That is not valid if it is refused.
func (v *VMM) Lookup(name string) (netip.Addr, error) {
	v.mu.Lock()
	id, err := linkID(v.files.One(control.Tap))
	v.mu.Unlock()
	if err != nil {
		return netip.Addr{}, err
	}
	return v.host.link(id).lookup(name)
}

func (l *guestLink) lookup(name string) (netip.Addr, error) {
	message := dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name + "."), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}}}
	query, err := message.Pack()
	if err != nil {
		return netip.Addr{}, err
	}
	l.asking.Lock()
	defer l.asking.Unlock()
	s := l.sockets.Load()
	if s == nil {
		return netip.Addr{}, ErrOffline
	}
	select {
	case s.queries <- netfilter.Datagram{
		Guest: netip.MustParseAddrPort(netfilter.GuestAddr + ":1"), Remote: netip.MustParseAddrPort(netfilter.GatewayAddr + ":53"), Payload: query,
	}:
	case <-s.closed:
		return netip.Addr{}, ErrOffline
	}
	select {
	case answer := <-s.answers:
		err = message.Unpack(answer)
	case <-s.closed:
		err = ErrOffline
	}
	switch {
	case err != nil:
		return netip.Addr{}, err
	case message.RCode == dnsmessage.RCodeServerFailure:
		return netip.Addr{}, ErrOffline
	case len(message.Answers) == 0:
		return netip.Addr{}, nil
	}
	return netip.AddrFrom4(message.Answers[0].Body.(*dnsmessage.AResource).A), nil
}
