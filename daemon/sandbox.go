package daemon

import (
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// sandbox is one of the engine's, with what the daemon keeps of it between requests. Its
// state and its clock are the engine's alone.
type sandbox struct {
	*engine.Sandbox
	// library is the same sandbox, for its commands, files and ports.
	library  *bulkhead.Sandbox
	server   *Server
	commands *process.Table
	guest    *envd.Guest
	// first is its record as it was found. Only an empty Seed changes later.
	first   record
	owner   string
	created time.Time
	load    load

	mu      sync.Mutex
	samples []sample
}

func (b *sandbox) seed() string {
	if b.first.Seed != "" {
		return b.first.Seed
	}
	return decodeRecord(b.Tenant()).Seed
}

func (b *sandbox) position() position { return position{b.created.UnixNano(), b.ID()} }

// wrap returns the daemon's one view of a sandbox, and keeps that until it is closed.
func (s *Server) wrap(box *engine.Sandbox) *sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.sandboxes[box.ID()]; b != nil && b.Sandbox == box {
		return b
	}
	info := box.Info()
	b := &sandbox{
		Sandbox: box, library: (*bulkhead.Sandbox)(box), server: s, first: decodeRecord(box.Tenant()),
		created: info.Created, load: loadOf(1, info.CPUs, info.Memory, info.Disk),
	}
	b.owner, b.commands = b.first.Owner, process.NewTable(b.library)
	b.guest = envd.New(b.library, b.commands, b.template(&info))
	if info.State != api.Closed {
		s.sandboxes[info.ID] = b
	}
	return b
}

func (s *Server) forget(b *sandbox) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sandboxes[b.ID()] == b {
		delete(s.sandboxes, b.ID())
	}
}

// heed follows the engine's stream of changes.
func (s *Server) heed(box *engine.Sandbox, n api.Notice) {
	b := s.wrap(box)
	switch n.Kind {
	case api.NoticeSuspended, api.NoticeEnded, api.NoticeRolledBack, api.NoticeRestarted, api.NoticeClosed:
		b.commands.Reset()
		b.guest.Reset()
	}
	isCopy := n.Kind == api.NoticeCreated && (n.Detail != "" || box.Info().Snapshot != "")
	if isCopy || n.Kind == api.NoticeAdopted || n.Kind == api.NoticeResumed || n.Kind == api.NoticeRolledBack {
		b.commands.EnforceTimeouts()
	}

	switch n.Kind {
	case api.NoticeAdopted:
	case api.NoticeClosed:
		s.forget(b)
	case api.NoticeRemoved:
		if err := s.endings.add(endingOf(box.Ending())); err != nil {
			s.log.Warn("could not record why a sandbox was removed", "sandbox", box.ID(), "error", err)
		}
		b.report(n)
	case api.NoticeSnapshotted, api.NoticeRolledBack:
		n.Detail = strings.TrimPrefix(n.Detail, b.owner+".")
		b.report(n)
	default:
		b.report(n)
	}
}

func (b *sandbox) report(n api.Notice) {
	var fields map[string]string
	if n.Detail != "" {
		fields = map[string]string{"detail": n.Detail}
	}
	b.guest.Log.Add("sandbox", "Sandbox "+string(n.Kind), fields, nil)
	b.announce(n)
}
