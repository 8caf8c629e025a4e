package bulkhead

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const (
	storedTemplates = 64
	openTemplates   = 16
)

// templateCache keeps the templates that were used most lately open.
type templateCache struct {
	mu      sync.Mutex
	entries []*templateEntry // the latest last
}

type templateEntry struct {
	key      string
	ready    chan struct{}
	snapshot *store.Snapshot // under the cache's lock; nil until ready
}

// template returns a booted guest that has run no user code, and makes it if need
// be. Its key covers all that went into it, so a change of any makes another.
func (e *Engine) template(ctx context.Context, shape store.Shape, files *bootFiles) (_ *store.Snapshot, key string, err error) {
	cpu, err := e.host.CPU(&shape)
	if err != nil {
		return nil, "", err
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %d %t %s %s %s %s %s %s", shape.CPUs, shape.Memory, shape.Disk, shape.Network,
		files.kernel.Foreign, files.agent.Foreign, files.rootVersion, modelOf(&shape), cpu.Identity, machine.KernelArguments))
	key = hex.EncodeToString(sum[:16])
	for {
		template, entry, mine := e.templates.get(key)
		if template != nil {
			template.AgentDisk, template.RootDisk = files.agent.Retain(), files.root.Retain()
			return template, key, nil
		}
		if mine {
			template, err = e.loadTemplate(ctx, key, shape, files)
			if e.templates.put(entry, template); err != nil {
				return nil, "", err
			}
		}
		select {
		case <-entry.ready:
		case <-ctx.Done():
			return nil, "", context.Cause(ctx)
		}
	}
}

func (e *Engine) loadTemplate(ctx context.Context, key string, shape store.Shape, files *bootFiles) (*store.Snapshot, error) {
	template, err := e.store.Load(store.Templates, key)
	if err == nil {
		return template, nil
	}
	if !errors.Is(err, ErrNotFound) {
		_ = e.store.Remove(store.Templates, key) // if it stays, the new one is just not kept
	}
	if template, err = e.bootTemplate(ctx, shape, files); err != nil {
		return nil, err
	}
	// The cache must not keep an image in use.
	template.AgentDisk.Release()
	template.RootDisk.Release()
	template.AgentDisk, template.RootDisk = nil, nil
	err = errors.Join(e.store.PruneTemplates(storedTemplates-1), e.store.Commit(store.Templates, key, template))
	if err != nil && !errors.Is(err, ErrExists) {
		e.config.Logger.Warn("could not store a template, so the next process will make it again", "error", err)
	}
	return template, nil
}

func (e *Engine) discardTemplate(key string) {
	e.templates.mu.Lock()
	defer e.templates.mu.Unlock()
	e.templates.drop(func(entry *templateEntry) bool { return entry.key == key })
	_ = e.store.Remove(store.Templates, key) // if it stays, the retry reports why it is bad
}

// get returns a hold on a template, or else its entry: to fill if it is mine, and
// otherwise to wait for.
func (c *templateCache) get(key string) (_ *store.Snapshot, _ *templateEntry, mine bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.entries, func(entry *templateEntry) bool { return entry.key == key })
	if i < 0 {
		excess := len(c.entries) + 1 - openTemplates
		c.drop(func(*templateEntry) bool { excess--; return excess >= 0 })
		entry := &templateEntry{key: key, ready: make(chan struct{})}
		c.entries = append(c.entries, entry)
		return nil, entry, true
	}
	entry := c.entries[i]
	c.entries = append(slices.Delete(c.entries, i, i+1), entry)
	if entry.snapshot == nil {
		return nil, entry, false
	}
	return entry.snapshot.Clone(), nil, false
}

func (c *templateCache) put(entry *templateEntry, template *store.Snapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry.snapshot = template; template == nil {
		c.entries = slices.DeleteFunc(c.entries, func(other *templateEntry) bool { return other == entry })
	}
	close(entry.ready)
}

// drop closes the ready templates that match.
func (c *templateCache) drop(match func(*templateEntry) bool) {
	c.entries = slices.DeleteFunc(c.entries, func(entry *templateEntry) bool {
		if entry.snapshot == nil || !match(entry) {
			return false
		}
		entry.snapshot.Release()
		return true
	})
}

func (c *templateCache) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop(func(*templateEntry) bool { return true })
}
