package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/link"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// dropInterval bounds how often a guest can make the engine read nftables' counters.
const dropInterval = 250 * time.Millisecond

// Network is one sandbox's. It is safe for concurrent use.
type Network struct {
	egress  *Egress
	link    link.Link
	tap     *os.File
	closed  chan struct{}
	watcher sync.WaitGroup

	guest      atomic.Pointer[guest] // nil until started
	connected  atomic.Bool           // the guest has had a TCP connection
	delivering atomic.Int32          // events that are with the listener

	// control orders all that is asked of the gateway.
	control sync.Mutex
	id      calls.Handle
	rules   *gateway.Rules // nil until started
	audited bool
	joined  *process       // the one that has its sockets
	serving bool           // and has been given its rules
	earlier gateway.Totals // from gateways that have died
	latest  gateway.Totals // from joined

	// mu is held through each event.
	mu     sync.Mutex
	events func(api.Event)
}

// guest is what the gateway may ask about, once a network has started.
type guest struct {
	names     *names.Table
	authority *authority.Authority
}

func (e *Egress) newNetwork(l link.Link, tap *os.File) *Network {
	n := &Network{egress: e, link: l, tap: tap, closed: make(chan struct{})}
	n.control.Lock()
	defer n.control.Unlock()
	n.id = e.networks.Add(n)
	return n
}

// Tap returns the guest's end of a link that was not adopted. The network closes it.
func (n *Network) Tap() *os.File { return n.tap }

func (n *Network) start(o Options, known names.Saved, restore link.Change) error {
	table, err := names.NewTable(known, n.label)
	if err != nil {
		return err
	}
	restore.Layers = o.Rules.Layers()
	if err := n.link.Change(restore); err != nil {
		return err
	}
	n.setEvents(o.Events)
	n.guest.Store(&guest{table, o.Authority})

	n.control.Lock()
	defer n.control.Unlock()
	n.rules, n.audited = o.Rules, o.Events != nil
	n.watcher.Go(n.watchDrops)
	return n.rejoinLocked()
}

// label has the kernel keep a name, so that it outlives this process too.
func (n *Network) label(c names.Change) error {
	change := link.Change{Label: map[netip.Addr]string{c.Add.LabelKey(): c.Add.Name}}
	if c.Evict != nil {
		change.Unlabel = []netip.Addr{c.Evict.LabelKey()}
	}
	return n.link.Change(change)
}

func (n *Network) setEvents(events func(api.Event)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.events = events
}

func (n *Network) isClosed() bool {
	select {
	case <-n.closed:
		return true
	default:
		return false
	}
}

// askLocked makes a call to the gateway that has the network. If that has died, the error
// is [calls.ErrGone], and all its connections have ended.
func askLocked[In, Out any](n *Network, m calls.Method[In, Out], in In, lend ...*os.File) (Out, error) {
	p := n.joined
	// The gateway may be waiting for this engine's own listener.
	defer p.killIfSilent(n.egress.config.Timeout, func() bool { return n.delivering.Load() > 0 })()
	out, _, err := m.Exchange(context.Background(), p.conn, in, 0, lend...)
	if errors.Is(err, calls.ErrGone) {
		p.kill()
	} else if err != nil {
		err = fmt.Errorf("the gateway: %s", gateway.Printable(err.Error()))
	}
	return out, err
}

func (n *Network) rejoin() error {
	n.control.Lock()
	defer n.control.Unlock()
	return n.rejoinLocked()
}

// rejoinLocked gives the network to the gateway that runs now. If none does, that waits
// for the next.
func (n *Network) rejoinLocked() (err error) {
	p := n.egress.current()
	if p == nil || n.isClosed() {
		return nil
	}
	if n.joined != p {
		err = n.attachLocked(p)
	}
	if err == nil && n.rules != nil && !n.serving {
		start := gateway.Change{Network: n.id, Rules: n.rules.Source(), Names: n.guest.Load().names.Save(), Audited: n.audited}
		_, err = askLocked(n, gateway.Start, start)
		n.serving = err == nil
	}
	if errors.Is(err, calls.ErrGone) {
		return nil
	}
	return err
}

