package daemon

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// The kinds of what is stored.
const (
	kindSandboxes  = "sandboxes"
	kindSnapshots  = "snapshots"
	kindImages     = "images"
	kindTemplates  = "templates"
	kindVolumes    = "volumes"
	kindBuildCache = "build cache"
	kindBootCaches = "boot caches"
)

func storeRoutes() []*route {
	return []*route{
		handle("GET "+own+"/store", "Say what the caller has stored, by kind", http.StatusOK, (*Server).storeUsage),
		handle("GET "+own+"/store/waste", "List what has no name and is not in use", http.StatusOK, (*Server).listWaste),
		handle("POST "+own+"/store/waste", "Remove those of the items that still are waste, and list them", http.StatusOK, (*Server).removeWaste),
	}
}

// waste is an item, and how to remove it.
type waste struct {
	client.Waste
	remove func() error
}

// answersForShared is false for all but one of a fleet's workers, so that what they share is counted once.
func (c *call) answersForShared() bool { return routingOf(c.ctx).role != fleet.RolePart }

func (s *Server) findWaste(c *call) (all []waste) {
	for _, b := range s.all() {
		if c.owns(b.owner) && b.State() == api.Ended && b.first.Name == "" {
			all = append(all, waste{client.Waste{Kind: kindSandboxes, Name: b.ID(), Bytes: b.StoredBytes(), Why: "it has ended"}, func() error {
				return b.RemoveIfEnded(c.seenThrough(), c.title())
			}})
		}
	}
	if bytes := s.buildCacheBytes(c.caller); bytes > 0 {
		all = append(all, waste{client.Waste{Kind: kindBuildCache, Name: s.workerName(), Bytes: bytes, Why: "a build makes it again"}, func() error {
			_, err := build.Prune(c.ctx, s.engine, c.Name)
			return err
		}})
	}
	if c.operator {
		for _, cache := range s.engine.Store().BootCacheUses() {
			if !cache.InUse {
				all = append(all, waste{client.Waste{Kind: kindBootCaches, Name: cache.Name, Bytes: cache.Bytes, Why: "a create makes it again"}, func() error {
					return s.engine.Store().Remove(store.BootCaches, cache.Name)
				}})
			}
		}
	}
	if c.answersForShared() {
		all = append(all, s.untaggedBuilds(c.caller)...)
	}
	return all
}

func (s *Server) workerName() string {
	if s.worker == nil {
		return ""
	}
	return s.worker.Name
}

// buildCacheBytes leaves out the layers that an image has too.
func (s *Server) buildCacheBytes(who caller) int64 {
	all, _ := s.engine.ImageStore().List() // a listing logs those that cannot be read
	all = slices.DeleteFunc(all, func(info image.Info) bool { return strings.HasPrefix(info.Name, image.StepsPrefix) })
	bytes, _ := build.CacheBytes(s.engine, who.Name, all...) // likewise
	return bytes
}

func (s *Server) untaggedBuilds(who caller) (all []waste) {
	for _, r := range s.templatesOf(who, false) {
		var tagged []image.Info
		for _, b := range r.Builds {
			if len(r.TagsOf(b.ID)) > 0 {
				tagged = append(tagged, s.imageOfBuild(r, b)...)
			}
		}
		for _, b := range r.Untagged() {
			bytes := image.TotalSize(append(s.imageOfBuild(r, b), tagged...)) - image.TotalSize(tagged)
			item := client.Waste{Kind: kindTemplates, Name: who.shown(r.Name.String()) + ":" + b.ID, Bytes: bytes, Why: "no tag names this build"}
			all = append(all, waste{item, func() error { return s.catalog.RemoveUntagged(r.Name, b.ID) }})
		}
	}
	return all
}

// imageOfBuild returns none for a build that has failed.
func (s *Server) imageOfBuild(r *templates.Record, b *templates.Build) []image.Info {
	info, err := s.engine.ImageStore().Stat(templates.ImageOf(r.Name, b.ID))
	if err != nil {
		return nil
	}
	return []image.Info{info}
}

func (s *Server) listWaste(c *call, _ *none) ([]client.Waste, error) {
	return convert(s.findWaste(c), func(w waste) client.Waste { return w.Waste }), nil
}

// removeWaste takes nothing that its caller has not been shown.
func (s *Server) removeWaste(c *call, in *wire.Prune) ([]client.Waste, error) {
	defer s.countStored()
	removed := []client.Waste{}
	for _, w := range s.findWaste(c) {
		if !slices.Contains(in.Items, w.Kind+"/"+w.Name) {
			continue
		}
		if err := w.remove(); err == nil {
			removed = append(removed, w.Waste)
		} else if !errors.Is(err, api.ErrInUse) && !errors.Is(err, api.ErrNotFound) {
			return nil, err
		}
	}
	return removed, nil
}

// storeUsage counts what is shared once within a kind, and again in each other kind that has it.
func (s *Server) storeUsage(c *call, _ *none) ([]client.StoreUsage, error) {
	rows := convert([]string{kindSandboxes, kindSnapshots, kindImages, kindTemplates, kindVolumes, kindBuildCache, kindBootCaches},
		func(kind string) client.StoreUsage { return client.StoreUsage{Kind: kind} })
	row := func(kind string) *client.StoreUsage {
		return &rows[slices.IndexFunc(rows, func(r client.StoreUsage) bool { return r.Kind == kind })]
	}
	add := func(kind string, count int, bytes int64) {
		row(kind).Count, row(kind).Bytes = row(kind).Count+count, row(kind).Bytes+bytes
	}
	for _, b := range s.owned(c) {
		if !b.IsRemote() || c.answersForShared() {
			add(kindSandboxes, 1, b.StoredBytes())
		}
	}
	if bytes := s.buildCacheBytes(c.caller); bytes > 0 {
		add(kindBuildCache, 1, bytes)
	}
	if c.operator {
		for _, cache := range s.engine.Store().BootCacheUses() {
			add(kindBootCaches, 1, cache.Bytes)
		}
	}
	for _, w := range s.findWaste(c) {
		row(w.Kind).Reclaimable += w.Bytes
	}
	if c.answersForShared() {
		return rows, s.addShared(c, add)
	}
	return rows, nil
}

func (s *Server) addShared(c *call, add func(kind string, count int, bytes int64)) error {
	add(kindSnapshots, len(s.snapshots(c.caller)), 0)
	for owner, bytes := range s.engine.SnapshotBytes(func(snapshot api.Snapshot) bool { return !templates.IsSnapshot(snapshot) }) {
		if c.owns(owner) {
			add(kindSnapshots, 0, bytes)
		}
	}
	for owner, bytes := range s.engine.SnapshotBytes(templates.IsSnapshot) {
		if c.owns(owner) {
			add(kindTemplates, 0, bytes)
		}
	}
	var images []image.Info
	for _, r := range s.templatesOf(c.caller, false) {
		add(kindTemplates, 1, 0)
		for _, b := range r.Builds {
			images = append(images, s.imageOfBuild(r, b)...)
		}
	}
	add(kindTemplates, 0, image.TotalSize(images))
	for _, v := range s.volumes(c.caller) {
		add(kindVolumes, 1, s.engine.Store().VolumeBytes(v.Name))
	}

	listed, err := s.listImages(c, nil)
	images = nil
	for _, shown := range listed {
		own, _ := s.storedImage(c.caller, shown.Name) // or else it is one that the key shares
		if info, err := s.engine.ImageStore().Stat(cmp.Or(own.Name, shown.Name)); err == nil {
			images = append(images, info)
		}
	}
	add(kindImages, len(listed), image.TotalSize(images))
	return err
}
