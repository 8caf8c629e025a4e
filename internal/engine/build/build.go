// Package build makes images step by step. Each step is a transient sandbox on the files of the step
// before, and its changes become a layer. Steps are cached by what went into them.
//
// It trusts its caller, and no guest: a layer goes to the image store unread, and a step can spoil
// only the cache of its own scope.
//
// Its one lock is Builder.mu, under which nothing waits. Across processes, an flock on each entry of
// the cache keeps it while a build uses it.
package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// DefaultCacheBytes is that of [Options].
const DefaultCacheBytes = 20 << 30

// Options sets up a [Builder].
type Options struct {
	// Scope is a key's name, or empty. Neither cached steps nor cache mounts cross scopes.
	Scope string
	// Spec is that of each step. Only CPUs, CPUModel, Memory, Disk, Limits, Policy and Events count.
	Spec api.Spec
	// Admit, if set, can refuse each step that is not cached, and a commit.
	Admit func(ctx context.Context) error
	// CacheBytes is what Close cuts the scope's cache down to.
	CacheBytes int64
}

// Builder is one build. It is safe for concurrent use.
type Builder struct {
	engine  *engine.Engine
	images  *image.Store
	options Options
	cache   *cache

	mu   sync.Mutex
	held undo.Stack
}

// New starts a build, which the caller must close.
func New(e *engine.Engine, o Options) (*Builder, error) {
	if o.CacheBytes < 0 {
		return nil, fmt.Errorf("%w size of the build cache: it is negative", api.ErrInvalid)
	}
	s := o.Spec
	// A boot cache would be used once, since each step has a root of its own.
	o.Spec = api.Spec{
		Cold: true, CPUs: s.CPUs, CPUModel: s.CPUModel, Memory: s.Memory, Disk: cmp.Or(s.Disk, api.DefaultBuildDisk),
		Limits: s.Limits, Policy: s.Policy, Events: s.Events,
	}
	// Otherwise a build whose steps are all cached would pass with any.
	if err := engine.CheckSpec(o.Spec); err != nil {
		return nil, err
	}
	return &Builder{engine: e, images: e.ImageStore(), options: o, cache: newCache(e, o.Scope)}, nil
}

// Close ends the use of every State, and trims the cache. No other call may be in progress.
func (b *Builder) Close() error {
	b.mu.Lock()
	held := b.held
	b.held = undo.Stack{}
	b.mu.Unlock()
	err := held.Run()
	defer b.images.Collect() // a name may have moved on from layers that this build held
	if failure := b.cache.trim(context.Background(), cmp.Or(b.options.CacheBytes, DefaultCacheBytes)); failure != nil {
		// The build's own result stands, and the next one tries again.
		b.engine.Logger().Warn("could not trim the build cache", "error", failure)
	}
	return err
}

func (b *Builder) releaseAtClose(release func() error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.held.Push(release)
}

// State is an image in the making. It is a value: replace the slices and maps of its Config, and
// never write into them.
type State struct {
	Config image.Config
	Author string

	files   *tree // nil for none
	history []image.History
	noted   int // where the lines start that Note has added since the files changed
}

// tree is the files of a State.
type tree struct {
	// image stays open until Close. Its name may have come to mean another since.
	image *image.Image
	// own is how many of its layers, at the top, steps have made.
	own int
	// bootName returns a name that means these files until Close, and has no config.
	bootName func(ctx context.Context) (string, error)
}

// Scratch has no files.
func Scratch() State { return State{} }

// Note adds a line to the history, for an instruction that changes no file.
func (s State) Note(createdBy string) State {
	line := image.History{CreatedBy: createdBy, EmptyLayer: true}
	if n := len(s.history); n > 0 {
		line.Created = s.history[n-1].Created // so that a rebuild from the cache has the same digest
	}
	s.history = append(slices.Clip(s.history), line)
	return s
}

// id is the same only for the same files.
func (s State) id() string {
	if s.files == nil {
		return ""
	}
	return s.files.image.DiskID
}

// stored returns nil for no files.
func (s State) stored() *image.Image {
	if s.files == nil {
		return nil
	}
	return s.files.image
}

// with returns the State that a step has led to.
func (s State) with(files *tree, description string) State {
	s.history = slices.Clone(s.history)
	if len(files.image.Layers) == 1 {
		// An empty image has a layer only until it gets a true one.
		for i := range s.history {
			s.history[i].EmptyLayer = true
		}
	}
	s.history = append(s.history, image.History{Created: files.image.Added.Truncate(time.Second), CreatedBy: description})
	s.files, s.noted = files, len(s.history)
	return s
}

// From starts from a stored image. It pulls nothing.
func (b *Builder) From(name string) (State, error) {
	img, err := b.images.Acquire(name)
	if err != nil {
		return State{}, err
	}
	return b.stateOf(img), nil
}

// stateOf takes over img.
func (b *Builder) stateOf(img *image.Image) State {
	b.releaseAtClose(img.Close)
	alias := func(ctx context.Context) (string, error) {
		return b.newName(func(name string) (image.Info, error) { return b.images.Tag(ctx, img, name, image.Config{}) })
	}
	return State{Config: img.Config, Author: img.Author, history: img.History, noted: len(img.History), files: &tree{image: img, bootName: alias}}
}

