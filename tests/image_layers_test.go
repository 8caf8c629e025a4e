//go:build host

package tests

import (
	"archive/tar"
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

type layerEntry struct {
	tar.Header
	content string
}

func layerFile(name, content string) layerEntry {
	return layerEntry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o755, Size: int64(len(content))}, content}
}

func layerLink(kind byte, name, target string) layerEntry {
	return layerEntry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target}}
}

func layerTar(t testing.TB, entries ...layerEntry) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, e := range entries {
		require.NoError(t, w.WriteHeader(&e.Header))
		_, err := w.Write([]byte(e.content))
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return out.Bytes()
}

func layerOfBusyBox(t *testing.T, more ...layerEntry) []byte {
	busybox, err := os.ReadFile(fixture("debian/bin/busybox"))
	require.NoError(t, err)
	return layerTar(t, append(more, layerFile("bin/busybox", string(busybox)), layerLink(tar.TypeSymlink, "bin/sh", "busybox"))...)
}

// layerLayout writes an OCI layout in which the image has the tag "latest".
func layerLayout(t testing.TB, tars ...[]byte) string {
	var layers []v1.Layer
	for _, data := range tars {
		layers = append(layers, static.NewLayer(data, types.OCIUncompressedLayer))
	}
	img, err := mutate.AppendLayers(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), layers...)
	require.NoError(t, err)
	dir, err := layout.Write(t.TempDir(), empty.Index)
	require.NoError(t, err)
	require.NoError(t, dir.AppendImage(img, layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": "latest"})))
	return string(dir)
}

func TestASandboxKeepsItsImagesLayers(t *testing.T) { testLayersAreKept(t, 4) }

func TestASandboxKeepsTheDeepestImagesLayers(t *testing.T) { testLayersAreKept(t, image.MaxLayers) }

// testLayersAreKept takes a sandbox through an adoption, a snapshot, a crash and a remote store.
func testLayersAreKept(t *testing.T, depth int) {
	ctx, state, remote := t.Context(), t.TempDir(), t.TempDir()
	layers := [][]byte{layerOfBusyBox(t, layerFile("secret", "a deleted secret\n"), layerFile("kept", "a kept secret\n")), layerTar(t, layerFile(".wh.secret", ""))}
	want := ""
	for len(layers) < depth {
		line := fmt.Sprintln(len(layers))
		layers, want = append(layers, layerTar(t, layerFile(fmt.Sprintf("d/%03d", len(layers)), line))), want+line
	}
	check := func(box *bulkhead.Sandbox) {
		t.Helper()
		require.Equal(t, want+"own", sh(t, box, "busybox sync; echo 3 >/proc/sys/vm/drop_caches; busybox cat /d/* /own"))
	}
	h := newDurableHost(t, bulkhead.Config{StateDir: state, Remote: remote})
	_, err := h.engine.ImportImage(ctx, layerLayout(t, layers...), "deep", nil)
	require.NoError(t, err)
	box := create(t, h.engine, bulkhead.Spec{Image: "deep", Labels: h.labels(), Memory: 64 * mib, Disk: 32 * mib})
	id := box.ID()
	sh(t, box, "echo own >/own")
	check(box)
	assert.Equal(t, "a kept secret", sh(t, box, "busybox strings /dev/vdb | busybox grep '^a .* secret$'"))

	h.reopen()
	box = h.box(t, id, bulkhead.Running)
	require.ErrorIs(t, h.engine.RemoveImage("deep"), bulkhead.ErrImageInUse)
	snapshot := snapTake(t, h.engine, box)
	require.NoError(t, unix.Kill(box.Info().PID, unix.SIGKILL))
	require.Error(t, box.Wait(ctx))
	require.NoError(t, box.Restart(ctx))
	check(box)
	require.NoError(t, box.Suspend(ctx))
	require.True(t, box.Info().Remote)

	require.NoError(t, h.engine.RemoveImage("deep"))
	require.Empty(t, snapList(t, state, "images/layers"))
	check(create(t, h.engine, bulkhead.Spec{Snapshot: snapshot, Labels: h.labels()}))

	there := open(t, bulkhead.Config{StateDir: t.TempDir(), Remote: remote, RemoteKeyFile: filepath.Join(state, "remote.key")})
	far, err := there.Sandbox(id)
	require.NoError(t, err)
	require.NoError(t, far.Resume(ctx))
	check(far)
	require.NoError(t, far.Remove())
}

// layerAtRandom draws a layer under dir, over few names so that they collide with other layers'.
func layerAtRandom(random *rand.Rand, dir string, depth int, files *[]string) []layerEntry {
	entries := []layerEntry{layerLink(tar.TypeDir, dir, "")}
	if random.IntN(8) == 0 {
		entries = append(entries, layerFile(path.Join(dir, ".wh..wh..opq"), ""))
	}
	for i := range 5 {
		name := path.Join(dir, strings.Repeat(fmt.Sprint(i), 1+60*i))
		switch kind := random.IntN(14); {
		case kind < 6 && depth > 0:
			entries = append(entries, layerAtRandom(random, name, depth-1, files)...)
		case kind < 8:
			entries, *files = append(entries, layerFile(name, strings.Repeat(fmt.Sprint(random.Int()), random.IntN(500)))), append(*files, name)
		case kind == 8:
			entries = append(entries, layerLink(tar.TypeSymlink, name, fmt.Sprint("/missing/", random.Int())))
		case kind == 9 && len(*files) > 0:
			entries = append(entries, layerLink(tar.TypeLink, name, (*files)[random.IntN(len(*files))]))
		case kind == 10:
			entries = append(entries, layerFile(path.Join(dir, ".wh."+path.Base(name)), ""))
		}
	}
	for i := range entries {
		h := &entries[i].Header
		h.Mode, h.Uid, h.Gid, h.ModTime = random.Int64N(0o10000), random.IntN(3), random.IntN(3), time.Unix(random.Int64N(1<<31), 0)
		if h.Typeflag == tar.TypeDir && random.IntN(3) == 0 {
			h.PAXRecords = map[string]string{"SCHILY.xattr.user.a": strings.Repeat("v", 1+random.IntN(2000))}
		}
	}
	return entries
}

func TestAGuestSeesUmocisTreeOfRandomLayers(t *testing.T) {
	ctx, state := t.Context(), t.TempDir()
	engine := open(t, bulkhead.Config{StateDir: state})
	images, err := image.Open(filepath.Join(state, "images"), nil)
	require.NoError(t, err)
	images.Converter = &image.Converter{Program: asset(assets.Converter)}
	extend := func(parent *image.Image, layer []byte) *image.Image {
		_, err := images.Extend(ctx, parent, bytes.NewReader(layer), "built", image.Config{})
		require.NoError(t, err)
		img, err := images.Acquire("built")
		require.NoError(t, err)
		t.Cleanup(func() { _ = img.Close() })
		return img
	}
	spec := bulkhead.Spec{Image: "built", Cold: true, Memory: 64 * mib, Disk: 32 * mib}
	img := extend(nil, nil)
	scratch := create(t, engine, spec)
	snapWrite(t, scratch, "file", "the empty image boots")
	require.NoError(t, scratch.Close())

	layers := [][]byte{layerOfBusyBox(t)}
	for seed := range rounds(3, 8) {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		var entries []layerEntry
		for tree := range rounds(2, 6) {
			entries = append(entries, layerAtRandom(random, fmt.Sprint("tree", tree), 2, new([]string))...)
		}
		layers = append(layers, layerTar(t, entries...))
	}
	var written [][]byte
	for i, layer := range layers {
		img = extend(img, layer)
		var out bytes.Buffer
		require.NoError(t, images.WriteLayer(ctx, img, i, &out))
		written = append(written, out.Bytes())
	}

	const describe = `cd "$0"; { $1 find tree* -exec $1 stat -c '%N %f %u:%g %Y %h' {} +; $1 find tree* -type f -exec $1 md5sum {} +; } | $1 sort`
	inGuest := output(t, create(t, engine, spec), "sh", "-ec", describe, "/", "busybox")
	require.Greater(t, strings.Count(inGuest, "\n"), 50)
	for name, tars := range map[string][][]byte{"as they came": layers, "as they are written back": written} {
		root := t.TempDir() + "/root"
		out, err := exec.CommandContext(ctx, "umoci", "raw", "unpack", "--image", layerLayout(t, tars...), root).CombinedOutput()
		require.NoError(t, err, "%s", out)
		out, err = exec.CommandContext(ctx, "sh", "-ec", describe, root, fixture("debian/bin/busybox")).Output()
		require.NoError(t, err)
		require.Equal(t, strings.TrimSpace(string(out)), inGuest, name)
	}
}

// BenchmarkCreateOnLayers times a create from the boot cache, with no spare, on images of several depths.
func BenchmarkCreateOnLayers(b *testing.B) {
	engine, err := bulkhead.Open(bulkhead.Config{StateDir: b.TempDir(), AssetsDir: asset(""), Spares: -1})
	require.NoError(b, err)
	defer engine.Close()
	var layers [][]byte
	for _, depth := range []int{1, 16, image.MaxLayers} {
		for len(layers) < depth {
			layers = append(layers, layerTar(b, layerFile(fmt.Sprint("d/", len(layers)), "content")))
		}
		_, err := engine.ImportImage(b.Context(), layerLayout(b, layers...), "app", nil)
		require.NoError(b, err)
		spec := bulkhead.Spec{Image: "app", Memory: 64 * mib, Disk: 32 * mib}
		require.NoError(b, engine.Warm(b.Context(), spec))
		b.Run(fmt.Sprint(depth), func(b *testing.B) {
			for b.Loop() {
				box, err := engine.Create(b.Context(), spec)
				require.NoError(b, err)
				b.StopTimer()
				require.NoError(b, box.Close())
				b.StartTimer()
			}
		})
	}
}
