package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
)

func acquire(t testing.TB, s *Store, name string) *Image {
	img, err := s.Acquire(name)
	require.NoError(t, err)
	t.Cleanup(func() { _ = img.Close() })
	return img
}

func mustExtend(t testing.TB, s *Store, parent, name string, entries ...entry) Info {
	var img *Image
	if parent != "" {
		img = acquire(t, s, parent)
		defer img.Close()
	}
	info, err := s.Extend(t.Context(), img, bytes.NewReader(tarOf(entries...)), name, Config{})
	require.NoError(t, err)
	return info
}

func writtenLayers(t testing.TB, s *Store, name string) (layers [][]byte) {
	img := acquire(t, s, name)
	defer img.Close()
	for i := range img.Layers {
		var out bytes.Buffer
		require.NoError(t, s.WriteLayer(t.Context(), img, i, &out))
		layers = append(layers, out.Bytes())
	}
	return layers
}

func namesIn(layer []byte) (names []string) {
	for r := tar.NewReader(bytes.NewReader(layer)); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return names
		}
		names = append(names, must(h, err).Name)
	}
}

func TestAnImageIsBuiltFromScratch(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	must(s.Extend(ctx, nil, nil, "empty", Config{}))
	require.Empty(t, contents(t, s, "empty"))

	stop := 5
	config := Config{
		Labels: map[string]string{"a": "b"}, ExposedPorts: map[string]struct{}{"80/tcp": {}}, StopTimeout: &stop,
		Healthcheck: &Healthcheck{Test: []string{"CMD", "true"}, Interval: time.Second}, Shell: []string{"sh"},
	}
	first := must(s.Extend(ctx, acquire(t, s, "empty"), bytes.NewReader(tarOf(file("a", "1"))), "first", Config{},
		History{CreatedBy: "ENV"}, History{CreatedBy: "COPY"}))
	require.Len(t, first.Layers, 1)
	same := must(s.Tag(ctx, acquire(t, s, "first"), "same", Config{}))
	require.Equal(t, first.Digest, same.Digest)

	tagged := must(s.Tag(ctx, acquire(t, s, "first"), "tagged", config, History{CreatedBy: "LABEL"}))
	require.Equal(t, tagged, must(s.Stat("tagged")))
	require.Equal(t, first.Layers, tagged.Layers)
	require.NotEqual(t, first.Digest, tagged.Digest)
	require.Equal(t, []History{
		{EmptyLayer: true}, {CreatedBy: "ENV", EmptyLayer: true}, {CreatedBy: "COPY"}, {CreatedBy: "LABEL", EmptyLayer: true},
	}, tagged.History)

	second := mustExtend(t, s, "tagged", "second", file("b", "2"))
	require.Equal(t, map[string]string{"a": "1", "b": "2"}, contents(t, s, "second"))
	require.Equal(t, second.Size, TotalSize([]Info{first, tagged, second}))
	requireHolds(t, s, 5, 3)
}

func TestAFailedExtensionStoresNothing(t *testing.T) {
	s, broken := newStore(t), errors.New("the guest went away")
	mustExtend(t, s, "", "base", file("a", "1"), file("b", "2"))
	base, layer := acquire(t, s, "base"), tarOf(file("c", "3"))
	_, err := s.Extend(t.Context(), base, io.MultiReader(bytes.NewReader(layer[:2*tarBlock]), iotest.ErrReader(broken)), "app", Config{})
	require.ErrorIs(t, err, broken, "between two entries")
	s.Limits.Entries = 2
	_, err = s.Extend(t.Context(), base, bytes.NewReader(layer), "app", Config{})
	require.ErrorIs(t, err, ErrLimit, "the base counts")
	requireHolds(t, s, 1, 1)
}

func TestAFormatOneImageCanBeABase(t *testing.T) {
	s, old := openFixture(t, formatOne), "registry.example.com/app:1"
	mustExtend(t, s, old, "new", file("bin/.wh.twin", ""), file("b", "2"))
	running := acquire(t, s, "new")
	require.True(t, os.SameFile(must(running.Disk.Stat()), must(os.Stat(s.flatPath(running.Layers[0].ID)))))
	require.NoError(t, s.Remove(old))
	require.Equal(t, map[string]string{"bin/app": "app\n", "link": "-> bin/app", "b": "2"}, contents(t, s, "new"))
	require.NoError(t, running.Close())
	require.NoError(t, s.Remove("new"))
	requireHolds(t, s, 0, 0)
	require.Empty(t, must(os.ReadDir(filepath.Join(s.dir, flatDir))))
}

func TestAFormatOneImageInUseIsNotRemoved(t *testing.T) {
	s, old := openFixture(t, formatOne), "registry.example.com/app:1"
	acquire(t, s, old)
	require.ErrorIs(t, s.Remove(old), ErrInUse)
}

