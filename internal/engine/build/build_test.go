package build

import (
	"archive/tar"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// layerBytes is about what each step of these tests adds.
const layerBytes = 256 << 10

func newEngine(t *testing.T) *engine.Engine {
	host := fake.New(t)
	e, err := engine.Open(engine.Options{Config: host.Config(), Jails: host, Network: host, LiveRoot: host.LiveRoot()})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, e.Close()) })
	return e
}

func newBuilder(t *testing.T, e *engine.Engine, o Options) *Builder {
	b, err := New(e, o)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Close()) })
	return b
}

// adding is a step that needs no guest, and gives another layer each time.
func adding(name string) step {
	return step{description: name, key: key{}.add(name), write: func(_ context.Context, w io.Writer) error {
		out := tar.NewWriter(w)
		if err := out.WriteHeader(&tar.Header{Name: name, Size: layerBytes}); err != nil {
			return err
		}
		_, err := io.CopyN(out, rand.Reader, layerBytes)
		return errors.Join(err, out.Close())
	}}
}

// chain takes a step for each letter, and returns the letters of those that were cached.
func chain(t *testing.T, b *Builder, letters string) (s State, cached string) {
	t.Helper()
	for _, letter := range letters {
		next, hit, err := b.take(t.Context(), s, adding(string(letter)))
		require.NoError(t, err)
		if hit {
			cached += string(letter)
		}
		s = next
	}
	return s, cached
}

// buildOnce is chain in a build of its own.
func buildOnce(t *testing.T, e *engine.Engine, o Options, letters string) (cached string) {
	t.Helper()
	b := newBuilder(t, e, o)
	_, cached = chain(t, b, letters)
	require.NoError(t, b.Close())
	return cached
}

func internalImages(t *testing.T, e *engine.Engine) int {
	infos, err := e.ImageStore().ListPrefix(image.InternalPrefix)
	require.NoError(t, err)
	return len(infos)
}

func TestARebuildRepeatsOnlyWhatFollowsAChange(t *testing.T) {
	e := newEngine(t)
	assert.Empty(t, buildOnce(t, e, Options{}, "abc"))
	assert.Equal(t, "abc", buildOnce(t, e, Options{}, "abc"))
	assert.Equal(t, "a", buildOnce(t, e, Options{}, "axc"))
	assert.Empty(t, buildOnce(t, e, Options{Scope: "other"}, "abc"))
}

func TestAStepWithNoCacheTakesThePlaceOfTheOldOne(t *testing.T) {
	e := newEngine(t)
	running := newBuilder(t, e, Options{})
	old, _ := chain(t, running, "a")

	b, again := newBuilder(t, e, Options{}), adding("a")
	again.noCache = true
	renewed, cached, err := b.take(t.Context(), Scratch(), again)
	require.NoError(t, err)
	require.NoError(t, b.Close())
	assert.False(t, cached)

	name, err := running.bootName(t.Context(), old)
	require.NoError(t, err)
	info, err := e.ImageStore().Stat(name)
	require.NoError(t, err)
	assert.Equal(t, old.id(), info.DiskID, "a build that is running keeps its files")
	found, _ := chain(t, running, "a")
	assert.Equal(t, renewed.id(), found.id())
	require.NoError(t, running.Close())
	assert.Equal(t, 1, internalImages(t, e))
}

func TestTheCacheLosesWhatWasUsedLongestAgo(t *testing.T) {
	e, small := newEngine(t), Options{CacheBytes: 3*layerBytes + layerBytes/2}
	buildOnce(t, e, small, "a")
	buildOnce(t, e, small, "xy")
	buildOnce(t, e, small, "a")
	buildOnce(t, e, small, "b")
	size, err := CacheBytes(e, "")
	require.NoError(t, err)
	assert.InDelta(t, 3*layerBytes, size, layerBytes/2)
	for letters, want := range map[string]string{"a": "a", "b": "b", "xy": "x"} {
		assert.Equal(t, want, buildOnce(t, e, Options{}, letters))
	}
}

func TestPruningSparesImagesAndBuildsThatAreRunning(t *testing.T) {
	e := newEngine(t)
	buildOnce(t, e, Options{Scope: "other"}, "o")
	b := newBuilder(t, e, Options{})
	s, _ := chain(t, b, "ab")
	named, err := b.Name(t.Context(), s, "app")
	require.NoError(t, err)
	_, err = b.chooseVolumes([]cacheMount{{id: "1"}})
	require.NoError(t, err)

	_, err = Prune(t.Context(), e, "")
	require.NoError(t, err)
	assert.Equal(t, 3, internalImages(t, e))
	beyond, err := CacheBytes(e, "", named)
	require.NoError(t, err)
	assert.Zero(t, beyond, "the cache mount is gone, and the image has both layers")

	require.NoError(t, b.Close())
	freed, err := Prune(t.Context(), e, "")
	require.NoError(t, err)
	assert.Equal(t, named.Size, freed)
	assert.Equal(t, 1, internalImages(t, e))
	img, err := e.ImageStore().Acquire("app")
	require.NoError(t, err)
	require.NoError(t, img.Close())
}

