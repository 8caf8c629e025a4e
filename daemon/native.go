package daemon

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
)

func (b *sandbox) describe() client.Sandbox {
	info, r := b.Info(), b.record()
	described := client.Sandbox{
		ID: info.ID, State: string(info.State), Owner: b.owner, Created: info.Created, Deadline: r.due(), Template: b.template(&info),
		CPUs: info.CPUs, CPUModel: info.CPUModel, Memory: info.Memory, Disk: info.Disk, Network: info.Network, Labels: r.Metadata, PortToken: b.currentToken(forPorts),
		Held: info.Held, MissingSecrets: info.MissingSecrets,
	}
	if info.State == bulkhead.Ended {
		described.Error = fmt.Sprint(b.Err())
	}
	return described
}

func (b *sandbox) template(info *bulkhead.Info) string {
	return cmp.Or(b.record().Template, info.Snapshot, info.Image, defaultTemplate)
}

func (s *Server) createSandbox(c *call, in *client.Spec) (out client.Sandbox, err error) {
	o := &order{
		spec: bulkhead.Spec{
			Image: in.Image, RootFS: in.RootFS, Cold: in.Cold, CPUs: in.CPUs, CPUModel: in.CPUModel, Memory: in.Memory, Disk: in.Disk,
			Limits: bulkhead.Limits(in.Limits), Env: in.Env, User: in.User, Dir: in.Dir,
		},
		record: record{
			Template: cmp.Or(in.Image, in.RootFS), Metadata: in.Labels, Timeout: in.Timeout,
			SuspendOnTimeout: in.SuspendOnTimeout, AutoResume: in.AutoResume, PublicPorts: in.PublicPorts,
		},
	}
	switch {
	case in.RootFS != "" && !c.operator:
		err = refuse(http.StatusForbidden, "a key cannot name a path on the host")
	case in.Image != "" && in.RootFS != "" || in.Snapshot != "" && in.Image+in.RootFS != "":
		err = invalid("give only one of image, rootfs and snapshot")
	case in.Image != "":
		err = s.ceiling.checkImage(c.caller, in.Image)
	case in.RootFS == "":
		var found bool
		if found, err = s.useTemplate(c.caller, o, cmp.Or(in.Snapshot, defaultTemplate)); !found && err == nil {
			err = missing("snapshot", in.Snapshot)
		}
	}
	for _, m := range in.Volumes[:min(len(in.Volumes), maxMounts)] {
		err = cmp.Or(err, s.mount(c.caller, o, m.Volume, m.Path, m.ReadOnly))
	}
	if in.Policy == nil && o.spec.Snapshot != "" && !o.noNetwork && !c.operator {
		in.Policy = &client.Policy{} // the snapshot's own may be over the ceiling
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
	return b.describe(), nil
}

func (s *Server) listSandboxes(c *call, _ *none) ([]client.Sandbox, error) {
	return convert(s.owned(c.caller), (*sandbox).describe), nil
}

func (s *Server) describeSandbox(c *call, _ *none) (client.Sandbox, error) {
	return c.box.describe(), nil
}

func (s *Server) readConsole(c *call, _ *none) (client.Console, error) {
	text, err := c.box.Console()
	return client.Console{Text: text}, err
}

func (s *Server) readStats(c *call, _ *none) (client.Stats, error) {
	devices, err := c.box.Devices()
	return client.Stats{Devices: convert(devices, func(d bulkhead.Device) client.Device { return client.Device(d) })}, err
}

func (s *Server) removeSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.remove("asked")
}

func (s *Server) pauseSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.change(c.ctx, func() error {
		if c.box.State() == bulkhead.Paused {
			return nil
		}
		err := c.box.Pause(c.ctx)
		if err == nil {
			c.box.announce("paused", "")
		}
		return err
	})
}

func (s *Server) suspendSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.change(c.ctx, func() error { return c.box.park(c.ctx, "asked") })
}

func (s *Server) resumeSandbox(c *call, _ *none) (none, error) {
	return none{}, c.box.change(c.ctx, func() error { return c.box.resume(c.ctx) })
}

type forkRequest struct {
	Count int `json:"count"`
}

func (s *Server) forkSandbox(c *call, in *forkRequest) ([]client.Sandbox, error) {
	forks, err := s.fork(c, in.Count, c.box.record().Timeout)
	return convert(forks, (*sandbox).describe), err
}

type rollbackRequest struct {
	Snapshot string `json:"snapshot"`
}

func (s *Server) rollBack(c *call, in *rollbackRequest) (none, error) {
	snapshot, err := s.snapshot(c.caller, in.Snapshot)
	if err != nil {
		return none{}, err
	}
	return none{}, c.box.replace(c.ctx, "rolled_back", in.Snapshot, func() error { return c.box.Rollback(c.ctx, snapshot.Name) })
}

func (s *Server) restartSandbox(c *call, _ *none) (none, error) {
	// A client that gives up must not leave it ended.
	return none{}, c.box.replace(c.ctx, "restarted", "", func() error { return c.box.Restart(context.WithoutCancel(c.ctx)) })
}

func (s *Server) getPolicy(c *call, _ *none) (client.Policy, error) {
	return policyText(c.box.Policy()), nil
}

func (s *Server) setPolicy(c *call, in *client.Policy) (none, error) {
	p, err := s.ceiling.policy(c.caller, *in)
	if err == nil {
		err = c.box.change(c.ctx, func() error { return c.box.SetPolicy(c.ctx, *p) })
	}
	if err == nil {
		c.box.announce("policy_set", "")
	}
	return none{}, err
}
