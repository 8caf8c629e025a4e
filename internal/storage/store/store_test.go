package store

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

const sampleSize = 4 * layer.BlockSize

func openStore(t require.TestingT, dir string) *Store {
	s, err := Open(dir, "")
	require.NoError(t, err)
	require.NoError(t, s.Reclaim(func(string, []string) error { return nil }))
	return s
}

func newStore(t *testing.T) *Store {
	s := openStore(t, t.TempDir())
	t.Cleanup(func() { require.NoError(t, s.Close(true)) })
	return s
}

// newLayer covers one block, which starts with text.
func newLayer(t require.TestingT, s *Store, block int64, text string) *File {
	f, err := s.Make(func(f *os.File) error {
		at := block * layer.BlockSize
		if _, err := f.WriteAt([]byte(text), at); err != nil {
			return err
		}
		return layer.WriteTable(int(f.Fd()), sampleSize, []layer.Extent{{Start: at, End: at + layer.BlockSize}})
	})
	require.NoError(t, err)
	return f
}

func foreign(t require.TestingT, path, text string) *File {
	if _, err := os.Stat(path); err != nil {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	}
	f, err := OpenForeign(path)
	require.NoError(t, err)
	return f
}

// sample is a snapshot whose foreign files lie beside the state folder.
func sample(t require.TestingT, s *Store) *Snapshot {
	return &Snapshot{
		Manifest: Manifest{Agent: 1, Shape: Shape{CPUs: 1, Memory: sampleSize, Disk: sampleSize}},
		State:    []byte("state"), Network: []byte("network"),
		AgentDisk: foreign(t, s.Path()+".agent", "agent"), RootDisk: foreign(t, s.Path()+".root", "root"),
		Memory: []*File{newLayer(t, s, 0, "old"), newLayer(t, s, 2, "new")}, Disk: []*File{newLayer(t, s, 1, "disk")},
	}
}

func commitSample(t require.TestingT, s *Store, shelf Shelf, name string) {
	n := sample(t, s)
	defer n.Release()
	require.NoError(t, s.Commit(shelf, name, n))
}

func contents(t require.TestingT, n *Snapshot) map[string]string {
	all := map[string]string{"state": string(n.State), "network": string(n.Network)}
	for name, f := range n.files() {
		data, err := io.ReadAll(io.NewSectionReader(*f, 0, (*f).Size))
		require.NoError(t, err)
		all[name] = string(data)
	}
	return all
}

func stored(t require.TestingT, s *Store, name string) map[string]string {
	n, err := s.Load(Snapshots, name)
	require.NoError(t, err)
	defer n.Release()
	return contents(t, n)
}

func stat(t *testing.T, path string) os.FileInfo {
	info, err := os.Stat(path)
	require.NoError(t, err)
	return info
}

func assertEmpty(t require.TestingT, s *Store, folders ...string) {
	for _, folder := range folders {
		names, err := s.names(folder)
		require.NoError(t, err)
		require.Empty(t, names, folder)
	}
}

func TestSnapshotsShareTheirFiles(t *testing.T) {
	s := newStore(t)
	n := sample(t, s)
	defer n.Release()
	require.NoError(t, s.Commit(Snapshots, "a", n))
	require.NoError(t, s.Commit(Snapshots, "b", n))
	assert.ErrorIs(t, s.Commit(Snapshots, "a", n), ErrExists)
	assert.Equal(t, contents(t, n), stored(t, s, "b"))
	for name := range n.files() {
		assert.True(t, os.SameFile(stat(t, s.Path("snapshots/a", name)), stat(t, s.Path("snapshots/b", name))), name)
	}
	commitSample(t, s, Snapshots, "unrelated")
	assert.True(t, os.SameFile(stat(t, s.Path("snapshots/a/root")), stat(t, s.Path("snapshots/unrelated/root"))))
	assert.False(t, os.SameFile(stat(t, s.Path("snapshots/a/root")), stat(t, s.Path()+".root")))
}

func TestOpenLayersAreNotCopiedAfterTheirSnapshotGoes(t *testing.T) {
	s := newStore(t)
	commitSample(t, s, Suspended, "a")
	n, err := s.Load(Suspended, "a")
	require.NoError(t, err)
	before := stat(t, s.Path("suspended/a/memory-0"))
	require.NoError(t, s.Remove(Suspended, "a"))
	require.NoError(t, s.Commit(Suspended, "a", n))
	assert.True(t, os.SameFile(before, stat(t, s.Path("suspended/a/memory-0"))))

	t.Run("unless another process removed it", func(t *testing.T) {
		n.Release()
		n, err = s.Load(Suspended, "a")
		require.NoError(t, err)
		defer n.Release()
		other := openStore(t, s.Path())
		defer other.Close(true)
		require.NoError(t, other.Remove(Suspended, "a"))
		require.NoError(t, s.Commit(Snapshots, "b", n))
		assert.Equal(t, contents(t, n), stored(t, s, "b"))
	})
}