func (n *Network) attachLocked(p *process) error {
	n.earlier, n.latest = sum(n.earlier, n.latest), gateway.Totals{}
	n.joined, n.serving = nil, false
	sockets, err := n.link.OpenSockets()
	if err != nil {
		return errors.New(err.Error()) // a helper that has gone must not pass for a gateway that has
	}
	defer calls.CloseAll(sockets)
	n.joined = p
	if _, err = askLocked(n, gateway.Attach, n.id, sockets...); err != nil {
		n.joined = nil
	}
	return err
}

// Update replaces the rules. If it returns nil they are in force, and every connection
// that they revoke has been cut. Otherwise the old rules still are.
func (n *Network) Update(rules *gateway.Rules) error {
	n.control.Lock()
	defer n.control.Unlock()
	if n.isClosed() {
		return api.ErrClosed
	}
	n.collectDropsLocked() // while the rules that caused them can still be named
	if err := n.link.Change(link.Change{Layers: rules.Layers()}); err != nil {
		return err
	}
	n.rules = rules
	if !n.serving {
		return nil
	}
	if _, err := askLocked(n, gateway.Update, gateway.Change{Network: n.id, Rules: rules.Source()}); err != nil {
		// A gateway must not go on under the old rules. The next one gets the new.
		n.joined.kill()
	}
	return nil
}

// Flows lists the guest's connections, for Save.
func (n *Network) Flows() ([]netfilter.Flow, error) {
	// Asking walks a table that the whole host shares.
	if !n.connected.Load() {
		return nil, nil
	}
	return n.link.Flows()
}

func (n *Network) watchDrops() {
	for n.link.AwaitDrops() == nil {
		n.control.Lock()
		n.collectDropsLocked()
		n.control.Unlock()
		select {
		case <-time.After(dropInterval):
		case <-n.closed:
			return
		}
	}
}

// collectDropsLocked has the gateway turn nftables' counters into events. While there is
// none, they add up.
func (n *Network) collectDropsLocked() {
	if !n.serving || n.joined != n.egress.current() {
		return
	}
	drops, err := n.link.TakeDrops()
	if err != nil {
		n.egress.config.Logger.Warn("could not read a network's dropped packets", "error", err)
	}
	if drops.IPv6+drops.Forged+drops.Protocol+drops.Refused > 0 || len(drops.Destinations) > 0 {
		_, _ = askLocked(n, gateway.Dropped, gateway.Drops{Network: n.id, Drops: drops}) // it has died, which is logged
	}
}

// Totals works after Close too. A gateway that dies takes along what it has counted
// since the last call.
func (n *Network) Totals() gateway.Totals {
	n.control.Lock()
	defer n.control.Unlock()
	if n.serving {
		n.countLocked(gateway.Count)
	}
	return sum(n.earlier, n.latest)
}

func (n *Network) countLocked(m calls.Method[calls.Handle, gateway.Totals]) {
	n.collectDropsLocked()
	if totals, err := askLocked(n, m, n.id); err == nil {
		n.latest = totals
	} else if m == gateway.Detach {
		n.joined.kill() // which surely cuts the connections
	}
}

// Close cuts every connection, and releases the link.
func (n *Network) Close() error {
	n.control.Lock()
	if n.isClosed() {
		n.control.Unlock()
		return nil
	}
	close(n.closed)
	if n.joined != nil {
		n.countLocked(gateway.Detach)
	}
	n.joined, n.serving = nil, false
	_, _ = n.egress.networks.Remove(n.id) // it is there
	n.control.Unlock()

	n.setEvents(nil)
	err := n.link.Close()
	n.watcher.Wait()
	if n.tap != nil {
		err = errors.Join(err, n.tap.Close())
	}
	return err
}
