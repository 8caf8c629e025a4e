package link

import (
	"errors"
	"fmt"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// Server holds the namespaces. The zero value is ready.
type Server struct {
	links calls.Handles[*netfilter.Namespace]
}

// Register has table answer this package's calls.
func (s *Server) Register(table calls.Table) {
	create.Handle(table, s.create)
	adopt.Handle(table, s.adopt)
	change.Handle(table, s.change)
	handleWith(s, table, takeDrops, (*netfilter.Namespace).Drops)
	handleWith(s, table, listFlows, (*netfilter.Namespace).Flows)
	handleWith(s, table, awaitDrops, func(n *netfilter.Namespace) (calls.None, error) { return calls.None{}, n.WaitForDrops() })
	openSockets.Handle(table, s.openSockets)
	release.Handle(table, s.release)
}

func handleWith[Out any](s *Server, table calls.Table, m calls.Method[calls.Handle, Out], f func(*netfilter.Namespace) (Out, error)) {
	m.Handle(table, func(_ *calls.Request, handle calls.Handle) (out Out, err error) {
		namespace, err := s.links.Get(handle)
		if err != nil {
			return out, err
		}
		return f(namespace)
	})
}

func (s *Server) create(r *calls.Request, _ calls.None) (calls.Handle, error) {
	namespace, err := netfilter.New()
	if err != nil {
		return 0, err
	}
	r.Give(namespace.TakeTap())
	return s.links.Add(namespace), nil
}

func (s *Server) adopt(r *calls.Request, _ calls.None) (adopted, error) {
	if len(r.Files) != 1 {
		return adopted{}, fmt.Errorf("%w request: it needs one tap", api.ErrInvalid)
	}
	namespace, err := netfilter.Adopt(r.Files[0])
	if errors.Is(err, netfilter.ErrForeign) {
		return adopted{Foreign: err.Error()}, nil
	}
	if err != nil {
		return adopted{}, err
	}
	labels, err := namespace.Labels()
	if err != nil {
		return adopted{}, errors.Join(err, namespace.Close())
	}
	return adopted{Link: s.links.Add(namespace), Labels: labels}, nil
}

func (s *Server) openSockets(r *calls.Request, handle calls.Handle) (none calls.None, err error) {
	namespace, err := s.links.Get(handle)
	if err != nil {
		return none, err
	}
	files, err := namespace.OpenSockets()
	r.Give(files...)
	return none, err
}

func (s *Server) change(_ *calls.Request, c Change) (none calls.None, err error) {
	namespace, err := s.links.Get(c.Link)
	if err == nil && len(c.Label)+len(c.Unlabel) > 0 {
		err = namespace.Label(c.Label, c.Unlabel...)
	}
	if err == nil && len(c.Reset) > 0 {
		err = namespace.Reset(c.Reset)
	}
	if err == nil && len(c.Layers) > 0 {
		err = namespace.Apply(c.Layers...)
	}
	return none, err
}

func (s *Server) release(_ *calls.Request, handle calls.Handle) (none calls.None, err error) {
	namespace, err := s.links.Remove(handle)
	if err != nil {
		return none, err
	}
	return none, namespace.Close()
}

// Close releases every link. Each waits for the kernel, so they go together.
func (s *Server) Close() {
	var all sync.WaitGroup
	for handle := range s.links.All() {
		all.Go(func() { _, _ = s.release(nil, handle) }) // nobody is left to tell
	}
	all.Wait()
}
