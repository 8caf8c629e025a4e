// Package egress is the engine's side of its sandboxes' networks. It joins each link to the
// gateway, which it starts in a jail, and starts again if that dies. Until then the
// guests have no network.
//
// It does not trust the gateway, which reads what guests and servers send. Every wait for
// it has a deadline, and what it says is bounded and made safe to print.
//
// The order of the locks is Egress.starting, Network.control, and then either Egress.mu or
// Network.mu. The gateway's calls to the engine take only the last two.
package egress

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/link"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/spares"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// Config is what all of an engine's networks share.
type Config struct {
	Host     Host
	Upstream setup.Upstream
	// IsCluster, if set, says which addresses are those of the cluster that the host is in.
	IsCluster func(netip.Addr) bool
	Spares    int
	// Timeout bounds each wait for the gateway.
	Timeout time.Duration
	// LastRetry, if set, is the longest wait before a gateway is started again.
	LastRetry time.Duration
	Logger    *slog.Logger
}

// Host does what needs root. It is the root helper, or a fake.
type Host interface {
	// StartGateway returns a jailed gateway, with the socket to it and its standard error.
	StartGateway() (_ Process, socket, log *os.File, err error)
	// NewLink and AdoptLink are as in package link.
	NewLink() (_ link.Link, tap *os.File, err error)
	AdoptLink(tap *os.File) (link.Link, map[netip.Addr]string, error)
}

// Process is the gateway's.
type Process interface {
	Kill() error
	Wait() (jailer.Exit, error)
	Close() error
}

// Options describes one sandbox's network.
type Options struct {
	Rules *gateway.Rules
	// Authority is the one that the guest trusts.
	Authority *authority.Authority
	// Events, if set, gets the audit events, one at a time, until Close returns.
	Events func(api.Event)
	// Saved is what [Network.Save] returned for the snapshot that is being restored.
	Saved []byte
	// Adopt is the tap of a guest that has outlived its engine, which the caller keeps. Every
	// address that the guest was given still stands for the same name.
	Adopt *os.File
}

// Egress makes networks. It is safe for concurrent use.
type Egress struct {
	config   Config
	spares   *spares.Pool[*Network]
	networks calls.Handles[*Network]
	closing  context.Context
	stop     context.CancelFunc

	starting   sync.Mutex
	supervisor sync.WaitGroup
	supervised bool // under starting

	mu      sync.Mutex
	process *process // nil while there is none
}

// New starts nothing until the first network is needed.
func New(config Config) *Egress {
	e := &Egress{config: config}
	e.closing, e.stop = context.WithCancel(context.Background())
	e.spares = spares.New(config.Spares, e.prepare, config.Logger.With("kind", "network"))
	return e
}

// Warm returns once the gateway runs, and every spare link is ready.
func (e *Egress) Warm() error {
	if err := e.startOnce(); err != nil {
		return err
	}
	return e.spares.Fill()
}

// Start puts the rules in force on a new network, or on an adopted one.
func (e *Egress) Start(o Options) (*Network, error) {
	kept, err := decodeSaved(o.Saved)
	if err != nil {
		return nil, err
	}
	if err := e.startOnce(); err != nil {
		return nil, err
	}
	var n *Network
	restore := link.Change{Label: kept.Labels(), Reset: kept.Flows}
	if o.Adopt != nil {
		n, kept.Saved, err = e.adopt(o.Adopt)
	} else if spare, ready := e.spares.Take(); ready {
		n = spare
	} else {
		n, err = e.prepare()
	}
	if err != nil {
		return nil, err
	}
	if err := n.start(o, kept.Saved, restore); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// prepare makes a network that refuses everything until it is started.
func (e *Egress) prepare() (*Network, error) {
	made, tap, err := e.config.Host.NewLink()
	if err != nil {
		return nil, err
	}
	n := e.newNetwork(made, tap)
	if err := n.rejoin(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (e *Egress) adopt(tap *os.File) (*Network, names.Saved, error) {
	adopted, labels, err := e.config.Host.AdoptLink(tap)
	if err != nil {
		return nil, names.Saved{}, err
	}
	known, err := names.FromLabels(labels)
	if err != nil {
		return nil, known, errors.Join(fmt.Errorf("adopt the network's names: %w", err), adopted.Close())
	}
	n := e.newNetwork(adopted, nil)
	n.connected.Store(true)
	return n, known, nil
}

// Close ends the spares and the gateway. Close every network first.
func (e *Egress) Close() error {
	err := e.spares.Close()
	e.stop()
	e.supervisor.Wait()
	return err
}
