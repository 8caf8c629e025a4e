// Package link is the privileged part of a sandbox's network: its namespace, tap and
// nftables. The root helper runs the [Server], which does not trust its caller. It never
// sees a packet, and holds no socket that one could reach.
package link

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const (
	create      calls.Method[calls.None, calls.Handle]       = "link.create"
	adopt       calls.Method[calls.None, adopted]            = "link.adopt"
	openSockets calls.Method[calls.Handle, calls.None]       = "link.sockets"
	change      calls.Method[Change, calls.None]             = "link.change"
	awaitDrops  calls.Method[calls.Handle, calls.None]       = "link.await"
	takeDrops   calls.Method[calls.Handle, netfilter.Drops]  = "link.drops"
	listFlows   calls.Method[calls.Handle, []netfilter.Flow] = "link.flows"
	release     calls.Method[calls.Handle, calls.None]       = "link.release"
)

// ErrForeign means that a VMM has handed back something other than its tap.
var ErrForeign = errors.New("its network cannot be adopted")

type adopted struct {
	// Foreign says why the file is no sandbox's tap, if it is none.
	Foreign string `json:",omitempty"`
	Link    calls.Handle
	Labels  map[netip.Addr]string
}

// Change is made in the order of its fields. See [netfilter.Namespace].
type Change struct {
	Link    calls.Handle
	Label   map[netip.Addr]string `json:",omitempty"`
	Unlabel []netip.Addr          `json:",omitempty"`
	Reset   []netfilter.Flow      `json:",omitempty"`
	Layers  []netfilter.Layer     `json:",omitempty"`
}

// Link is one guest's namespace.
type Link interface {
	// OpenSockets returns the gateway's sockets, for the caller to close.
	OpenSockets() ([]*os.File, error)
	Change(Change) error
	// AwaitDrops waits until TakeDrops may have something new, or the link is closed.
	AwaitDrops() error
	TakeDrops() (netfilter.Drops, error)
	Flows() ([]netfilter.Flow, error)
	Close() error
}

type client struct {
	helper calls.Peer
	handle calls.Handle
}

// New makes a link that refuses everything. The caller closes the tap.
func New(helper calls.Peer) (_ Link, tap *os.File, err error) {
	handle, files, err := create.Exchange(context.Background(), helper, calls.None{}, 1)
	if err != nil {
		return nil, nil, err
	}
	return &client{helper, handle}, files[0], nil
}

// Adopt takes over the link of a tap, and returns its labels. A file that is no sandbox's
// tap gives ErrForeign.
func Adopt(helper calls.Peer, tap *os.File) (Link, map[netip.Addr]string, error) {
	found, _, err := adopt.Exchange(context.Background(), helper, calls.None{}, 0, tap)
	if err == nil && found.Foreign != "" {
		err = fmt.Errorf("%w: %s", ErrForeign, found.Foreign)
	}
	if err != nil {
		return nil, nil, err
	}
	return &client{helper, found.Link}, found.Labels, nil
}

func (c *client) OpenSockets() ([]*os.File, error) {
	_, files, err := openSockets.Exchange(context.Background(), c.helper, c.handle, netfilter.SocketFiles)
	return files, err
}

func (c *client) Change(asked Change) error {
	asked.Link = c.handle
	_, err := change.Call(context.Background(), c.helper, asked)
	return err
}

func (c *client) AwaitDrops() error {
	_, err := awaitDrops.Call(context.Background(), c.helper, c.handle)
	return err
}

func (c *client) TakeDrops() (netfilter.Drops, error) {
	return takeDrops.Call(context.Background(), c.helper, c.handle)
}

func (c *client) Flows() ([]netfilter.Flow, error) {
	return listFlows.Call(context.Background(), c.helper, c.handle)
}

func (c *client) Close() error {
	_, err := release.Call(context.Background(), c.helper, c.handle)
	return err
}
