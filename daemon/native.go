package daemon

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func (c caller) describe(b *sandbox) client.Sandbox {
	info := b.Info()
	described := client.Sandbox{Info: info, Name: b.first.Name, Owner: b.owner, Template: b.template(&info), PortToken: b.currentToken(forPorts)}
	if info.State == api.Ended {
		described.Error = fmt.Sprint(b.Err())
	}
	if !c.operator {
		described.PID, described.Image, described.Snapshot = 0, "", ""
	}
	return described
}

func (b *sandbox) template(info *api.Info) string {
	return cmp.Or(b.first.Template, info.Snapshot, info.Image, defaultTemplate)
}

func (s *Server) createSandbox(c *call, in *wire.Spec) (out client.Sandbox, err error) {
	o := &order{spec: in.Spec, asked: cmp.Or(in.Image, in.Snapshot), record: record{Template: cmp.Or(in.Image, in.RootFS), PublicPorts: in.PublicPorts}}
	// Names are the caller's, until they are looked up.
	o.spec.Snapshot, o.spec.Volumes, o.spec.PublicPorts = "", nil, false
	switch {
	case in.RootFS != "" && !c.operator:
		err = refuse(http.StatusForbidden, "a key cannot name a path on the host")
	case in.Image != "" && in.RootFS != "" || in.Snapshot != "" && in.Image+in.RootFS != "":
		err = invalid("give only one of image, rootfs and snapshot")
	case in.Image == "" && in.RootFS == "":
		var found bool
		if found, err = s.useTemplate(c.caller, o, cmp.Or(in.Snapshot, defaultTemplate)); !found && err == nil {
			err = missing("snapshot", in.Snapshot)
		}
	}
	for _, m := range in.Volumes[:min(len(in.Volumes), maxMounts)] {
		err = cmp.Or(err, s.mount(c.caller, o, m.Volume, m.Path, m.ReadOnly))
	}
	if in.Policy == nil && o.spec.Snapshot != "" && !o.noNetwork && !c.operator {
		in.Policy = &wire.Policy{} // the snapshot's own may be over the ceiling
	}
	if in.Policy != nil && err == nil {
		o.spec.Policy, err = s.ceiling.policy(c.caller, *in.Policy)
	}
	if err != nil {
		return out, err
	}
	b, err := s.create(c, o, in)
	if err != nil {
		return out, err
	}
	return c.describe(b), nil
}

func (s *Server) listSandboxes(c *call, _ *none) ([]client.Sandbox, error) {
	return convert(s.owned(c), c.describe), nil
}

func (s *Server) describeSandbox(c *call, _ *none) (client.Sandbox, error) {
	return c.describe(c.box), nil
}

func (s *Server) readConsole(c *call, _ *none) (wire.Console, error) {
	text, err := c.box.Console()
	return wire.Console{Text: text}, err
}

func (s *Server) removeSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.RemoveFor(c.seenThrough(), c.title())
}

func (s *Server) pauseSandbox(c *call, _ *none) (none, error) { return none{}, c.box.Pause(c.ctx) }

func (s *Server) suspendSandbox(c *call, _ *none) (none, error) {
	_, err := c.box.Suspend(c.seenThrough())
	return none{}, err
}

func (s *Server) resumeSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.Resume(c.seenThrough())
}

func (s *Server) restartSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.Restart(c.seenThrough())
}

func (s *Server) forkSandbox(c *call, in *wire.Fork) ([]client.Sandbox, error) {
	forks, err := s.fork(c, in.Count, 0)
	return convert(forks, c.describe), err
}

func (s *Server) rollBack(c *call, in *wire.Rollback) (none, error) {
	s.syncCatalog(c.ctx)
	snapshot, err := s.snapshot(c.caller, in.Snapshot)
	if err != nil {
		return none{}, err
	}
	return none{}, c.box.Rollback(c.ctx, snapshot.Name)
}

func (s *Server) setTimeout(c *call, in *wire.Timeout) (none, error) {
	if err := cmp.Or(engine.CheckTimeout(in.Timeout), c.box.exists()); err != nil {
		return none{}, err
	}
	return none{}, c.box.Amend(c.ctx, func(life *engine.Life, _ *json.RawMessage) { life.Grant(in.Timeout) })
}

func (s *Server) listDenials(c *call, _ *none) ([]api.Denial, error) {
	return append([]api.Denial{}, c.box.Totals().Denials...), nil
}

func (s *Server) getPolicy(c *call, _ *none) (wire.Policy, error) {
	return wire.Rules(c.box.Policy()), nil
}

func (s *Server) setPolicy(c *call, in *wire.Policy) (none, error) {
	p, err := s.ceiling.policy(c.caller, *in)
	if err != nil {
		return none{}, err
	}
	return none{}, c.box.SetPolicy(c.ctx, *p)
}
