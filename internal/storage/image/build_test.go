package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// entry is a member of a tar file.
type entry struct {
	tar.Header
	content string
}

var testTime = time.Unix(1_700_000_000, 0)

func newEntry(kind byte, name string, mode int64) entry {
	return entry{Header: tar.Header{Typeflag: kind, Name: name, Mode: mode, ModTime: testTime, Format: tar.FormatPAX}}
}

func file(name, content string) entry {
	e := newEntry(tar.TypeReg, name, 0o644)
	e.content, e.Size = content, int64(len(content))
	return e
}

func folder(name string) entry { return newEntry(tar.TypeDir, name, 0o755) }

func symlink(name, target string) entry {
	e := newEntry(tar.TypeSymlink, name, 0o777)
	e.Linkname = target
	return e
}

func hardLink(name, target string) entry {
	e := newEntry(tar.TypeLink, name, 0o644)
	e.Linkname = target
	return e
}

func device(kind byte, name string, major, minor int64) entry {
	e := newEntry(kind, name, 0o660)
	e.Devmajor, e.Devminor = major, minor
	return e
}

func (e entry) mode(mode int64) entry    { e.Mode = mode; return e }
func (e entry) owner(uid, gid int) entry { e.Uid, e.Gid = uid, gid; return e }
func (e entry) at(t time.Time) entry     { e.ModTime = t; return e }

func (e entry) xattr(name, value string) entry {
	records := map[string]string{paxXattrPrefix + name: value}
	maps.Copy(records, e.PAXRecords)
	e.PAXRecords = records
	return e
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func tarOf(entries ...entry) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, e := range entries {
		must(0, w.WriteHeader(&e.Header))
		must(w.Write([]byte(e.content)))
	}
	must(0, w.Close())
	return out.Bytes()
}

func uncompressed(data []byte) []byte { return data }

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w := must(gzip.NewWriterLevel(&out, gzip.BestSpeed))
	must(w.Write(data))
	must(0, w.Close())
	return out.Bytes()
}

func zstded(data []byte) []byte {
	return must(zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest))).EncodeAll(data, nil)
}

var compressions = map[string]func([]byte) []byte{"none": uncompressed, "gzip": gzipped, "zstd": zstded}

// noise returns n bytes that do not compress, the same for each n.
func noise(n int) string {
	data := make([]byte, n)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	return string(data)
}

// blobs is the content of a repository, by digest.
type blobs map[string][]byte

func (b blobs) add(mediaType string, data []byte) descriptor {
	b[digestOf(data)] = data
	return descriptor{MediaType: mediaType, Digest: digestOf(data), Size: int64(len(data))}
}

func (b blobs) addJSON(mediaType string, v any) descriptor {
	return b.add(mediaType, must(json.Marshal(v)))
}

func (b blobs) addIndex(entries ...descriptor) descriptor {
	return b.addJSON(mediaOCIIndex, manifest{SchemaVersion: 2, Manifests: entries})
}

// recipe describes an image for this host, unless it says otherwise.
type recipe struct {
	layers   [][]byte // tar streams
	compress func([]byte) []byte
	config   Config
	arch     string
	diffIDs  []string
}

func layered(layers ...[]byte) recipe { return recipe{layers: layers} }

func (r recipe) configJSON() []byte {
	diffIDs := append([]string{}, r.diffIDs...)
	for _, layer := range r.layers[len(diffIDs):] {
		diffIDs = append(diffIDs, digestOf(layer))
	}
	if r.arch == "" {
		r.arch = runtime.GOARCH
	}
	return must(json.Marshal(map[string]any{
		"os": "linux", "architecture": r.arch, "config": r.config,
		"rootfs": map[string]any{"type": "layers", "diff_ids": diffIDs},
	}))
}

func (b blobs) addImage(r recipe) descriptor {
	config := b.add(mediaOCIConfig, r.configJSON())
	m := manifest{SchemaVersion: 2, Config: &config}
	if r.compress == nil {
		r.compress = gzipped
	}
	for _, layer := range r.layers {
		m.Layers = append(m.Layers, b.add("application/vnd.oci.image.layer.v1.tar+gzip", r.compress(layer)))
	}
	return b.addJSON(mediaOCIManifest, m)
}

