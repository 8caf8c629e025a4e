package image

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func version(t testing.TB, v string) string { return writeFile(t, tarOf(file("v", v))) }

func TestAnImageInUseIsNotRemoved(t *testing.T) {
	s := newStore(t)
	info := mustImport(t, s, version(t, "1"), "app")
	first, second := must(s.Acquire("app")), must(s.Acquire("app:latest"))
	require.Equal(t, info, first.Info)
	other := openStore(t, s.dir)
	for _, img := range []*Image{first, second} {
		require.ErrorIs(t, other.Remove("app"), ErrInUse)
		require.Equal(t, map[string]string{"v": "1"}, contents(t, s, "app"))
		require.NoError(t, img.Close())
		require.NoError(t, img.Close())
	}
	require.NoError(t, other.Remove("app"))
	requireHolds(t, s, 0, 0)
	require.ErrorIs(t, s.Remove("app"), ErrNotFound)
	_, err := s.Acquire("app")
	require.ErrorIs(t, err, ErrNotFound)
}

func TestADiskGoesWithItsLastName(t *testing.T) {
	s := newStore(t)
	b, a := mustImport(t, s, version(t, "1"), "b"), mustImport(t, s, version(t, "1"), "a")
	require.Equal(t, []Info{a, b}, must(s.List()))
	require.NoError(t, s.Remove("a"))
	require.Equal(t, map[string]string{"v": "1"}, contents(t, s, "b"))
	require.NoError(t, s.Remove("b"))
	requireHolds(t, s, 0, 0)
}

func TestAReplacedDiskStaysWhileItIsInUse(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, version(t, "1"), "app")
	mustImport(t, s, version(t, "2"), "app")
	requireHolds(t, s, 1, 1)

	old := must(s.Acquire("app"))
	mustImport(t, s, version(t, "3"), "app")
	require.Equal(t, map[string]string{"v": "3"}, contents(t, s, "app"))
	openStore(t, s.dir)
	require.FileExists(t, old.Disk.Name())
	require.NoError(t, old.Close())
	requireHolds(t, openStore(t, s.dir), 1, 1)
}

func TestACrashBeforeTheRecordLeaksNoDisk(t *testing.T) {
	s := newStore(t)
	kept, lost := mustImport(t, s, version(t, "1"), "kept"), mustImport(t, s, version(t, "2"), "lost")
	require.NoError(t, s.doubt(kept.DiskID))
	require.NoError(t, s.doubt(lost.DiskID))
	require.NoError(t, os.Remove(s.recordPath(lost.Name)))
	requireHolds(t, openStore(t, s.dir), 1, 1)
	require.Equal(t, map[string]string{"v": "1"}, contents(t, s, "kept"))
}

func TestADeletedDiskIsMendedByImportingAgain(t *testing.T) {
	s := newStore(t)
	require.NoError(t, os.Remove(s.diskPath(mustImport(t, s, version(t, "1"), "app").DiskID)))
	_, err := s.Acquire("app")
	require.ErrorIs(t, err, ErrNotFound)
	mustImport(t, s, version(t, "1"), "app")
	require.Equal(t, map[string]string{"v": "1"}, contents(t, s, "app"))
}

func TestADamagedRecordHarmsNoOtherImage(t *testing.T) {
	for _, damage := range []string{"", "{", `{"version":1,"disk":"../../x"}`} {
		s := newStore(t)
		good, bad := mustImport(t, s, version(t, "1"), "good"), mustImport(t, s, version(t, "2"), "bad")
		require.NoError(t, os.WriteFile(s.recordPath(bad.Name), []byte(damage), 0o600))
		infos, err := s.List()
		require.ErrorIs(t, err, errDamagedRecord)
		require.Equal(t, []Info{good}, infos)
		_, err = s.Acquire("bad")
		require.ErrorIs(t, err, errDamagedRecord)
		require.NoError(t, s.Remove("bad"))
		requireHolds(t, s, 1, 1)
		require.Equal(t, map[string]string{"v": "1"}, contents(t, s, "good"))
	}
}

