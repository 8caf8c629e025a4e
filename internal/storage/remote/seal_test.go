package remote

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func requireSealed(t *testing.T, dir string) {
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || name == identityKey || name == probeKey || name == checkKey {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, name))
		assert.True(t, strings.HasPrefix(string(data), sealMagic), name)
		assert.NotRegexp(t, `text|"body"`, string(data), name)
		return err
	}))
}

func TestTheStoreCanNeitherReadNorWriteASandbox(t *testing.T) {
	dir := t.TempDir()
	h := newHost(t, Config{Location: dir})
	h.send("box", "text")
	requireSealed(t, dir)
	manifest, layers := h.keys(sandboxesDir)[0], h.keys(layersDir)
	raw := func(key string) string {
		data, err := os.ReadFile(filepath.Join(dir, key))
		require.NoError(t, err)
		return string(data)
	}
	flipped := []byte(raw(manifest))
	flipped[len(flipped)/2] ^= 1
	for _, c := range [][2]string{
		{manifest, h.content(manifest)}, {manifest, string(flipped)}, {manifest, raw(manifest)[:len(sealMagic)+saltBytes]},
		{layers[0], h.content(layers[0])}, {layers[0], raw(layers[0])[:len(raw(layers[0]))-1]},
	} {
		good := raw(c[0])
		require.NoError(t, os.WriteFile(filepath.Join(dir, c[0]), []byte(c[1]), 0o600))
		_, err := h.resume("box")
		require.ErrorIs(t, err, store.ErrCorrupt)
		require.NoError(t, os.WriteFile(filepath.Join(dir, c[0]), []byte(good), 0o600))
	}

	// A true object is no good under another name.
	elsewhere := filepath.Join(filepath.Dir(manifest), "generation")
	require.NoError(t, os.Rename(filepath.Join(dir, manifest), filepath.Join(dir, elsewhere)))
	_, err := h.resume("box")
	require.ErrorIs(t, err, errForged)
	require.NoError(t, os.Rename(filepath.Join(dir, elsewhere), filepath.Join(dir, manifest)))
	h.mustResume("box", "text")
}

func TestHostsNeedTheSameKey(t *testing.T) {
	dir, keys := t.TempDir(), t.TempDir()
	newHost(t, Config{Location: dir, KeyFile: keys + "/made"}).send("box", "text")
	made, err := os.ReadFile(keys + "/made")
	require.NoError(t, err)

	h := newHost(t, Config{Location: dir, KeyFile: keys + "/other"})
	require.ErrorIs(t, h.Ping(t.Context()), ErrKey)
	require.NoFileExists(t, keys+"/other")
	for text, want := range map[string]string{strings.Repeat("0", 64): "copy remote.key", "a password": "64 hexadecimal digits"} {
		require.NoError(t, os.WriteFile(keys+"/other", []byte(text), 0o600))
		require.ErrorContains(t, h.Ping(t.Context()), want)
	}
	pasted := "\ufeff" + strings.ToUpper(strings.TrimSpace(string(made))) + "\r\n\r\n"
	require.NoError(t, os.WriteFile(keys+"/other", []byte(pasted), 0o600))
	h.mustResume("box", "text")
}

// The first release wrote testdata/format1.
func TestAFormat1StoreIsSealedWholeThoughThatIsCutOff(t *testing.T) {
	for step := 0; ; step++ {
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/format1")))
		config := Config{Location: dir, KeyFile: filepath.Join(t.TempDir(), "key")}
		a, b := newHost(t, config), newHost(t, config)
		var mu sync.Mutex
		left := step
		a.around = func(op, _ string, call func() error) error {
			mu.Lock()
			defer mu.Unlock()
			if op == "put" {
				left--
			}
			if left < 0 {
				return errCut
			}
			return call()
		}
		_, cut := a.List(t.Context())
		a.around = nil
		require.NoError(t, a.Ping(t.Context()))
		_, err := b.resume("claimed")
		require.ErrorIs(t, err, store.ErrNotFound)
		requireSealed(t, dir)
		b.mustResume("box", "text+")
		if cut == nil {
			break
		}
	}
}

// A store's writer can make it look unsealed, or like a store of format 1, to a host that joins.
func TestAHostThatWasGivenTheKeyTrustsNothingPlain(t *testing.T) {
	unmarked, rewound := t.TempDir(), t.TempDir()
	require.NoError(t, newHost(t, Config{Location: unmarked}).Ping(t.Context()))
	require.NoError(t, os.Remove(filepath.Join(unmarked, sealedKey)))
	for _, dir := range []string{sandboxesDir, logsDir, layersDir} {
		require.NoError(t, os.CopyFS(filepath.Join(unmarked, dir), os.DirFS("testdata/format1/"+dir)))
	}
	require.NoError(t, os.CopyFS(rewound, os.DirFS("testdata/format1")))
	for _, dir := range []string{unmarked, rewound} {
		_, err := newHost(t, Config{Location: dir}).resume("box")
		assert.ErrorContains(t, err, "is not encrypted")
	}
	newHost(t, Config{Location: rewound, KeyFile: filepath.Join(t.TempDir(), "key")}).mustResume("box", "text+")
}

func TestAStoreThatWasUsedIsNeverMadeAnewOrTakenForAPlainOne(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "store")
	h := newHost(t, Config{Location: dir})
	h.send("first", "text")
	require.NoError(t, os.Rename(dir, dir+".unmounted"))
	h.suspend("second", "more")
	require.ErrorIs(t, h.Send(t.Context(), "second", Parcel{}), errStrange)
	_, err := h.Find(t.Context(), "first")
	require.ErrorIs(t, err, errStrange, "it is not gone")
	require.NoDirExists(t, dir)
	require.NoError(t, os.Rename(dir+".unmounted", dir))
	require.NoError(t, h.Send(t.Context(), "second", Parcel{}))

	plain, err := store.EncodeRecord(map[string]string{"id": h.sealer.Load().store})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, identityKey), plain, 0o600))
	require.ErrorIs(t, h.Ping(t.Context()), errStrange)
}
