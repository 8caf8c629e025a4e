package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
)

// badImage is an image that must be refused, and how.
type badImage struct {
	build  func(b blobs) descriptor
	limits Limits
	is     error // if there is one to test for
	says   string
}

func from(r recipe) func(blobs) descriptor { return func(b blobs) descriptor { return b.addImage(r) } }

func holding(entries ...entry) func(blobs) descriptor { return from(layered(tarOf(entries...))) }

// spoiling changes the last layer's blob after its digest has been taken.
func spoiling(compress func([]byte) []byte, change func([]byte) []byte) func(blobs) descriptor {
	return func(b blobs) descriptor {
		d := b.addImage(recipe{layers: [][]byte{tarOf(file("a", "1")), tarOf(file("b", noise(9000)))}, compress: compress})
		layer := b.manifest(d).Layers[1].Digest
		b[layer] = change(b[layer])
		return d
	}
}

// editing changes a good image's manifest, which then gets its true digest.
func editing(change func(blobs, *manifest)) func(blobs) descriptor {
	return func(b blobs) descriptor {
		m := b.manifest(holding(file("a", "1"))(b))
		change(b, &m)
		return b.addJSON(mediaOCIManifest, m)
	}
}

func half(data []byte) []byte { return data[:len(data)/2] }

func flip(data []byte) []byte {
	data[len(data)/2] ^= 1
	return data
}

func badImages() map[string]badImage {
	small, zeros := tarOf(file("a", noise(9000))), tarOf(file("zeros", strings.Repeat("\x00", 4<<20)))
	tight := Limits{RatioGrace: 1 << 20}
	return map[string]badImage{
		"another architecture": {build: from(recipe{layers: [][]byte{small}, arch: "s390x"}), is: ErrPlatform, says: "linux/s390x"},
		"an index of other architectures": {build: func(b blobs) descriptor {
			return b.addIndex(on(holding()(b), "linux/s390x"), on(holding()(b), "windows/amd64"))
		}, is: ErrPlatform, says: "linux/s390x, windows/amd64"},
		"an index that misstates the architecture": {build: func(b blobs) descriptor {
			return b.addIndex(on(b.addImage(recipe{arch: "s390x"}), hostPlatform))
		}, is: ErrPlatform},

		"a changed tar layer":  {build: spoiling(uncompressed, flip), is: ErrDigest, says: "layer 2 of 2"},
		"a changed gzip layer": {build: spoiling(gzipped, flip), is: ErrDigest},
		"a changed zstd layer": {build: spoiling(zstded, flip), is: ErrDigest},
		"a lengthened layer": {
			build: spoiling(uncompressed, func(b []byte) []byte { return append(b, 0) }), is: ErrDigest, says: "longer",
		},
		"a changed config": {build: editing(func(b blobs, m *manifest) {
			b[m.Config.Digest] = bytes.Replace(b[m.Config.Digest], []byte("layers"), []byte("LAYERS"), 1)
		}), is: ErrDigest, says: "config"},
		"another layer's diff ID": {
			build: from(recipe{layers: [][]byte{small}, diffIDs: []string{digestOf(nil)}}), is: ErrDigest, says: "unpacked layer",
		},
		"a path for a digest":  {build: editing(func(_ blobs, m *manifest) { m.Layers[0].Digest = "sha256:../../x" }), says: "not valid"},
		"a path for a diff ID": {build: from(recipe{layers: [][]byte{small}, diffIDs: []string{"../x"}}), says: "diff ID"},

		"a layer cut in transit":      {build: spoiling(gzipped, half), is: ErrTruncated},
		"a tar cut before its digest": {build: from(layered(half(small))), is: ErrTruncated},
		"gzip cut before its digest": {
			build: from(recipe{layers: [][]byte{small}, compress: func(b []byte) []byte { return half(gzipped(b)) }}), is: ErrTruncated,
		},
		"zstd cut before its digest": {
			build: from(recipe{layers: [][]byte{small}, compress: func(b []byte) []byte { return half(zstded(b)) }}), is: ErrTruncated,
		},

		"a gzip bomb": {build: from(layered(zeros)), limits: tight, is: ErrLimit, says: "decompression bomb"},
		"a zstd bomb": {build: from(recipe{layers: [][]byte{zeros}, compress: zstded}), limits: tight, is: ErrLimit, says: "bomb"},
		"a bomb after the end marker": {
			build: from(layered(append(tarOf(), make([]byte, 4<<20)...))), limits: tight, is: ErrLimit, says: "bomb",
		},
		"a zstd window of 1 GiB": {build: from(recipe{layers: [][]byte{small}, compress: func([]byte) []byte {
			return []byte("\x28\xb5\x2f\xfd\x00\xa0\x01\x00\x00")
		}}), is: ErrLimit, says: "window"},
		"too many bytes":           {build: from(layered(zeros)), limits: Limits{Size: 1 << 20}, is: ErrLimit, says: "1048576 bytes"},
		"a huge download":          {build: editing(func(_ blobs, m *manifest) { m.Layers[0].Size = 1<<63 - 1 }), is: ErrLimit},
		"too many entries":         {build: holding(file("a", ""), file("b", ""), file("c", "")), limits: Limits{Entries: 2}, is: ErrLimit},
		"too many implied folders": {build: holding(file("a/b/c/d", "")), limits: Limits{Entries: 3}, is: ErrLimit},
		"too much metadata": {
			build: holding(file("a", "").xattr("user.a", noise(2000))), limits: Limits{Metadata: 1000}, is: ErrLimit,
		},
		"too long a path": {build: holding(file(strings.Repeat("abc/", 1024)+"x", "")), is: ErrLimit},
		"too deep a path": {
			build: holding(symlink("l", strings.Repeat("a/", 2000)), file("l/"+strings.Repeat("a/", 100)+"x", "")), is: ErrLimit,
		},
		"too many layers": {
			build: from(recipe{layers: slices.Repeat([][]byte{nil}, maxPlannedLayers+1), compress: uncompressed}), is: ErrLimit,
		},
		"too deep an index": {build: func(b blobs) descriptor {
			d := holding()(b)
			for range maxIndexDepth + 1 {
				d = b.addIndex(d)
			}
			return d
		}, is: ErrLimit},

		"an artifact":            {build: editing(func(_ blobs, m *manifest) { m.Config.MediaType = "text/plain" }), says: "artifact"},
		"an old schema":          {build: editing(func(_ blobs, m *manifest) { m.SchemaVersion = 1 }), says: "schema 1"},
		"a layer too few":        {build: editing(func(_ blobs, m *manifest) { m.Layers = nil }), says: "0 layers"},
		"an empty index":         {build: func(b blobs) descriptor { return b.addIndex() }, says: "no image"},
		"a layer that is no tar": {build: from(layered([]byte(noise(2000)))), says: "not a tar"},
		"too long a name":        {build: holding(file(strings.Repeat("n", 256), "")), is: erofs.ErrInvalid},
		"a file as the root":     {build: holding(file(".", "")), says: "root must be a folder"},
		"a file as a folder":     {build: holding(file("a", ""), file("a/b", "")), says: "not a folder"},
		"a loop of links":        {build: holding(symlink("a", "b"), symlink("b", "a"), file("a/c", "")), says: "too many levels"},
		"a link to a host file":  {build: holding(hardLink("a", "../../../etc/hostname")), says: "missing"},
		"a link to a folder":     {build: holding(folder("a"), hardLink("a/b", "a")), says: "folder"},
		"an owner of 33 bits":    {build: holding(file("a", "").owner(1<<32, 0)), says: "out of range"},
		"a major of 13 bits":     {build: holding(device(tar.TypeChar, "a", 1<<12, 0)), is: erofs.ErrInvalid},
		"an unknown entry type":  {build: holding(newEntry('Z', "a", 0)), says: "unknown tar entry"},
	}
}