// newName has add store an image that lasts until Close.
func (b *Builder) newName(add func(name string) (image.Info, error)) (string, error) {
	e, err := b.cache.newEntry()
	if err != nil {
		return "", err
	}
	b.releaseAtClose(e.release)
	_, err = add(e.name)
	return e.name, err
}

// Name stores s as an image, in place of any of that name.
func (b *Builder) Name(ctx context.Context, s State, name string) (image.Info, error) {
	img := s.stored()
	if img == nil {
		empty, err := b.bootName(ctx, s)
		if err != nil {
			return image.Info{}, err
		}
		if img, err = b.images.Acquire(empty); err != nil {
			return image.Info{}, err
		}
		defer img.Close()
	}
	// A cached step's image has the history of no build in particular.
	described := *img
	described.Author = s.Author
	if s.files != nil {
		described.History = s.history[:s.noted]
	}
	return b.images.Tag(ctx, &described, name, s.Config, s.history[s.noted:]...)
}

func (b *Builder) bootName(ctx context.Context, s State) (string, error) {
	if s.files != nil {
		return s.files.bootName(ctx)
	}
	return b.newName(func(name string) (image.Info, error) { return b.images.Extend(ctx, nil, nil, name, image.Config{}) })
}

func (b *Builder) admit(ctx context.Context) error {
	if err := b.engine.CheckDisk(); err != nil || b.options.Admit == nil {
		return err
	}
	return b.options.Admit(ctx)
}

// A step makes a layer over a State.
type step struct {
	description string
	// key has all that decides the layer, beside the files below it.
	key     key
	noCache bool
	// write writes the layer, and succeeds only if that is whole.
	write producer
}

// take returns the State after a step, from the cache if it can.
func (b *Builder) take(ctx context.Context, s State, st step) (_ State, cached bool, err error) {
	if ctx.Err() != nil {
		return State{}, false, context.Cause(ctx)
	}
	sum := st.key.add(s.id()).sum()
	if !st.noCache {
		if files := b.findCached(sum); files != nil {
			return s.with(files, st.description), true, nil
		}
	}
	if err := b.admit(ctx); err != nil {
		return State{}, false, err
	}
	files, e, err := b.extend(ctx, s, st.write)
	if err != nil {
		return State{}, false, err
	}
	if err := e.publish(sum, files.own); err != nil {
		return State{}, false, fmt.Errorf("cache the step: %w", err)
	}
	return s.with(files, st.description), false, nil
}

// findCached takes whatever is wrong with an entry for a miss, which replaces it.
func (b *Builder) findCached(sum string) *tree {
	e, own := b.cache.find(sum)
	if e == nil {
		return nil
	}
	b.releaseAtClose(e.release)
	files, _ := b.open(e, own)
	return files
}

func (b *Builder) open(e *entry, own int) (*tree, error) {
	img, err := b.images.Acquire(e.name)
	if err != nil {
		return nil, err
	}
	b.releaseAtClose(img.Close)
	return &tree{image: img, own: own, bootName: func(context.Context) (string, error) { return e.name, nil }}, nil
}

// extend stores the files of s with a layer over them.
func (b *Builder) extend(ctx context.Context, s State, write producer) (*tree, *entry, error) {
	own := 1
	if s.files != nil {
		own += s.files.own
	}
	e, err := b.cache.newEntry()
	if err != nil {
		return nil, nil, err
	}
	b.releaseAtClose(e.release)
	err = pipe(ctx, write, func(ctx context.Context, layer io.Reader) error {
		_, err := b.images.Extend(ctx, s.stored(), layer, e.name, image.Config{}, image.History{})
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	files, err := b.open(e, own)
	return files, e, err
}

// inSandbox calls use with a sandbox on the files of s, and ends that afterwards.
func (b *Builder) inSandbox(ctx context.Context, s State, use func(*engine.Sandbox) error) error {
	spec := b.options.Spec
	spec.Policy = nil
	box, err := b.boot(ctx, s, spec, nil)
	if err != nil {
		return err
	}
	return closeAfter(box, use(box))
}

func (b *Builder) boot(ctx context.Context, s State, spec api.Spec, caches []cacheMount) (_ *engine.Sandbox, err error) {
	if spec.Image, err = b.bootName(ctx, s); err != nil {
		return nil, err
	}
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		var box *engine.Sandbox
		volumes, err := b.chooseVolumes(caches)
		if err == nil {
			box, err = b.engine.Create(ctx, spec, engine.Extras{Transient: true, OwnAuthority: true, Caches: volumes})
		}
		// A step takes all its caches or none, so no two wait for each other.
		if len(caches) == 0 || !errors.Is(err, api.ErrInUse) {
			return box, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// closeAfter reports the first failure, which is often the cause of the second.
func closeAfter(box *engine.Sandbox, err error) error {
	failure := box.Close()
	return cmp.Or(err, failure)
}
