package remote

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func TestFolder(t *testing.T) {
	testProtocol(t, func() Config { return Config{Location: t.TempDir()} })
}

func TestLongFileArrivesWhole(t *testing.T) {
	c := Config{Location: t.TempDir()}
	a, b := newHost(t, c), newHost(t, c)
	// It takes several pieces.
	a.send("box", strings.Repeat("long", 200))
	b.mustResume("box", "long")
}

// testProtocol runs on any kind of store. fresh returns an empty one.
func testProtocol(t *testing.T, fresh func() Config) {
	for name, test := range map[string]func(t *testing.T, a, b *host, c Config){
		"only new layers travel, compressed":          testOnlyNewLayersTravel,
		"one of many hosts wins":                      testOneHostWins,
		"a send is cut off at each write":             testSendIsCutOff,
		"a resume is cut off at each write":           testResumeIsCutOff,
		"a change comes at each step of a resume":     testChangeDuringResume,
		"a resume comes at each step of a change":     testResumeDuringChange,
		"a prune comes at each step of a send":        testPruneDuringSend,
		"a send comes at each step of a prune":        testSendDuringPrune,
		"a late claim cannot take what was sent anew": testLateClaim,
		"a removed sandbox leaves only tombstones":    testRemove,
	} {
		c := fresh()
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := newHost(t, c), newHost(t, c)
			require.NoError(t, errors.Join(a.Ping(t.Context()), b.Ping(t.Context())))
			test(t, a, b, c)
			a.requireEmpty()
			b.requireEmpty()
		})
	}
}

func testOnlyNewLayersTravel(t *testing.T, a, b *host, _ Config) {
	a.send("one", "1111")
	first := a.keys(layersDir)
	require.Len(t, first, 3, "the base, the newest memory and the state")
	for _, key := range first {
		assert.Less(t, len(a.content(key)), 400, "of 4,000 bytes and a hole")
	}
	b.send("two", "2222")
	require.Len(t, a.keys(layersDir), 4)
	all, err := a.List(t.Context())
	require.NoError(t, err)
	require.Len(t, all, 2)

	// A host that has the base already does not fetch it.
	require.NoError(t, b.Take(t.Context(), "one", func(_ *Entry, claim func() error) error { return claim() }))
	fetched := 0
	b.around = func(op, key string, call func() error) error {
		if op == "get" && strings.HasPrefix(key, layersDir) {
			fetched++
		}
		return call()
	}
	b.mustResume("two", "2222")
	assert.Equal(t, 2, fetched)
	b.mustResume("one", "1111")
}

func testOneHostWins(t *testing.T, a, _ *host, c Config) {
	hosts := make([]*host, 8)
	for i := range hosts {
		hosts[i] = newHost(t, c)
	}
	for range 3 {
		a.send("box", "text")
		var ready, done sync.WaitGroup
		ready.Add(len(hosts))
		errs := make([]error, len(hosts))
		for i, h := range hosts {
			h.around = func(op, key string, call func() error) error {
				if op == "put" && strings.HasPrefix(key, logsDir) {
					ready.Done()
					ready.Wait() // so that the claims really meet
				}
				return call()
			}
			done.Go(func() { _, errs[i] = h.resume("box") })
		}
		done.Wait()
		winners := 0
		for i, err := range errs {
			if hosts[i].requireEmpty(); err == nil {
				winners++
			} else {
				require.ErrorIs(t, err, store.ErrNotFound)
			}
		}
		require.Equal(t, 1, winners)
	}
}

// requireOneOwner has each host in turn try to resume a sandbox.
func requireOneOwner(t *testing.T, id, want string, hosts ...*host) {
	t.Helper()
	var found []string
	for _, h := range hosts {
		h.around = nil
		if text, err := h.resume(id); err == nil {
			found = append(found, text)
		} else {
			require.ErrorIs(t, err, store.ErrNotFound)
		}
	}
	require.Equal(t, []string{want}, found)
}

func testSendIsCutOff(t *testing.T, a, b *host, _ Config) {
	for n, more := 0, true; more; n++ {
		for i, lands := range []bool{false, true, false, true} {
			id, text := fmt.Sprint("box", n, "-", i), fmt.Sprintf("%02d%02d", n, i)
			a.suspend(id, text)
			reached := a.cutAt(n, lands)
			_ = a.Send(t.Context(), id, Parcel{})
			more, a.around = *reached, nil
			if i >= 2 {
				require.NoError(t, a.Send(t.Context(), id, Parcel{}))
				a.requireEmpty()
			}
			requireOneOwner(t, id, text, b, a)
		}
	}
}

func testResumeIsCutOff(t *testing.T, a, b *host, _ Config) {
	for n, more := 0, true; more; n++ {
		for _, lands := range []bool{false, true} {
			a.send("box", "text")
			require.NoError(t, a.amend("box", "+changed"))
			reached := b.cutAt(n, lands)
			_, err := b.resume("box")
			more = *reached
			if err != nil {
				a.prune()
				requireOneOwner(t, "box", "text+changed", a, b)
			}
			_, err = a.Find(t.Context(), "box")
			require.ErrorIs(t, err, store.ErrNotFound)
		}
	}
}