func TestBadImagesAreRefusedAndStoreNothing(t *testing.T) {
	for name, c := range badImages() {
		t.Run(name, func(t *testing.T) {
			r, s := newRegistry(t), newStore(t)
			s.Limits = c.limits
			d := c.build(r.blobs)
			layout := r.layout(d)
			for route, err := range map[string]error{
				"layout":   failImport(t, s, writeFolder(t, layout)),
				"archive":  failImport(t, s, writeFile(t, archiveOf(layout))),
				"registry": failPull(t, s, r.tag("1", d)),
			} {
				require.ErrorContains(t, err, c.says, route)
				if c.is != nil {
					require.ErrorIs(t, err, c.is, route)
				}
			}
		})
	}
}

func TestNestedCompressionEarnsNoMoreRoom(t *testing.T) {
	// The layer is within the ratio of its blob, and the blob of the archive.
	b := blobs{}
	layout := b.layout(b.addImage(recipe{
		layers: [][]byte{tarOf(file("a", strings.Repeat("\x00", 4<<20)))},
		compress: func(data []byte) []byte {
			return append(zstded(data), "\x50\x2a\x4d\x18\x00\x00\x02\x00"+strings.Repeat("\x00", 2<<16)...)
		},
	}))
	s := newStore(t)
	s.Limits = Limits{RatioGrace: 1 << 20}
	require.ErrorContains(t, failImport(t, s, writeFile(t, gzipped(archiveOf(layout)))), "bomb")
	mustImport(t, s, writeFile(t, archiveOf(layout)), "app")
}

func TestASparseFileCountsAtItsFullSize(t *testing.T) {
	dir, archive := t.TempDir(), t.TempDir()+"/sparse.tar"
	for size, says := range map[int64]string{2 << 30: "bomb", 200 << 30: "bytes unpacked"} {
		run(t, "truncate", "-s", fmt.Sprint(size), dir+"/holes")
		run(t, "tar", "-C", dir, "--sparse", "-cf", archive, ".")
		s := newStore(t)
		s.Limits.RatioGrace = 1 << 20
		require.ErrorContains(t, failImport(t, s, archive), says)
	}
}

func TestATarballCutAnywhereIsRefused(t *testing.T) {
	long := file(strings.Repeat("abc/", 127)+"long", "1")
	long.Format = tar.FormatGNU
	whole := tarOf(file("a", strings.Repeat("\x00", 1500)), file("b", "2").xattr("user.a", "1"), long)
	s := newStore(t)
	for size := 0; size < len(whole); size += tarBlock / 2 {
		require.ErrorIs(t, failImport(t, s, writeFile(t, whole[:size])), ErrTruncated, "at %d", size)
	}
}

func TestAFailureLeavesTheOldImage(t *testing.T) {
	s := newStore(t)
	old := mustImport(t, s, layoutOf(t, layered(tarOf(file("v", "1")))), "app")
	_, err := s.Import(t.Context(), layoutOf(t, layered(half(bigLayer))), "app", nil)
	require.ErrorIs(t, err, ErrTruncated)
	require.Equal(t, []Info{old}, must(s.List()))
	require.Equal(t, map[string]string{"v": "1"}, contents(t, s, "app"))
	requireHolds(t, s, 1, 1)
}
