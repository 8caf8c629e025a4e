package router

import (
	"cmp"
	"encoding/json"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
)

// order has what a router reads of a create, in either dialect.
type order struct {
	Template string `json:"templateID"`
	Image    string `json:"image"`
	Snapshot string `json:"snapshot"`
	Name     string `json:"name"`
}

func (rt *Router) create(c *call) error {
	if err := c.needKey(); err != nil {
		return err
	}
	if err := c.buffer(rpc.MaxMessage); err != nil {
		return err
	}
	var o order
	_ = json.Unmarshal(c.body, &o) // the worker says what is wrong with it
	root := fleet.RootTag(c.key, cmp.Or(o.Template, o.Image, o.Snapshot))
	p := plan{
		role:    fleet.RoleAny,
		choose:  func(refused []*fleet.Peer) *fleet.Peer { return rt.peers.Choose(root, refused) },
		sending: func(worker *fleet.Peer) func() { return rt.expect(c.key, worker) },
	}

	// A request that is repeated, or that has a name that is taken, must meet the first one's worker.
	once := c.r.Header.Get("Idempotency-Key")
	if hash := c.key + " " + cmp.Or(o.Name, once); o.Name+once != "" {
		p.choose = rt.byHash(hash)
		if once != "" {
			ranked := rt.peers.Ranked(hash)
			_, p.first = rt.find(c, ranked[:min(len(ranked), maxRefusals+1)], c.body)
		}
	}
	if p.first != nil {
		p.role = ""
	} else if o.Name != "" {
		if m, err := rt.match(c, o.Name); err != nil {
			return err
		} else if len(m.named) > 0 {
			return refuse(http.StatusConflict, api.ErrExists, "a sandbox named %q already exists; remove it, or choose another name", o.Name)
		}
	}
	return rt.forward(c, p)
}

// expect counts a create against its worker and its key, until done.
func (rt *Router) expect(key string, worker *fleet.Peer) (done func()) {
	answered := worker.Expect()
	count := func(n int64) {
		rt.mu.Lock()
		defer rt.mu.Unlock()
		if rt.creating[key] == nil {
			rt.creating[key] = map[*fleet.Peer]int64{}
		}
		if rt.creating[key][worker] += n; rt.creating[key][worker] == 0 {
			delete(rt.creating[key], worker)
		}
	}
	count(1)
	return func() {
		count(-1)
		answered(false) // its answer has given its load
	}
}

// elsewhere counts the creates under way too, though their size is not known.
func (rt *Router) elsewhere(key string, worker *fleet.Peer) fleet.Usage {
	var pending int64
	rt.mu.Lock()
	for other, n := range rt.creating[key] {
		if other != worker {
			pending += n
		}
	}
	rt.mu.Unlock()
	usage := worker.Elsewhere(key)
	usage.Sandboxes += pending
	return usage
}
