package tools

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/client"
)

type forkInput struct {
	target
	Count int `json:"count,omitempty" jsonschema:"how many copies, by default 1"`
}

type rollbackInput struct {
	target
	Snapshot string `json:"snapshot" jsonschema:"a name from snapshot_sandbox"`
}

type portInput struct {
	target
	Port uint16 `json:"port" jsonschema:"a TCP port that a program in the sandbox listens on"`
}

func (s *Session) addLifecycle() {
	add(s, "create_sandbox", "Create a sandbox, and return its ID.", s.create)
	addFor(s, "fork_sandbox", "Copy a sandbox with its files, memory and running processes, and return the copies' IDs, one to a line.", s.fork)
	addFor(s, "snapshot_sandbox", "Save a sandbox's whole state, and return a name for rollback_sandbox.", s.snapshot)
	addFor(s, "rollback_sandbox", "Return a sandbox to a snapshot that was taken of it. All that happened since is lost.", s.rollback)
	addFor(s, "remove_sandbox", "End a sandbox, and remove its files.", s.remove)
	addFor(s, "expose_port", "Let the user reach a port of a sandbox, and return how.", s.expose)
}

func (s *Session) roomFor(n int) error {
	if n < 1 || len(s.ids()) > maxSandboxes-n {
		return fmt.Errorf("a session has from 1 to %d sandboxes, and this one has %d; remove_sandbox makes room", maxSandboxes, len(s.ids()))
	}
	return nil
}

func (s *Session) keep(described client.Sandbox) *sandbox {
	box := &sandbox{Sandbox: described, told: map[string]uint64{}, ports: map[uint16]string{}}
	box.life, box.end = context.WithCancel(s.life)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sandboxes[box.ID] = box
	return box
}

// What makes something is seen through even if its call is cancelled, so that the session knows of it.

func (s *Session) create(ctx context.Context, _ *struct{}, out *answer) error {
	s.making.Lock()
	defer s.making.Unlock()
	if err := cmp.Or(ctx.Err(), s.roomFor(1)); err != nil {
		return err
	}
	described, err := s.client.Create(context.WithoutCancel(ctx), s.config.Spec)
	if err != nil {
		return err
	}
	box := s.keep(described)
	if s.config.Prepare != nil {
		if err := s.config.Prepare(ctx, box.ID); err != nil {
			return errors.Join(err, s.remove(context.WithoutCancel(ctx), box, nil, &answer{}))
		}
	}
	out.note(box.ID)
	return nil
}

func (s *Session) fork(ctx context.Context, box *sandbox, in *forkInput, out *answer) error {
	s.making.Lock()
	defer s.making.Unlock()
	count := cmp.Or(in.Count, 1)
	if err := cmp.Or(ctx.Err(), s.roomFor(count)); err != nil {
		return err
	}
	forks, err := s.client.Fork(context.WithoutCancel(ctx), box.ID, count)
	for _, fork := range forks {
		out.note(s.keep(fork).ID)
	}
	return err
}

func (s *Session) snapshot(ctx context.Context, box *sandbox, _ *target, out *answer) error {
	s.making.Lock()
	defer s.making.Unlock()
	if len(s.snapshots) >= maxSnapshots {
		return fmt.Errorf("a session takes up to %d snapshots", maxSnapshots)
	}
	taken, err := s.client.Snapshot(context.WithoutCancel(ctx), box.ID, "mcp-"+strings.ToLower(rand.Text()[:12]))
	if err == nil {
		s.snapshots = append(s.snapshots, taken.Name)
		out.note(taken.Name)
	}
	return err
}

func (s *Session) rollback(ctx context.Context, box *sandbox, in *rollbackInput, out *answer) error {
	s.making.Lock()
	taken := slices.Clone(s.snapshots)
	s.making.Unlock()
	if !slices.Contains(taken, in.Snapshot) {
		return fmt.Errorf("this session has no snapshot %.60q; it has %q", in.Snapshot, taken)
	}
	if err := s.client.Rollback(ctx, box.ID, in.Snapshot); err != nil {
		return err
	}
	box.mu.Lock()
	defer box.mu.Unlock()
	clear(box.told)
	out.note("Rolled back.")
	return nil
}

func (s *Session) remove(ctx context.Context, box *sandbox, _ *target, out *answer) error {
	if err := unlessGone(s.client.Remove(ctx, box.ID)); err != nil {
		return err
	}
	box.end()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sandboxes, box.ID)
	out.note("Removed.")
	return nil
}

func (s *Session) expose(_ context.Context, box *sandbox, in *portInput, out *answer) error {
	box.mu.Lock()
	defer box.mu.Unlock()
	if box.ports[in.Port] == "" {
		if in.Port == 0 || len(box.ports) >= maxPorts {
			return fmt.Errorf("a sandbox exposes up to %d ports, each from 1 to 65535", maxPorts)
		}
		how, err := s.config.Expose(box.life, &box.Sandbox, in.Port)
		if err != nil {
			return err
		}
		box.ports[in.Port] = how
	}
	out.note(box.ports[in.Port])
	return nil
}