func testChangeDuringResume(t *testing.T, a, b *host, _ Config) {
	for n, more := 0, true; more; n++ {
		a.send("box", "text")
		want := "text"
		reached := b.at(n, func() {
			if err := a.amend("box", "+changed"); err == nil {
				want += "+changed"
			} else {
				require.ErrorIs(t, err, store.ErrNotFound)
			}
		})
		found, err := b.resume("box")
		require.NoError(t, err)
		require.Equal(t, want, found)
		more = *reached
	}
}

func testResumeDuringChange(t *testing.T, a, b *host, _ Config) {
	for n, more := 0, true; more; n++ {
		a.send("box", "text")
		require.NoError(t, a.amend("box", "+first"))
		reached := a.at(n, func() { b.mustResume("box", "text+first") })
		err := a.amend("box", "+second")
		more, a.around = *reached, nil
		if more {
			require.ErrorIs(t, err, store.ErrNotFound)
		} else {
			b.mustResume("box", "text+first+second")
		}
	}
}

// garbage leaves in the store, unused, the very layers that the next send needs.
func garbage(a, b *host) {
	a.around = nil
	a.send("old", "text")
	require.NoError(b.t, b.Remove(b.t.Context(), "old", nil))
}

func testPruneDuringSend(t *testing.T, a, b *host, _ Config) {
	for n, more := 0, true; more; n++ {
		garbage(a, b)
		reached := a.at(n, func() { b.prune() })
		a.send("box", "text")
		more = *reached
		b.mustResume("box", "text")
	}
}

func testSendDuringPrune(t *testing.T, a, b *host, _ Config) {
	for n, more := 0, true; more; n++ {
		garbage(b, a)
		reached := a.at(n, func() { b.send("box", "text") })
		a.prune()
		more, a.around = *reached, nil
		if more {
			a.mustResume("box", "text")
		}
		a.prune()
		require.Empty(t, a.keys(layersDir))
		require.Empty(t, a.keys(condemnedDir))
	}
}

func testLateClaim(t *testing.T, a, b *host, _ Config) {
	a.send("box", "text")
	var late func() error
	b.around = func(op, key string, call func() error) error {
		if op == "put" && strings.HasPrefix(key, logsDir) {
			late = call
			return errCut
		}
		return call()
	}
	_, err := b.resume("box")
	require.ErrorIs(t, err, errCut)
	b.around = nil
	require.NoError(t, b.Send(t.Context(), "box", Parcel{}))
	require.ErrorIs(t, late(), errPresent)
	requireOneOwner(t, "box", "text", a, b)
}

func testRemove(t *testing.T, a, b *host, _ Config) {
	a.send("box", "text")
	a.send("kept", "kept")
	require.NoError(t, a.amend("box", "private"))
	require.NoError(t, b.Remove(t.Context(), "box", nil))
	require.ErrorIs(t, a.Remove(t.Context(), "box", nil), store.ErrNotFound)
	require.Equal(t, 1, a.prune())
	a.mustResume("kept", "kept")
	require.Equal(t, 3, a.prune())
	for _, dir := range []string{sandboxesDir, layersDir, condemnedDir, uploadsDir, partialDir} {
		assert.Empty(t, a.keys(dir))
	}
	for _, key := range a.keys(logsDir) {
		assert.NotContains(t, a.content(key), "private")
	}
}

func TestRootsOnOneBaseSendItOnce(t *testing.T) {
	c := Config{Location: t.TempDir()}
	a, b := newHost(t, c), newHost(t, c)
	for _, id := range []string{"one", "two"} {
		a.suspend(id, "same")
		n, err := a.local.Load(store.Suspended, id)
		require.NoError(t, err)
		n.RootDisk.Deltas = []*store.File{a.file("shared"), a.file(id)}
		require.NoError(t, a.local.Remove(store.Suspended, id))
		require.NoError(t, a.local.Commit(store.Suspended, id, n))
		n.Release()
		record, err := os.ReadFile(a.local.Path(string(store.Suspended), id, "manifest.json"))
		require.NoError(t, err)
		require.Contains(t, string(record), `{"format":2,`, "a release that knows no deltas must refuse it")
		require.NoError(t, a.Send(t.Context(), id, Parcel{}))
	}
	require.Len(t, a.keys(layersDir), 6, "the base, the memory, the state and three deltas")

	require.NoError(t, b.Take(t.Context(), "two", func(_ *Entry, claim func() error) error { return claim() }))
	n, err := b.local.Load(store.Suspended, "two")
	require.NoError(t, err)
	defer n.Release()
	require.Len(t, n.RootDisk.Deltas, 2)
	for i, want := range []string{"sha", "two"} {
		text := make([]byte, 3)
		_, err := n.RootDisk.Deltas[i].ReadAt(text, 8192)
		require.NoError(t, err)
		require.Equal(t, want, string(text))
	}
}
