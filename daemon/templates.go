package daemon

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func templateRoutes() []*route {
	return []*route{
		handle("POST "+own+"/templates", "Make a template, and answer once it is ready", http.StatusCreated, (*Server).createTemplate),
		handle("GET "+own+"/templates", "List the tags of templates", http.StatusOK, (*Server).listTemplates),
		handle("DELETE "+own+"/templates/{name}", "Remove a template, or one of its tags", http.StatusNoContent, (*Server).removeTemplate),
	}
}

// publicTemplate finds one of the operator's that any key may start from.
func (s *Server) publicTemplate(name string) (*templates.Found, error) {
	found, err := s.catalog.Find("", name)
	if err == nil && (found.Name.Owner != "" || !found.Public) {
		return nil, api.ErrNotFound
	}
	return found, err
}

// templatesOf lists the caller's own templates, and with public the operator's public ones too.
// One that cannot be read goes to the log.
func (s *Server) templatesOf(who caller, public bool) []*templates.Record {
	all, err := s.catalog.List(func(name templates.Name) bool { return who.owns(name.Owner) || public && name.Owner == "" })
	if err != nil {
		s.log.Error("some templates cannot be read", "error", err)
	}
	return slices.DeleteFunc(all, func(r *templates.Record) bool { return !who.owns(r.Name.Owner) && !hidePrivate(r) })
}

// hidePrivate leaves of the operator's template what a key may see, and says whether anything is left.
func hidePrivate(r *templates.Record) bool {
	r.Builds = slices.DeleteFunc(r.Builds, func(b *templates.Build) bool { return !b.Public || b.Status != templates.Ready })
	maps.DeleteFunc(r.Tags, func(_ string, tag templates.Tag) bool { return r.Build(tag.Build) == nil })
	for _, b := range r.Builds {
		b.Image = ""
	}
	return len(r.Tags) > 0
}

func (s *Server) createTemplate(c *call, in *wire.Template) (out api.Template, err error) {
	t := in.Template
	if in.Policy != nil {
		if t.Policy, err = s.ceiling.policy(c.caller, *in.Policy); err != nil {
			return out, err
		}
	}
	if err := templates.Check(t); err != nil {
		return out, err
	}
	image, err := s.resolveImage(c.ctx, c.caller, t.Image, nil)
	if err != nil {
		return out, err
	}
	defer s.countStored()
	out, err = s.catalog.Create(c.ctx, c.Name, t, image)
	out.Name = c.shown(out.Name)
	return out, err
}

func (s *Server) listTemplates(c *call, _ *none) ([]api.Template, error) {
	var all []api.Template
	for _, r := range s.templatesOf(c.caller, true) {
		all = append(all, r.DescribeAll()...)
	}
	return convert(all, func(t api.Template) api.Template {
		t.Name = c.shown(t.Name)
		return t
	}), nil
}

func (s *Server) removeTemplate(c *call, _ *none) (none, error) {
	text := c.r.PathValue("name")
	if name, tag, err := templates.Parse(c.Name, text); err == nil && tag == "" {
		s.builds.end(func(other templates.Name) bool { return other == name })
	}
	defer s.countStored()
	return none{}, s.catalog.RemoveNamed(c.Name, text)
}

// admitTemplate holds the sandbox that makes a snapshot to its owner's quota, and to today's ceiling.
func (s *Server) admitTemplate(ctx context.Context, owner string, spec *api.Spec) (release func(), err error) {
	who := theOperator
	if owner != "" {
		if who, err = s.known(s.keys.Get(owner)); err != nil {
			return nil, err
		}
	}
	rules := wire.Rules(spec.Policy)
	rules.Allow = slices.DeleteFunc(rules.Allow, func(rule string) bool {
		_, beyond := s.ceiling.policy(who, wire.Policy{Allow: []string{rule}})
		return beyond != nil
	})
	if spec.Policy, err = s.ceiling.policy(who, rules); err != nil {
		return nil, err
	}
	// Its snapshot needs room for its memory too.
	room := &claim{quota: loadOf(1, spec.CPUs, spec.Memory, spec.Disk+spec.Memory)}
	if _, err := s.reserve(ctx, who, room); err != nil {
		return nil, err
	}
	return func() {
		s.countStored()
		s.release(room)
	}, nil
}

// warmTemplates readies one at a time: the operator's, and then the snapshots of keys'.
func (s *Server) warmTemplates() {
	ctx := s.stopping
	report := func(name string, err error) {
		if err != nil && ctx.Err() == nil && !errors.Is(err, api.ErrDraining) {
			s.log.Warn("could not warm a template", "template", name, "error", err)
		}
	}
	// Whether there is a network is part of a boot cache's key. This is as for E2B's creates.
	var policy *api.Policy
	if len(s.ceiling.allow) > 0 {
		policy = &api.Policy{}
	}
	for _, name := range slices.Sorted(maps.Keys(s.config.Templates)) {
		if spec := s.config.Templates[name]; spec.Snapshot == "" {
			spec.Policy = policy
			report(name, s.engine.Warm(ctx, spec))
		}
	}

	all := s.templatesOf(theOperator, false)
	slices.SortStableFunc(all, func(a, b *templates.Record) int { return strings.Compare(a.Name.Owner, b.Name.Owner) })
	for _, r := range all {
		b, err := r.Tagged(templates.DefaultTag)
		if err != nil || ctx.Err() != nil {
			continue
		}
		found := &templates.Found{Name: r.Name, Build: b}
		if r.Name.Owner == "" {
			err = s.catalog.Warm(ctx, found, api.Spec{Policy: policy})
		} else {
			err = s.catalog.Refresh(ctx, found)
		}
		report(r.Name.String(), err)
	}
}
