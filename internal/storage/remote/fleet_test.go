package remote

import (
	"context"
	"encoding/json"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGoogleCloudStorageIsRefusedByName(t *testing.T) {
	for _, text := range []string{"gs://bucket", "s3://bucket?endpoint=https://Storage.GoogleAPIs.com."} {
		_, err := parseAddress(text)
		require.ErrorContains(t, err, "Google Cloud Storage")
	}
}

// breaking cuts each transfer of a layer after a few bytes.
type breaking struct {
	objects
	read *int64
}

func (b breaking) get(ctx context.Context, key string, offset int64) (io.ReadCloser, error) {
	r, err := b.objects.get(ctx, key, offset)
	if err != nil || !strings.HasPrefix(key, layersDir) {
		return r, err
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, 20))
	*b.read += int64(len(data))
	rest := iotest.ErrReader(errCut)
	if len(data) < 20 {
		rest = iotest.ErrReader(io.EOF)
	}
	return io.NopCloser(io.MultiReader(strings.NewReader(string(data)), rest)), err
}

func TestADownloadGoesOnFromWhereItBroke(t *testing.T) {
	dir := t.TempDir()
	sender, taker := newHost(t, Config{Location: dir}), newHost(t, Config{Location: dir})
	sender.send("box", "text")
	var read, stored int64
	for _, key := range sender.keys(layersDir) {
		info, err := os.Stat(filepath.Join(dir, key))
		require.NoError(t, err)
		stored += info.Size()
	}
	taker.objects = breaking{taker.raw, &read}
	taker.mustResume("box", "text")
	assert.Equal(t, stored, read, "no byte is fetched twice")
}

func TestS3IsAskedForTheRest(t *testing.T) {
	c := mockS3(t, func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Now(), strings.NewReader("0123456789"))
	})
	c.Timeout = time.Minute
	b, err := openBucket(&c)
	require.NoError(t, err)
	defer b.close()
	r, err := b.get(t.Context(), "key", 7)
	require.NoError(t, err)
	defer r.Close()
	require.NoError(t, iotest.TestReader(struct{ io.Reader }{r}, []byte("789")))
}

func TestNothingStaysForGoodOfWhatIsGone(t *testing.T) {
	dir, ctx := t.TempDir(), t.Context()
	h := newHost(t, Config{Location: dir})
	require.NoError(t, h.Join(ctx))
	require.NoError(t, h.Bury(ctx, "gone", NextGeneration("", ""), json.RawMessage("{}")))
	catalog := h.Catalog(0)
	for _, name := range []string{"kept", "removed"} {
		for _, value := range []any{1, map[string]any{"kept": 2}[name]} {
			require.NoError(t, catalog.Update(ctx, Templates, name, func(json.RawMessage) (any, error) { return value, nil }))
		}
	}
	left := func() int {
		require.NoError(t, h.ExpireLogs(ctx, func(string) bool { return false }))
		require.NoError(t, catalog.Prune(ctx))
		return len(h.keys(logsDir)) + len(h.keys(catalogDir+"/"+string(Templates)))
	}
	require.Equal(t, 5, left())
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		return os.Chtimes(path, time.Time{}, time.Now().Add(-abandoned))
	}))
	require.Equal(t, 1, left())
	items, err := h.Catalog(0).List(ctx, Templates)
	require.NoError(t, err)
	require.Len(t, items, 1)
	assert.JSONEq(t, "2", string(items[0].Value))
}