func TestAFailedStepIsNeitherCachedNorKept(t *testing.T) {
	e, failure := newEngine(t), errors.New("it failed at its very end")
	b, failing := newBuilder(t, e, Options{}), adding("a")
	failing.write = func(ctx context.Context, w io.Writer) error { return errors.Join(adding("a").write(ctx, w), failure) }
	_, _, err := b.take(t.Context(), Scratch(), failing)
	require.ErrorIs(t, err, failure)
	require.NoError(t, b.Close())
	assert.Zero(t, internalImages(t, e))
	assert.Empty(t, buildOnce(t, e, Options{}, "a"))
}

func TestADamagedCacheIsOnlyAMiss(t *testing.T) {
	e := newEngine(t)
	buildOnce(t, e, Options{}, "a")
	steps, err := filepath.Glob(newCache(e, "").path(stepPrefix + "*"))
	require.NoError(t, err)
	require.NoError(t, os.Truncate(steps[0], 5))
	assert.Empty(t, buildOnce(t, e, Options{}, "a"))
	assert.Equal(t, "a", buildOnce(t, e, Options{}, "a"))
	assert.Equal(t, 1, internalImages(t, e))
}

func TestOnlyAStepThatIsNotCachedNeedsAdmitting(t *testing.T) {
	e, full := newEngine(t), errors.New("over quota")
	buildOnce(t, e, Options{}, "a")
	b := newBuilder(t, e, Options{Admit: func(context.Context) error { return full }})
	s, _ := chain(t, b, "a")
	_, _, err := b.take(t.Context(), s, adding("b"))
	assert.ErrorIs(t, err, full)
}

func TestAnImageHasTheHistoryOfItsOwnBuild(t *testing.T) {
	b := newBuilder(t, newEngine(t), Options{})
	_, err := b.Name(t.Context(), Scratch().Note("LABEL"), "empty")
	require.NoError(t, err)
	for _, note := range []string{"first", "second"} {
		s, err := b.From("empty")
		require.NoError(t, err)
		s, _, err = b.take(t.Context(), s.Note(note), adding("a"))
		require.NoError(t, err)
		s.Author, s.Config.User = note, note
		info, err := b.Name(t.Context(), s.Note("USER"), "app")
		require.NoError(t, err)

		var lines []string
		for _, h := range info.History[1:] {
			lines = append(lines, h.CreatedBy+" "+strconv.FormatBool(h.EmptyLayer))
		}
		assert.Equal(t, []string{"LABEL true", note + " true", "a false", "USER true"}, lines)
		assert.Equal(t, []string{note, note}, []string{info.Author, info.Config.User})
	}
}

func TestBuildsShareACacheWhileItIsTrimmed(t *testing.T) {
	e := newEngine(t)
	var builds sync.WaitGroup
	for range 4 {
		builds.Go(func() {
			for range 3 {
				buildOnce(t, e, Options{CacheBytes: 1}, "abc")
			}
		})
	}
	builds.Wait()
	buildOnce(t, e, Options{CacheBytes: 1}, "")
	assert.Zero(t, internalImages(t, e))
}

func TestAPolicysKeyHasAllButItsSecretsValues(t *testing.T) {
	secret := func(name, value, host string) *api.Policy {
		return &api.Policy{Secrets: []api.Secret{{Name: name, Value: value, Hosts: []string{host}}}}
	}
	rule := []api.Rule{{Host: "example.com"}}
	sums := map[string]bool{}
	policies := []*api.Policy{
		nil, {}, {Allow: rule}, {Deny: rule}, {Allow: []api.Rule{{Host: "example.com", Internal: true}}},
		secret("A", "1", "example.com"), secret("B", "1", "example.com"), secret("A", "1", "example.org"),
	}
	for _, p := range policies {
		sums[key{}.addPolicy(p).sum()] = true
	}
	assert.Len(t, sums, len(policies))
	assert.True(t, sums[key{}.addPolicy(secret("A", "2", "example.com")).sum()])
}

func TestBadStepsAreRefusedBeforeAnySandbox(t *testing.T) {
	e := newEngine(t)
	_, err := New(e, Options{Spec: api.Spec{Memory: 1}})
	require.ErrorIs(t, err, api.ErrInvalid)
	b := newBuilder(t, e, Options{Admit: func(context.Context) error { return errors.New("it got as far as a sandbox") }})
	var caches []Mount
	for i := range api.MaxVolumes + 1 {
		caches = append(caches, Mount{Kind: Cache, Target: strconv.Itoa(i)})
	}
	for _, mounts := range [][]Mount{
		caches, make([]Mount, maxMounts+1), {{Kind: "ssh", Target: "/a"}}, {{Kind: Tmpfs, Target: "/a/.."}}, {{Kind: Bind, Target: "/a"}},
		{{Kind: Secret, Target: "/a", Data: make([]byte, maxSecret+1)}}, {{Kind: Bind, Target: "/a", From: &Source{Digest: "1"}}},
	} {
		_, _, err := b.Run(t.Context(), Scratch(), Run{Args: []string{"true"}, Mounts: mounts})
		assert.ErrorIs(t, err, api.ErrInvalid)
	}
	for _, paths := range [][]string{{"\xff"}, {"\x00"}, make([]string, maxPaths+1)} {
		_, _, err := b.Copy(t.Context(), Scratch(), Copy{From: Source{State: new(State)}, Paths: paths})
		assert.ErrorIs(t, err, api.ErrInvalid)
	}
}