// In any order of commits, loads and removals, what is stored stays right, and
// nothing outlasts its last user.
func TestStoreMatchesAModel(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		s := openStore(t, filepath.Join(dir, NewID()))
		defer s.Close(true)
		live, model := sample(t, s), map[string]map[string]string{}
		for step := range rapid.IntRange(1, 6).Draw(t, "steps") {
			name := rapid.SampledFrom([]string{"a", "b"}).Draw(t, "name")
			switch {
			case model[name] == nil:
				require.ErrorIs(t, s.Remove(Snapshots, name), ErrNotFound)
				live.Disk = append(live.Disk, newLayer(t, s, 3, fmt.Sprint(step)))
				require.NoError(t, s.Commit(Snapshots, name, live))
				model[name] = contents(t, live)
			case rapid.Bool().Draw(t, "remove"):
				require.NoError(t, s.Remove(Snapshots, name))
				delete(model, name)
			default:
				live.Release()
				var err error
				live, err = s.Load(Snapshots, name)
				require.NoError(t, err)
			}
		}
		live.Release()
		for name, want := range model {
			require.Equal(t, want, stored(t, s, name))
			require.NoError(t, s.Remove(Snapshots, name))
		}
		assertEmpty(t, s, scratchDir, copiesDir, string(Snapshots))
		require.Empty(t, s.holds.counts)
	})
}

func TestOneOfManyCommitsTakesAName(t *testing.T) {
	s := newStore(t)
	n := sample(t, s)
	errs := make([]error, 8)
	var group sync.WaitGroup
	for i := range errs {
		own := n.Clone()
		group.Go(func() { errs[i] = s.Commit(Snapshots, "a", own); own.Release() })
	}
	group.Wait()
	won := 0
	for _, err := range errs {
		if err == nil {
			won++
		} else {
			assert.ErrorIs(t, err, ErrExists)
		}
	}
	assert.Equal(t, 1, won)
	assert.Equal(t, contents(t, n), stored(t, s, "a"))
	n.Release()
	assertEmpty(t, s, scratchDir)
}

func flipFirstByte(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	data[0] ^= 1
	return os.WriteFile(path, data, 0o600)
}

func TestDamageIsRefusedByName(t *testing.T) {
	s := newStore(t)
	for _, file := range []string{manifestName, "state", "network", "agent", "root", "memory-0", "memory-1", "disk-0"} {
		for kind, damage := range map[string]func(string) error{
			"removed":   os.Remove,
			"emptied":   func(path string) error { return os.Truncate(path, 0) },
			"truncated": func(path string) error { return os.Truncate(path, stat(t, path).Size()-2) },
			"changed":   flipFirstByte,
		} {
			commitSample(t, s, Snapshots, "hurt")
			stored(t, s, "hurt")
			require.NoError(t, damage(s.Path("snapshots/hurt", file)))
			_, err := s.Load(Snapshots, "hurt")
			require.ErrorIs(t, err, ErrCorrupt, "%s %s", file, kind)
			assert.ErrorContains(t, err, `"hurt"`)
			assert.ErrorContains(t, err, file)
			require.NoError(t, s.Remove(Snapshots, "hurt"))
		}
	}
	assertEmpty(t, s, scratchDir, copiesDir)
}

func TestDamagedCopyDoesNotEnterNewSnapshots(t *testing.T) {
	s := newStore(t)
	commitSample(t, s, Snapshots, "a")
	require.NoError(t, flipFirstByte(s.Path("snapshots/a/root")))
	commitSample(t, s, Snapshots, "b")
	assert.Equal(t, "root", stored(t, s, "b")["root"])
}

func TestRootThatChangedIsRefused(t *testing.T) {
	s := newStore(t)
	n := sample(t, s)
	defer n.Release()
	require.NoError(t, os.Remove(s.Path()+".agent"), "losing its name does no harm")
	require.NoError(t, os.WriteFile(s.Path()+".root", []byte("another"), 0o600))
	assert.ErrorContains(t, s.Commit(Snapshots, "a", n), ".root has changed")
}

func TestNewerFormatsAreRefused(t *testing.T) {
	s := newStore(t)
	n := sample(t, s)
	defer n.Release()
	n.Agent = 1000
	require.NoError(t, s.Commit(Snapshots, "a", n))
	_, err := s.Load(Snapshots, "a")
	assert.ErrorIs(t, err, ErrVersion)

	require.NoError(t, os.WriteFile(s.Path("snapshots/a", manifestName), []byte(`{"format":3,"sum":["any"]}`), 0o600))
	_, err = s.Load(Snapshots, "a")
	assert.ErrorIs(t, err, ErrVersion)

	require.NoError(t, os.WriteFile(s.Path("format"), []byte("2\n"), 0o600))
	_, err = Open(s.Path(), "")
	assert.ErrorIs(t, err, ErrVersion)
}