func TestAForgottenImageGoesWithItsLastHolder(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, layoutOf(t, layered(tarOf(file("a", "1")), tarOf(file("b", "2")))), "app")
	img := acquire(t, s, "app")
	require.NoError(t, s.Forget("app"))
	require.FileExists(t, img.Disk.Name())
	must(s.Tag(t.Context(), img, "again", Config{}))
	require.NoError(t, s.Forget("again"))
	require.NoError(t, img.Close())
	s.Collect()
	requireHolds(t, s, 0, 0)
}

func TestTheDeepestLayersAreJoined(t *testing.T) {
	var layers [][]byte
	for i := range MaxLayers + 2 {
		layers = append(layers, tarOf(file("last", fmt.Sprint(i)), file(fmt.Sprint("d/", i), "")))
	}
	s := newStore(t)
	info := mustImport(t, s, layoutOf(t, recipe{layers: layers, compress: uncompressed}), "deep")
	require.Len(t, info.Layers, MaxLayers)
	require.Len(t, info.History, MaxLayers)
	img := acquire(t, s, "deep")
	require.Equal(t, listDisk(flatDisk(t, layers)), listDisk(wholeDisk(img)))
	_, err := s.Extend(t.Context(), img, bytes.NewReader(tarOf()), "deeper", Config{})
	require.ErrorIs(t, err, ErrLimit)
}

func TestAWrittenLayerHoldsOnlyWhatChanged(t *testing.T) {
	s := newStore(t)
	mustExtend(t, s, "", "base", file("a/b/old", "1"), file("a/gone/x", "2"), file("c/old", "3"), file("d/linked", "4"))
	mustExtend(t, s, "base", "app", file("a/b/new", "5"), file("a/.wh.gone", ""), hardLink("link", "d/linked"))
	layers := writtenLayers(t, s, "app")
	require.Equal(t, writtenLayers(t, s, "base")[0], layers[0])
	require.Equal(t, []string{"./", "a/", "a/.wh.gone", "a/b/", "a/b/new", "d/", "d/linked", "link"}, namesIn(layers[1]))
}

func TestWrittenLayersGiveTheSameTree(t *testing.T) {
	for seed := range rounds(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s, layers := newStore(t), wildLayers(t, seed)
			mustImport(t, s, layoutOf(t, recipe{layers: layers, compress: uncompressed}), "app")
			written := writtenLayers(t, s, "app")
			require.True(t, slices.EqualFunc(written, writtenLayers(t, s, "app"), bytes.Equal), "the same bytes each time")
			require.Equal(t, listDisk(flatDisk(t, layers)), listDisk(flatDisk(t, written)))
		})
	}
}

// The host tests compare metadata too.
func TestUmociUnpacksWrittenLayersToTheSameFiles(t *testing.T) {
	for seed := range rounds(3) {
		s, bundle := newStore(t), t.TempDir()
		mustImport(t, s, layoutOf(t, randomImage(seed, true)), "app")
		run(t, "umoci", "unpack", "--rootless", "--image", layoutOf(t, layered(writtenLayers(t, s, "app")...)), bundle)
		require.Equal(t, contents(t, s, "app"), readFolder(t, bundle+"/rootfs"), "seed %d", seed)
	}
}

func TestALayerIsNotWrittenWrong(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, writeFile(t, tarOf(file("d/.wh.a", "1"))), "plain")
	require.ErrorContains(t, s.WriteLayer(t.Context(), acquire(t, s, "plain"), 0, io.Discard), "would mean a removal")

	mustImport(t, s, writeFile(t, bigLayer), "big")
	reader, closed := io.Pipe()
	require.NoError(t, reader.Close())
	require.ErrorIs(t, s.WriteLayer(t.Context(), acquire(t, s, "big"), 0, closed), io.ErrClosedPipe)
}

func TestAListingReadsOnlyItsOwnRecords(t *testing.T) {
	s, own := newStore(t), InternalPrefix+"keys/a/"
	mustExtend(t, s, "", "app", file("a", "1"))
	for _, name := range []string{own + "app:1", own + "team/app:1", InternalPrefix + "keys/ab/app:1", InternalPrefix + "steps:1"} {
		must(s.Tag(t.Context(), acquire(t, s, "app"), name, Config{}))
	}
	require.Len(t, must(s.List()), 5)
	require.Len(t, must(s.ListPrefix(InternalPrefix+"keys/")), 3)
	require.Len(t, must(s.ListPrefix(InternalPrefix+"steps:")), 1)
	require.NoError(t, os.WriteFile(s.recordPath(InternalPrefix+"keys/ab/app:1"), nil, 0o600))
	require.Len(t, must(s.ListPrefix(own)), 2)
	require.Len(t, must(s.ListVisible()), 1)
}