func TestANewerRecordIsLeftAlone(t *testing.T) {
	s := newStore(t)
	info := mustImport(t, s, version(t, "1"), "old")
	newer := []byte(`{"version":3,"disk":["` + info.DiskID + `"]}`)
	mustImport(t, s, version(t, "1"), "new")
	require.NoError(t, os.WriteFile(s.recordPath("new:latest"), newer, 0o600))
	_, acquireErr := s.Acquire("new")
	_, importErr := s.Import(t.Context(), version(t, "2"), "new", nil)
	for _, err := range []error{acquireErr, importErr, s.Remove("new")} {
		require.ErrorIs(t, err, ErrVersion)
	}
	require.ErrorIs(t, s.Remove("old"), ErrVersion)
	require.Equal(t, newer, must(os.ReadFile(s.recordPath("new:latest"))))
	require.FileExists(t, s.diskPath(info.DiskID))
}

func TestALargeConfigIsKeptWhole(t *testing.T) {
	s, config := newStore(t), Config{Env: []string{fmt.Sprintf("A=%x", noise(100_000))}}
	mustImport(t, s, layoutOf(t, recipe{config: config}), "app")
	require.Equal(t, config, must(s.List())[0].Config)
}

func TestRacingUsersLeaveTheStoreWhole(t *testing.T) {
	dir := t.TempDir()
	var group sync.WaitGroup
	for i := range 6 {
		layout, name := layoutOf(t, layered(tarOf(file("v", fmt.Sprint("content ", i%3))))), fmt.Sprint("app:", i%2)
		group.Go(func() {
			for range rounds(8) {
				s := must(Open(dir, nil))
				_, err := s.Import(t.Context(), layout, name, nil)
				assert.NoError(t, err)
				img, err := s.Acquire(name)
				if err != nil {
					assert.ErrorIs(t, err, ErrNotFound)
					continue
				}
				if err := s.Remove(name); err != nil {
					assert.Regexp(t, "in use|not found", err)
				}
				assert.FileExists(t, img.Disk.Name())
				assert.True(t, bytes.Contains(must(io.ReadAll(img.Disk)), []byte("content ")))
				assert.NoError(t, img.Close())
			}
		})
	}
	group.Wait()
	s := openStore(t, dir)
	for _, info := range must(s.List()) {
		require.Contains(t, contents(t, s, info.Name), "v")
		require.NoError(t, s.Remove(info.Name))
	}
	requireHolds(t, s, 0, 0)
}

// testdata/format-1/store is what format 1 made of testdata/format-1/image.tar.gz.
// Neither may ever change.
const formatOne = "testdata/format-1"

func TestAFormatOneStoreStillWorks(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(formatOne+"/store")))
	s := openStore(t, dir)
	infos := must(s.List())
	require.Len(t, infos, 1)
	require.Equal(t, "registry.example.com/app:1", infos[0].Name)
	require.Equal(t, testConfig, infos[0].Config)
	require.Equal(t, "sha256:3175acad00a1e0e9a551aa8557b79ac51ce48003adce46aa32fcbcb7d5f7c999", infos[0].Digest)
	require.Equal(t, "2026-12-25T05:53:13Z", infos[0].Added.Format(time.RFC3339))
	require.Positive(t, infos[0].Size)
	require.Equal(t, map[string]string{"bin/app": "app\n", "bin/twin": "app\n", "link": "-> bin/app"}, contents(t, s, infos[0].Name))
	require.NoError(t, s.Remove(infos[0].Name))
	require.Empty(t, must(os.ReadDir(filepath.Join(dir, flatDir))))
}

// Boot caches and deltas rely on an ID standing for the same bytes everywhere. If this fails,
// raise converterVersion and add a fixture.
func TestALayersIDKeepsItsBytes(t *testing.T) {
	s, fixture := newStore(t), openFixture(t, formatTwo)
	info := mustImport(t, s, formatOne+"/image.tar.gz", "app")
	require.Len(t, info.Layers, 2)
	for _, l := range info.Layers {
		require.Equal(t, digestOf(must(os.ReadFile(fixture.diskPath(l.ID)))), digestOf(must(os.ReadFile(s.diskPath(l.ID)))))
	}
}

// testdata/format-2/store is what format 2 made of the same image. It may never change.
const formatTwo = "testdata/format-2"

func openFixture(t *testing.T, fixture string) *Store {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(fixture+"/store")))
	return openStore(t, dir)
}

func TestAFormatTwoStoreStillWorks(t *testing.T) {
	s, name := openFixture(t, formatTwo), "registry.example.com/app:1"
	require.Equal(t, testConfig, must(s.Stat(name)).Config)
	require.Equal(t, map[string]string{"bin/app": "app\n", "bin/twin": "app\n", "link": "-> bin/app"}, contents(t, s, name))
	require.NoError(t, s.Remove(name))
	requireHolds(t, s, 0, 0)
}
