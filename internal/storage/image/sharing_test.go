package image

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// countSent counts the bytes of what r is asked to send from now on.
func countSent(r *fakeRegistry) *atomic.Int64 {
	sent := &atomic.Int64{}
	r.setIntercept(func(_ http.ResponseWriter, req *http.Request, id string) bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		if req.Method == http.MethodGet {
			sent.Add(int64(len(r.blobs[id])))
		}
		return false
	})
	return sent
}

// storedBytes counts each file and folder at the larger of its length and its space.
func storedBytes(t testing.TB, s *Store) (total int64) {
	require.NoError(t, filepath.WalkDir(s.dir, func(_ string, d fs.DirEntry, err error) error {
		if err == nil {
			stat := must(d.Info())
			total += max(stat.Size(), stat.Sys().(*syscall.Stat_t).Blocks*512)
		}
		return err
	}))
	return total
}

// onBase publishes an image of base's layers and one more, without hashing the base again.
func (r *fakeRegistry) onBase(base []descriptor, diffIDs []string, tag string, own []byte) string {
	config := r.add(mediaOCIConfig, recipe{layers: append(make([][]byte, len(base)), own), diffIDs: diffIDs}.configJSON())
	layers := append(append([]descriptor{}, base...), r.add("", own))
	return r.tag(tag, r.addJSON(mediaOCIManifest, manifest{SchemaVersion: 2, Config: &config, Layers: layers}))
}

func TestAHundredImagesHaveTheirBaseOnce(t *testing.T) {
	const images, own = 100, 1 << 20
	// The base has as many files as Debian's image, and is never pulled by itself.
	var entries []entry
	for i := range 8000 {
		entries = append(entries, file(fmt.Sprintf("usr/share/package-%d/file-%d", i%400, i), ""))
		entries[i].Format = 0
	}
	r, s := newRegistry(t), newStore(t)
	base := []descriptor{r.add("", tarOf(entries...)), r.add("", tarOf(file("big", noise(4<<20))))}
	diffIDs, content := []string{base[0].Digest, base[1].Digest}, noise(own)
	var names []string
	for i := range images {
		names = append(names, r.onBase(base, diffIDs, fmt.Sprint(i), tarOf(file(fmt.Sprint("usr/share/package-7/own-", i), content))))
	}
	sent := countSent(r)
	var infos []Info
	for _, name := range names {
		infos = append(infos, mustPull(t, s, name))
	}
	require.Less(t, sent.Load(), base[0].Size+base[1].Size+images*(own+8<<10))
	baseSize := infos[0].Layers[0].Size + infos[0].Layers[1].Size
	require.Less(t, storedBytes(t, s), baseSize+images*(own+128<<10))
	require.InEpsilon(t, storedBytes(t, s), TotalSize(infos), 0.05)
	requireHolds(t, s, images, 2+images)
}

func TestConcurrentPullsDownloadTheirBaseOnce(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	base := r.add("", bigLayer)
	var names []string
	for i := range 6 {
		names = append(names, r.onBase([]descriptor{base}, []string{base.Digest}, fmt.Sprint(i), tarOf(file("own", fmt.Sprint(i)))))
	}
	// The base comes only once all the others wait for it.
	var waiting, pulls sync.WaitGroup
	var downloads atomic.Int32
	waiting.Add(len(names) - 1)
	r.setIntercept(func(_ http.ResponseWriter, req *http.Request, id string) bool {
		if id == base.Digest && req.Method == http.MethodGet && downloads.Add(1) == 1 {
			waiting.Wait()
		}
		return false
	})
	for _, name := range names {
		pulls.Go(func() {
			waits := sync.OnceFunc(waiting.Done)
			_, err := s.Pull(t.Context(), name, func(p Progress) {
				if p.Waiting {
					waits()
				}
			})
			assert.NoError(t, err)
		})
	}
	pulls.Wait()
	require.Equal(t, int32(1), downloads.Load())
	requireHolds(t, s, len(names), 1+len(names))
}