func (b blobs) manifest(d descriptor) manifest { return must(parseManifest(b[d.Digest])) }

func tagged(d descriptor, tag string) descriptor {
	d.Annotations = map[string]string{"org.opencontainers.image.ref.name": tag}
	return d
}

func on(d descriptor, name string) descriptor {
	parts := append(strings.Split(name, "/"), "")
	d.Platform = &platform{OS: parts[0], Architecture: parts[1], Variant: parts[2]}
	return d
}

// layout returns the files of an OCI layout.
func (b blobs) layout(entries ...descriptor) map[string][]byte {
	files := map[string][]byte{
		"oci-layout": []byte(`{"imageLayoutVersion":"1.0.0"}`),
		"index.json": must(json.Marshal(manifest{SchemaVersion: 2, Manifests: entries})),
	}
	for digest, data := range b {
		files["blobs/"+strings.Replace(digest, ":", "/", 1)] = data
	}
	return files
}

// layoutOf writes an OCI layout in which the image has the tag "latest".
func layoutOf(t testing.TB, r recipe) string {
	b := blobs{}
	return writeFolder(t, b.layout(tagged(b.addImage(r), "latest")))
}

func writeFolder(t testing.TB, files map[string][]byte) string {
	dir := t.TempDir()
	for name, data := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	return dir
}

func writeFile(t testing.TB, data []byte) string {
	return filepath.Join(writeFolder(t, map[string][]byte{"file": data}), "file")
}

func archiveOf(files map[string][]byte) []byte {
	var entries []entry
	for _, name := range slices.Sorted(maps.Keys(files)) {
		entries = append(entries, file(name, string(files[name])))
	}
	return tarOf(entries...)
}

func openStore(t testing.TB, dir string) *Store {
	s, err := Open(dir, nil)
	require.NoError(t, err)
	s.retryDelay = time.Millisecond
	return s
}

func newStore(t testing.TB) *Store { return openStore(t, t.TempDir()) }

func mustImport(t testing.TB, s *Store, path, name string) Info {
	t.Helper()
	info, err := s.Import(t.Context(), path, name, nil)
	require.NoError(t, err)
	return info
}

func run(t testing.TB, name string, args ...string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), name, args...).CombinedOutput()
	require.NoError(t, err, "%s %q: %s", name, args, out)
}

// wholeDisk returns the bytes of an image's disk, as a guest has it.
func wholeDisk(img *Image) []byte {
	stack := layer.NewStack(int(img.Disk.Fd()), must(img.Disk.Stat()).Size())
	for _, f := range img.Deltas {
		stack = must(stack.With(int(f.Fd()), must(f.Stat()).Size()))
	}
	return must(io.ReadAll(io.NewSectionReader(stack, 0, stack.Size)))
}

// rawDisk copies an image's disk to a file.
func rawDisk(t testing.TB, s *Store, name string) string {
	t.Helper()
	img, err := s.Acquire(name)
	require.NoError(t, err)
	defer img.Close()
	return writeFile(t, wholeDisk(img))
}

// contents reads an image's disk with erofs-utils.
func contents(t testing.TB, s *Store, name string) map[string]string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "root")
	run(t, "fsck.erofs", "--extract="+dir, rawDisk(t, s, name))
	return readFolder(t, dir)
}

// readFolder gives each file's content, "-> TARGET" for a link and "/" for an
// empty folder.
func readFolder(t testing.TB, dir string) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err != nil || path == dir {
			return err
		}
		name := path[len(dir)+1:]
		delete(found, filepath.Dir(name))
		switch {
		case d.IsDir():
			found[name] = "/"
		case d.Type() == fs.ModeSymlink:
			found[name] = "-> " + must(os.Readlink(path))
		case d.Type().IsRegular():
			found[name] = string(must(os.ReadFile(path)))
		default:
			found[name] = d.Type().String()
		}
		return nil
	}))
	return found
}

// requireHolds checks that the store has so many names and layers, and no leftovers.
func requireHolds(t testing.TB, s *Store, names, disks int) {
	t.Helper()
	for sub, want := range map[string]int{namesDir: names, layersDir: disks, tmpDir: 0} {
		require.Len(t, must(os.ReadDir(filepath.Join(s.dir, sub))), want, sub)
	}
}
