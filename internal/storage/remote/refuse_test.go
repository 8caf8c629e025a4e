package remote

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func piece(offset uint64, length uint32, data string) string {
	return string(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(nil, offset), length)) + data
}

func compress(t testing.TB, text string) string {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest))
	require.NoError(t, err)
	return string(encoder.EncodeAll([]byte(text), nil))
}

func TestDamageIsRefusedAndCostsNothing(t *testing.T) {
	h := newHost(t, Config{Location: t.TempDir()})
	h.send("box", "text")
	manifest := h.keys(sandboxesDir)[0]
	var p published
	require.NoError(t, h.read(t.Context(), manifest, &p))
	key := "file-" + p.Manifest.Files["memory-1"].Sum
	layer := layersDir + "/" + key + "/" + p.Copies[key]
	edited := func(edit func(*published)) string {
		var p published
		require.NoError(t, h.read(t.Context(), manifest, &p))
		edit(&p)
		data, err := store.EncodeRecord(p)
		require.NoError(t, err)
		return string(data)
	}
	root := func(m store.Member) string { return edited(func(p *published) { p.Manifest.Files["root"] = m }) }
	whole := piece(8192, 4000, strings.Repeat("text", 1000))
	for _, c := range []struct{ key, content, reason string }{
		{layer, compress(t, piece(8192, 4, "else")), "fails its checksum"},
		{layer, h.content(layer)[:20], "corrupt"},
		{layer, "not compressed", "magic"},
		{layer, compress(t, whole+piece(sampleSize, 1, "x")), "out of place"},
		{layer, compress(t, whole+whole), "out of place"},
		{layer, compress(t, piece(0, 1<<31, "")), "out of place"},
		{layer, compress(t, whole[:100]), "cut short"},
		{layer, strings.Repeat("\x50\x2a\x4d\x18\x00\x10\x00\x00"+strings.Repeat(" ", 4096), 300) + h.content(layer), "corrupt"},
		{manifest, strings.Replace(h.content(manifest), "box", "xob", 1), "corrupt"},
		{manifest, root(store.Member{Size: 1, Sum: "../../store"}), "out of bounds"},
		{manifest, root(store.Member{Size: 1 << 50, Sum: p.Manifest.Files["root"].Sum}), "out of bounds"},
		{manifest, edited(func(p *published) { p.Manifest.Files["../format"] = p.Manifest.Files["root"] }), "do not belong"},
		{manifest, edited(func(p *published) { p.Manifest.MemoryLayers = 1 << 40 }), "corrupt"},
		{manifest, edited(func(p *published) { p.Copies[key] = "../../store" }), "where a layer is"},
		{manifest, edited(func(p *published) { p.Copies[key] = "absent" }), "is missing"},
		{manifest, edited(func(p *published) { p.Manifest.Sandbox = "other" }), "another sandbox"},
		{manifest, edited(func(p *published) { p.Manifest.Shape.Volumes = []store.Mount{{Name: "data"}} }), "names a volume"},
	} {
		good := h.content(c.key)
		h.overwrite(c.key, c.content)
		err := h.Take(t.Context(), "box", func(*Entry, func() error) error { return errors.New("it was accepted") })
		require.ErrorIs(t, err, store.ErrCorrupt, c.reason)
		require.ErrorContains(t, err, c.reason)
		h.requireEmpty()
		h.overwrite(c.key, good)
	}

	good := h.content(manifest)
	h.overwrite(manifest, strings.Replace(good, `"format":1`, `"format":3`, 1))
	_, err := h.Prune(t.Context())
	require.ErrorIs(t, err, store.ErrVersion, "what cannot be read may use any layer")
	h.overwrite(manifest, good)
	h.mustResume("box", "text")
}

func TestHostThatCannotRestoreLeavesItToOthers(t *testing.T) {
	c := Config{Location: t.TempDir()}
	a, b := newHost(t, c), newHost(t, c)
	a.send("box", "text")
	require.ErrorIs(t, b.Take(t.Context(), "box", func(*Entry, func() error) error { return errCut }), errCut)
	b.requireEmpty()
	a.mustResume("box", "text")
}

func TestSandboxWithAVolumeStaysLocal(t *testing.T) {
	h := newHost(t, Config{Location: t.TempDir()})
	h.suspend("box", "text", store.Mount{Name: "data", ReadOnly: true})
	require.NoError(t, h.Send(t.Context(), "box", Parcel{}))
	require.Empty(t, h.keys(sandboxesDir))
	h.mustResume("box", "text")
}

func TestOfferedCopyNeedsItsOwnStore(t *testing.T) {
	h := newHost(t, Config{Location: t.TempDir()})
	h.suspend("box", "text")
	h.around = func(op, key string, call func() error) error {
		if err := call(); op != "put" || !strings.HasPrefix(key, sandboxesDir) {
			return err
		}
		return errCut
	}
	require.ErrorIs(t, h.Send(t.Context(), "box", Parcel{}), errCut)
	for _, other := range []objects{nil, &folder{name: t.TempDir()}} {
		h.objects = other
		_, err := h.resume("box")
		require.ErrorIs(t, err, store.ErrBusy)
	}
	h.objects = h.raw
	h.mustResume("box", "text")
}