func TestNamingAStoredLayerDoesNotGiveIt(t *testing.T) {
	private, s := newRegistry(t), newStore(t)
	secret := tarOf(file("secret", "1"))
	blob := private.add("", gzipped(secret))
	diffIDs, own := []string{digestOf(secret)}, tarOf(hardLink("mine", "missing"))
	victim := mustPull(t, s, private.onBase([]descriptor{blob}, diffIDs, "1", tarOf())).Name
	refused := func(want error, name string) {
		t.Helper()
		_, err := s.Pull(t.Context(), name, nil)
		require.ErrorIs(t, err, want)
		require.ErrorContains(t, err, "layer 1 of 2", "nothing is tried on top of it")
	}

	// Another registry says that it has the blob, or sends another for the diff ID.
	hostile := newRegistry(t)
	hostile.blobs[blob.Digest] = make([]byte, blob.Size)
	refused(ErrDigest, hostile.onBase([]descriptor{blob}, diffIDs, "1", own))
	refused(ErrDigest, hostile.onBase([]descriptor{hostile.add("", tarOf())}, diffIDs, "2", own))
	// The same registry has another blob for it, or does not let this pull have the true one.
	refused(ErrDigest, private.onBase([]descriptor{private.add("", tarOf())}, diffIDs, "2", own))
	private.handle(blob.Digest, http.NotFound)
	refused(ErrNotFound, private.onBase([]descriptor{blob}, diffIDs, "3", own))
	_, err := s.Pull(t.Context(), victim, nil)
	require.ErrorIs(t, err, ErrNotFound, "with nothing to make")
	_, err = s.Import(t.Context(), layoutOf(t, recipe{layers: [][]byte{tarOf()}, diffIDs: diffIDs}), "mine", nil)
	require.ErrorIs(t, err, ErrDigest)

	require.Equal(t, map[string]string{"secret": "1"}, contents(t, s, victim))
	requireHolds(t, s, 1, 2)
}

func TestEachRegistrySendsAStoredLayerOnce(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, layoutOf(t, layered(bigLayer)), "imported")
	r := newRegistry(t)
	name, _ := r.serveBig()
	sent := countSent(r)
	mustPull(t, s, name)
	require.Greater(t, sent.Swap(0), int64(1<<20))
	mustPull(t, s, name)
	require.Less(t, sent.Load(), int64(8<<10))
	requireHolds(t, s, 2, 1)
}

func TestAStallingRegistryHoldsUpNoOther(t *testing.T) {
	slow, good, s := newRegistry(t), newRegistry(t), newStore(t)
	slowName, digest := slow.serveBig()
	goodName, _ := good.serveBig()
	slow.sendHalf(digest, nil)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	pulled := false
	_, err := s.Pull(ctx, slowName, func(p Progress) {
		if p.Done > 0 && !pulled {
			_, err := s.Pull(ctx, goodName, func(p Progress) {
				if p.Waiting {
					cancel()
				}
			})
			pulled = assert.NoError(t, err)
			cancel()
		}
	})
	require.ErrorIs(t, err, context.Canceled)
	require.True(t, pulled)
	requireHolds(t, s, 1, 1)
}

func TestSharedLayersCountAgainstTheLimits(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	layers := [][]byte{tarOf(file("a", ""), file("b", "")), tarOf(file("c", ""))}
	name := r.tag("1", r.addImage(layered(layers...)))
	mustPull(t, s, name)
	s.Limits.Entries = 2
	_, pullErr := s.Pull(t.Context(), name, nil)
	require.ErrorIs(t, pullErr, ErrLimit)
	_, importErr := s.Import(t.Context(), layoutOf(t, layered(layers...)), "app", nil)
	require.ErrorIs(t, importErr, ErrLimit)
}

func TestALayerGoesWithItsLastUser(t *testing.T) {
	s := newStore(t)
	mustExtend(t, s, "", "base", file("base", "1"))
	mustExtend(t, s, "base", "a", file("a", "2"))
	mustExtend(t, s, "a", "a", file("more", "3"))
	mustExtend(t, s, "base", "b", file("b", "4"))
	running := acquire(t, s, "b")
	// No other record is read, or this one would stop each removal.
	require.NoError(t, os.WriteFile(s.recordPath("newer:latest"), []byte(`{"version":99}`), 0o600))

	require.NoError(t, s.Remove("base"))
	requireHolds(t, s, 3, 4)
	require.NoError(t, s.Remove("a"))
	requireHolds(t, s, 2, 2)
	require.ErrorIs(t, s.Remove("b"), ErrInUse)
	require.Equal(t, map[string]string{"base": "1", "b": "4"}, contents(t, s, "b"))
	require.NoError(t, running.Close())
	require.NoError(t, s.Remove("b"))
	requireHolds(t, s, 1, 0)
}

func TestADamagedLayerIsMendedByImportingAgain(t *testing.T) {
	layout := layoutOf(t, layered(tarOf(file("a", "1")), tarOf(file("b", "2")), tarOf(file("c", "3"))))
	for _, lost := range []string{diskName, noteName, ""} {
		s := newStore(t)
		require.NoError(t, os.RemoveAll(s.layerPath(mustImport(t, s, layout, "app").Layers[1].ID, lost)))
		mustImport(t, s, layout, "app")
		mustImport(t, s, layoutOf(t, layered(tarOf(file("a", "1")), tarOf(file("b", "2")))), "middle")
		require.NoError(t, s.Remove("middle"))
		require.Equal(t, map[string]string{"a": "1", "b": "2", "c": "3"}, contents(t, s, "app"), lost)
		require.NoError(t, s.Remove("app"))
		requireHolds(t, s, 0, 0)
	}
}