func TestNamesStayInTheirFolder(t *testing.T) {
	s := newStore(t)
	for _, name := range []string{"", ".", "..", "../format", "a/b", "-a", "a\x00", "a\n", "é", strings.Repeat("a", 129)} {
		_, loadErr := s.Load(Snapshots, name)
		_, claimErr := s.Claim(Snapshots, name)
		for _, err := range []error{loadErr, claimErr, s.Commit(Snapshots, name, &Snapshot{}), s.Remove(Snapshots, name), s.RemoveVolume(name)} {
			assert.ErrorIs(t, err, ErrName, "%q", name)
		}
	}
	assert.NoError(t, CheckName(strings.Repeat("A.-_0", 25)+"abc"))
}

func TestChecksumIgnoresWhereTheHolesAre(t *testing.T) {
	s := newStore(t)
	sum := func(write func(*os.File) error) string {
		f, err := s.Make(write)
		require.NoError(t, err)
		defer f.Release()
		sum, err := s.checksum(f.file)
		require.NoError(t, err)
		return sum
	}
	at := func(offset int64, data []byte) func(*os.File) error {
		return func(f *os.File) error { _, err := f.WriteAt(data, offset); return err }
	}
	sparse := sum(at(1<<20, []byte("end")))
	assert.Equal(t, sparse, sum(at(0, append(make([]byte, 1<<20), "end"...))))
	assert.NotEqual(t, sparse, sum(at(2<<20, []byte("end"))))
}

func TestSealCopiesALayerThatStillHasAWriter(t *testing.T) {
	s := newStore(t)
	writer, err := s.NewScratch()
	require.NoError(t, err)
	defer writer.Close()
	open, err := Unsealed(writer)
	require.NoError(t, err)
	defer open.Release()
	_, err = writer.WriteAt([]byte("good"), 0)
	require.NoError(t, err)
	_, err = s.link(open, s.scratch())
	require.ErrorContains(t, err, "not sealed")

	sealed, err := s.Seal(open)
	require.NoError(t, err)
	defer sealed.Release()
	_, err = writer.WriteAt([]byte("evil"), 0)
	require.NoError(t, err)
	got := make([]byte, sealed.Size)
	_, err = sealed.ReadAt(got, 0)
	require.NoError(t, err)
	assert.Equal(t, "good", string(got))
	assert.True(t, sealed.Sealed())
}

func TestClaimHasOneHolder(t *testing.T) {
	s := newStore(t)
	commitSample(t, s, Suspended, "a")
	claim, err := s.Claim(Suspended, "a")
	require.NoError(t, err)
	_, err = s.Claim(Suspended, "a")
	assert.ErrorIs(t, err, ErrBusy)
	require.NoError(t, s.Amend(Suspended, "a", []byte(`{"label": "<b>"}`)))
	m, err := s.Stat(Suspended, "a")
	require.NoError(t, err)
	assert.JSONEq(t, `{"label": "<b>"}`, string(m.Settings))
	require.NoError(t, s.Remove(Suspended, "a"))
	require.NoError(t, Unlock(claim))
	_, err = s.Claim(Suspended, "a")
	assert.ErrorIs(t, err, ErrNotFound)
}

func TestTemplatesUsedLatelyAreKept(t *testing.T) {
	s := newStore(t)
	for i, name := range []string{"a", "b", "c"} {
		commitSample(t, s, BootCaches, name)
		require.NoError(t, unix.Utime(s.Path("templates", name), &unix.Utimbuf{Modtime: int64(i)}))
	}
	assert.NoFileExists(t, s.Path("templates/a/root"))
	n, err := s.Load(BootCaches, "a")
	require.NoError(t, err)
	n.Release()
	require.NoError(t, s.PruneBootCaches(2))
	names, err := s.List(BootCaches)
	require.NoError(t, err)
	assert.Equal(t, []string{"a", "c"}, names)
}

func TestOnlyDeadOwnersAreReclaimed(t *testing.T) {
	s := newStore(t)
	dead := openStore(t, s.Path())
	living := s.scratch()
	require.NoError(t, os.Mkdir(living, 0o700))
	require.NoError(t, os.Mkdir(dead.scratch(), 0o700))
	require.NoError(t, dead.Note("a note"))
	require.NoError(t, dead.Close(false))

	next, err := Open(s.Path(), "")
	require.NoError(t, err)
	defer next.Close(true)
	reclaimed := map[string][]string{}
	require.NoError(t, next.Reclaim(func(owner string, notes []string) error { reclaimed[owner] = notes; return nil }))
	assert.Equal(t, map[string][]string{dead.Owner: {"a note"}}, reclaimed)
	left, err := s.names(scratchDir)
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Base(living)}, left)
}

