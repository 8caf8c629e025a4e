package daemon

import (
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const maxName = 63

func checkName(name string) error {
	switch {
	case name == "":
	case len(name) > maxName || store.CheckName(name) != nil:
		return invalid("the name %.80q: use up to %d letters, digits, dots, dashes and underscores, and start with a letter or digit", name, maxName)
	case fleet.IsID(name):
		return invalid("the name %q could be an ID; add a dash to it", name)
	}
	return nil
}

// resolve returns the ID that text stands for among the caller's sandboxes: as a name, or else as the start of
// an ID. The operator's own names come before those of keys.
func (s *Server) resolve(c *call, text string) (id string, err error) {
	if fleet.IsID(text) {
		return text, nil
	}
	boxes := slices.DeleteFunc(s.all(), func(b *sandbox) bool { return !c.owns(b.owner) })
	for _, stands := range []func(*sandbox) bool{
		func(b *sandbox) bool { return b.first.Name == text && b.owner == c.Name },
		func(b *sandbox) bool { return b.first.Name == text },
		// A name that has just ended must not come to mean another sandbox.
		func(b *sandbox) bool {
			return strings.HasPrefix(b.ID(), text) && s.endings.named(c.caller, text) == nil
		},
	} {
		var ids []string
		for _, b := range boxes {
			if stands(b) && (!b.IsRemote() || s.stillStored(c, b)) {
				ids = append(ids, b.ID())
			}
		}
		if slices.Sort(ids); len(ids) > 1 {
			return "", invalid("%.140q stands for several sandboxes, such as %s and %s; give more of the ID", text, ids[0], ids[1])
		} else if len(ids) == 1 {
			return ids[0], nil
		}
	}
	return "", s.notFound(c.caller, text)
}

func (s *Server) stillStored(c *call, b *sandbox) bool {
	_, _ = s.engine.Sandbox(c.ctx, b.ID()) // which closes one that another host has taken
	return b.State() != api.Closed
}