func TestFolderIsNeverLeft(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	h := newHost(t, Config{Location: dir})
	require.NoError(t, h.Ping(t.Context()))
	require.NoError(t, os.Symlink(outside, filepath.Join(dir, layersDir)))
	h.suspend("box", "text")
	require.Error(t, h.Send(t.Context(), "box", Parcel{}))
	entries, err := os.ReadDir(outside)
	require.NoError(t, err)
	require.Empty(t, entries)

	require.NoError(t, os.MkdirAll(filepath.Join(dir, sandboxesDir, "pipe"), 0o700))
	require.NoError(t, unix.Mkfifo(filepath.Join(dir, sandboxesDir, "pipe", "generation"), 0o600))
	_, err = h.Find(t.Context(), "pipe")
	require.ErrorContains(t, err, "not a regular file")
	_, err = h.Find(t.Context(), "../"+sandboxesDir)
	require.ErrorIs(t, err, store.ErrName)
}

func TestAbandonedUploadIsPrunedInTime(t *testing.T) {
	dir := t.TempDir()
	h := newHost(t, Config{Location: dir})
	require.NoError(t, h.Ping(t.Context()))
	h.suspend("box", "text")
	h.cutAt(1, true)
	require.ErrorIs(t, h.Send(t.Context(), "box", Parcel{}), errCut)
	h.around = nil
	require.Zero(t, h.prune())
	require.NoError(t, os.Chtimes(filepath.Join(dir, h.keys(uploadsDir)[0]), time.Time{}, time.Now().Add(-abandoned)))
	require.Equal(t, 1, h.prune())
	require.Empty(t, h.keys(uploadsDir))
}

func mockS3(t *testing.T, handler http.HandlerFunc) Config {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return Config{Location: "s3://bucket/prefix?endpoint=" + server.URL}
}

func TestS3ThatIgnoresConditionsIsRefused(t *testing.T) {
	h := newHost(t, mockS3(t, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }))
	h.suspend("box", "text")
	require.ErrorIs(t, h.Send(t.Context(), "box", Parcel{}), errors.ErrUnsupported)
	h.mustResume("box", "text")
}

func TestS3RepliesAreBounded(t *testing.T) {
	h := newHost(t, mockS3(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			w.WriteHeader(http.StatusForbidden)
			_, _ = io.WriteString(w, "<Error><Code>AccessDenied</Code><Message>\n"+strings.Repeat("x", 9999)+"</Message></Error>")
			return
		}
		_, err := io.WriteString(w, "<ListBucketResult><Name>")
		for err == nil {
			_, err = io.WriteString(w, strings.Repeat("x", 1<<16))
		}
	}))
	_, err := h.list(t.Context(), sandboxesDir, 2)
	require.ErrorAs(t, err, new(*http.MaxBytesError))
	err = h.Ping(t.Context())
	require.ErrorContains(t, err, "403 AccessDenied")
	assert.Less(t, len(err.Error()), 500)
	assert.NotContains(t, err.Error(), "\n")
}

func TestSilentS3CostsADeadline(t *testing.T) {
	c := mockS3(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	c.Timeout = 50 * time.Millisecond
	b, err := openBucket(&c)
	require.NoError(t, err)
	defer b.close()
	_, err = b.get(context.Background(), "key", 0)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestAddresses(t *testing.T) {
	a, err := parseAddress("s3://bucket/a/b/?endpoint=http://s3.example.com:9000&region=eu-1")
	require.NoError(t, err)
	require.Equal(t, address{bucket: "bucket", prefix: "a/b", host: "s3.example.com:9000", region: "eu-1"}, a)
	for _, text := range []string{
		"gs://bucket", "s3:bucket", "s3://", "s3://key:hidden@bucket", "s3://bucket/../up", "s3://bucket?secret=hidden", "s3://bucket?region=a&region=b",
		"s3://bucket?region=a%0Ab", "s3://bucket?endpoint=example.com", "s3://bucket?endpoint=https://key:hidden@example.com",
		"s3://bucket?endpoint=https://example.com/path", "s3://bucket/%hidden",
	} {
		_, err := parseAddress(text)
		require.Error(t, err, text)
		require.NotContains(t, err.Error(), "hidden")
	}
}

func FuzzAddress(f *testing.F) {
	f.Add("s3://bucket/a/b?endpoint=https://example.com&region=eu-1")
	f.Fuzz(func(t *testing.T, text string) {
		if a, err := parseAddress(text); err == nil {
			require.True(t, a.prefix == "" || filepath.IsLocal(a.prefix) && filepath.Clean(a.prefix) == a.prefix)
			require.NotEmpty(t, a.host)
		}
	})
}
