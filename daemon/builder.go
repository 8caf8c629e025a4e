package daemon

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	// buildShare is the part of a key's disk quota that its cache may keep, and that a step's disk is by default.
	buildShare   = 4
	minBuildDisk = 16 << 20
	maxKeyCache  = 20 << 30
	// growBy keeps each write of a context from being a claim.
	growBy = 1 << 20
)

// builder makes one image at a time for a caller, in one sandbox's share of its quota.
type builder struct {
	*build.Builder
	// ctx is for all of the build. It ends, with the reason as its cause, if the key is removed,
	// or the daemon is drained or stops.
	ctx context.Context
	// spec is that of its sandboxes, with the defaults and the ceiling's denials.
	spec api.Spec

	server *Server
	who    caller
	room   *claim
	// spare is what grow has claimed and not yet given out.
	spare int64
}

// admitBuild is the one way from a caller to a builder, which lasts until release. Only spec's
// size, CPU model, limits and events count. With a nil policy its steps have no network.
func (s *Server) admitBuild(ctx context.Context, who caller, spec api.Spec, policy *wire.Policy) (_ *builder, release func(), err error) {
	b := &builder{server: s, who: who}
	if b.spec, err = s.buildSpec(who, spec, policy); err != nil {
		return nil, nil, err
	}
	if err := s.mayBuild(who); err != nil {
		return nil, nil, err
	}
	b.room = &claim{quota: loadOf(1, b.spec.CPUs, b.spec.Memory, b.spec.Disk)}
	if _, err := s.reserve(ctx, who, b.room); err != nil {
		return nil, nil, err
	}
	options := build.Options{Scope: who.Name, Spec: b.spec, Admit: b.admitStep}
	if !who.operator {
		options.CacheBytes = max(min(maxKeyCache, who.Quota.Disk/buildShare), 1)
	}
	if b.Builder, err = build.New(s.engine, options); err != nil {
		s.release(b.room)
		return nil, nil, err
	}

	var end context.CancelCauseFunc
	b.ctx, end = context.WithCancelCause(ctx)
	go b.watch(end)
	return b, sync.OnceFunc(func() {
		end(nil)
		if err := b.Close(); err != nil {
			s.log.Error("a build could not be cleaned up", "key", who.Name, "error", err)
		}
		s.countStored()
		s.release(b.room)
	}), nil
}

func (s *Server) buildSpec(who caller, asked api.Spec, policy *wire.Policy) (spec api.Spec, err error) {
	if asked.CPUs < 0 || asked.CPUs > api.MaxCPUs || min(asked.Memory, asked.Disk) < 0 || max(asked.Memory, asked.Disk) > maxSize {
		return spec, invalid("a build has 1 to %d vCPUs, and memory and a disk of at most 1 TiB", api.MaxCPUs)
	}
	disk := int64(api.DefaultBuildDisk)
	if !who.operator {
		disk = max(min(disk, who.Quota.Disk/buildShare>>20<<20), minBuildDisk)
	}
	spec = api.Spec{
		CPUs: cmp.Or(asked.CPUs, api.DefaultCPUs), Memory: cmp.Or(asked.Memory, api.DefaultMemory), Disk: cmp.Or(asked.Disk, disk),
		CPUModel: asked.CPUModel, Limits: asked.Limits, Events: asked.Events,
	}
	if policy != nil {
		spec.Policy, err = s.ceiling.policy(who, *policy)
	}
	return spec, err
}

// mayBuild returns why a build can neither start nor go on, or nil.
func (s *Server) mayBuild(who caller) error {
	switch {
	case s.stopping.Err() != nil:
		return errStopping
	case s.engine.Draining():
		return api.ErrDraining
	case who.operator:
		return nil
	}
	if key, err := s.keys.Get(who.Name); errors.Is(err, keys.ErrUnknown) || err == nil && key.ID != who.ID {
		return errStranger
	}
	return nil
}

// watch is needed since a build may outlast its request, and a drain knows nothing of its sandboxes.
func (b *builder) watch(end context.CancelCauseFunc) {
	for b.ctx.Err() == nil {
		select {
		case <-b.ctx.Done():
		case <-b.server.stopping.Done():
		case <-time.After(revokeEvery):
		}
		if err := b.server.mayBuild(b.who); err != nil {
			end(err)
		}
	}
}

// admitStep lets a step start if the key still has room for its disk, beside all that is cached.
func (b *builder) admitStep(context.Context) error {
	if err := b.server.mayBuild(b.who); err != nil || b.who.operator {
		return err
	}
	b.server.countStored()
	return b.claimMore(1)
}

// grow counts more bytes of the host's disk against the key, until the release. It is for
// one goroutine at a time.
func (b *builder) grow(bytes int64) error {
	if short := bytes - b.spare; short > 0 {
		if err := b.claimMore(short + growBy); err != nil {
			return err
		}
		b.spare += short + growBy
	}
	b.spare -= bytes
	return nil
}

func (b *builder) claimMore(bytes int64) error {
	s, more := b.server, &claim{quota: load{disk: bytes}}
	if _, err := s.reserve(b.ctx, b.who, more); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	b.room.quota.add(more.quota)
	delete(s.claims, more)
	return nil
}