func TestVolumeHasOneWriterOrManyReaders(t *testing.T) {
	s := newStore(t)
	require.NoError(t, s.CreateVolume(&Volume{Name: "v", Size: 16 << 20}))
	assert.ErrorIs(t, s.CreateVolume(&Volume{Name: "v", Size: 16 << 20}), ErrExists)
	try := func(m Mount, sandbox string) error {
		disk, _, err := s.OpenVolume(&m, sandbox)
		if err != nil {
			return err
		}
		return Unlock(disk)
	}
	reader := Mount{Name: "v", ReadOnly: true}
	disk, _, err := s.OpenVolume(&reader, "a")
	require.NoError(t, err)
	assert.NoError(t, try(reader, "b"))
	assert.ErrorIs(t, try(Mount{Name: "v"}, "b"), ErrBusy)
	assert.ErrorIs(t, s.RemoveVolume("v"), ErrBusy)
	require.NoError(t, Unlock(disk))

	writer := Mount{Name: "v"}
	disk, _, err = s.OpenVolume(&writer, "c")
	require.NoError(t, err)
	assert.ErrorIs(t, try(Mount{Name: "v", ReadOnly: true}, "b"), ErrBusy)
	n := sample(t, s)
	defer n.Release()
	n.Shape.Volumes = []Mount{writer}
	require.NoError(t, s.Commit(Suspended, "c", n))
	require.NoError(t, Unlock(disk))
	assert.ErrorContains(t, try(Mount{Name: "v", ReadOnly: true}, "b"), "suspended sandbox c")
	assert.NoError(t, try(writer, "c"))

	require.NoError(t, s.Remove(Suspended, "c"))
	assert.ErrorIs(t, try(reader, "a"), ErrStale)
	require.NoError(t, s.RemoveVolume("v"))
	assert.ErrorIs(t, try(reader, "a"), ErrNotFound)
}

// The files in testdata/format-1 must never be made anew.
func TestFormat1Opens(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/format-1")))
	s := openStore(t, dir)
	defer s.Close(true)
	n, err := s.Load(Snapshots, "first")
	require.NoError(t, err)
	defer n.Release()
	assert.Equal(t, Shape{CPUs: 1, Memory: sampleSize, Disk: sampleSize, Network: true,
		Volumes: []Mount{{Name: "data", Path: "/data", ReadOnly: true, Generation: "g1"}}}, n.Shape)
	assert.Equal(t, "parent", n.Sandbox)
	assert.Equal(t, 2026, n.Created.Year())
	assert.JSONEq(t, `{"image":"example.com/app:1"}`, string(n.Settings))
	assert.Equal(t, "root", contents(t, n)["root"])

	chain, err := layer.OpenChain(n.Shape.Memory, []int{n.Memory[0].FD(), n.Memory[1].FD()})
	require.NoError(t, err)
	got, want := make([]byte, sampleSize), make([]byte, sampleSize)
	require.NoError(t, chain.ReadAt([][]byte{got}, 0))
	copy(want, "old")
	copy(want[2*layer.BlockSize:], "new")
	assert.True(t, bytes.Equal(want, got))

	volumes, err := s.Volumes()
	require.NoError(t, err)
	require.Len(t, volumes, 1)
	assert.Equal(t, Volume{Name: "data", Size: 16 << 20, Created: n.Created, Generation: "g1"}, *volumes[0])
}

func FuzzManifest(f *testing.F) {
	const dir = "testdata/format-1/snapshots/first/"
	record, err := os.ReadFile(dir + manifestName)
	require.NoError(f, err)
	_, body, _ := bytes.Cut(record, []byte(`"body":`))
	f.Add(record)
	f.Add(bytes.TrimSuffix(body, []byte("}\n")))
	f.Add([]byte(`{"agent":1,"memory_layers":1000000000000,"disk_layers":-1}`))
	s := openStore(f, f.TempDir())
	defer s.Close(true)
	f.Fuzz(func(t *testing.T, data []byte) {
		// Under a good checksum too, or little would get past it.
		for _, record := range [][]byte{data, fmt.Appendf(nil, `{"format":1,"sum":%q,"body":%s}`, sumOf(data), data)} {
			var m Manifest
			if DecodeRecord(record, &m) != nil || m.Check() != nil {
				continue
			}
			n, err := s.load(Snapshots, &m, func(name string) (*os.File, error) { return os.Open(dir + name) })
			if err != nil {
				require.ErrorIs(t, err, ErrCorrupt)
				continue
			}
			require.Equal(t, "state", string(n.State))
			n.Release()
		}
	})
}
