package image

import (
	"archive/tar"
	"bytes"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
)

var fuzzLimits = Limits{Size: 1 << 20, Entries: 5000}

func FuzzReference(f *testing.F) {
	for name := range goodNames {
		f.Add(name)
	}
	for _, name := range badNames {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		ref, err := parseReference(name)
		if err != nil {
			require.ErrorIs(t, err, ErrName)
			return
		}
		again, err := parseReference(ref.String())
		require.NoError(t, err)
		require.Equal(t, ref, again)
		path := "/v2/" + ref.repository + "/manifests/" + ref.identifier()
		u, err := url.Parse("https://" + ref.host + path)
		require.NoError(t, err)
		require.Equal(t, &url.URL{Scheme: "https", Host: ref.host, Path: path}, u)
	})
}

// Whatever layers are accepted must make a tree that the disk can hold.
func FuzzLayers(f *testing.F) {
	base := tarOf(folder("d"), file("d/a", "1").xattr("user.a", "1"), symlink("l", "d"), device(tar.TypeChar, "c", 1, 3))
	top := tarOf(hardLink("l/b", "d/a"), file("l/"+opaqueMarker, ""), file(".wh.c", ""))
	for _, compress := range compressions {
		f.Add(base, compress(top))
	}
	path := filepath.Join(f.TempDir(), "disk")
	f.Fuzz(func(t *testing.T, base, top []byte) {
		disk := must(os.Create(path))
		defer disk.Close()
		defer os.Remove(path)
		tree := newTree(erofs.NewWriter(disk), &budget{Limits: fuzzLimits.withDefaults()})
		for _, layer := range [][]byte{base, top} {
			if _, err := unpack(t.Context(), tree, bytes.NewReader(layer), ociLayer); err != nil {
				return
			}
		}
		require.NoError(t, tree.disk.Finish(tree.root))
	})
}

// The documents are stored under their true digests, so that changes to them get
// past the digest check.
func FuzzDocuments(f *testing.F) {
	b := blobs{}
	image := b.addImage(recipe{layers: [][]byte{tarOf()}, config: testConfig})
	config := b[b.manifest(image).Config.Digest]
	f.Add(b[image.Digest], config)
	f.Add(b[b.addIndex(on(image, hostPlatform), on(image, "linux/s390x")).Digest], config)
	f.Add([]byte(`[{"Config":"config","RepoTags":["app:1"],"Layers":["config"]}]`), config)
	f.Fuzz(func(t *testing.T, top, config []byte) {
		own := blobs{image.Digest: b[image.Digest]}
		c := own.add(mediaOCIConfig, config)
		own.add(mediaOCIConfig, b[b.manifest(image).Config.Digest])
		for _, files := range []map[string][]byte{
			own.layout(own.add(mediaOCIManifest, top)),
			own.layout(own.addJSON(mediaOCIManifest, manifest{SchemaVersion: 2, Config: &c, Layers: b.manifest(image).Layers})),
			{"manifest.json": top, "config": config},
		} {
			p, err := planBundle(t.Context(), func(name string) (io.ReadCloser, int64, error) {
				if data, ok := files[name]; ok {
					return io.NopCloser(bytes.NewReader(data)), int64(len(data)), nil
				}
				return nil, 0, fs.ErrNotExist
			}, reference{tag: "1"})
			if err != nil {
				continue
			}
			require.Len(t, p.diffIDs, len(p.layers))
			for _, digest := range append(p.diffIDs, p.digest) {
				require.True(t, validDigest(digest), digest)
			}
		}
	})
}

func FuzzImport(f *testing.F) {
	b := blobs{}
	f.Add(archiveOf(b.layout(holding(file("a", "1"))(b))))
	f.Add(archiveOf(savedArchive("app:latest", "app:2")))
	f.Add(gzipped(tarOf(file("a", "1"))))
	f.Fuzz(func(t *testing.T, archive []byte) {
		s := newStore(t)
		s.Limits = fuzzLimits
		if _, err := s.Import(t.Context(), writeFile(t, archive), "app", nil); err != nil {
			requireHolds(t, s, 0, 0)
		} else {
			requireHolds(t, s, 1, 1)
		}
	})
}

func FuzzRecord(f *testing.F) {
	f.Add(must(os.ReadFile(must(filepath.Glob(formatOne + "/store/names/*"))[0])))
	f.Add([]byte(`{"version":2}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if info, err := readRecord(writeFile(t, data)); err == nil {
			require.Regexp(t, "^[0-9a-f]{64}$", info.DiskID)
		}
	})
}
