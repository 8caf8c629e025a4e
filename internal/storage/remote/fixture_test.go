package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/keyfile"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const sampleSize = 1 << 20

var errCut = errors.New("cut off")

// host is a state folder, whose every call to the remote store passes through a hook.
type host struct {
	*Shelf
	t   *testing.T
	raw objects
	// around may do anything before and after call, or not make it.
	around func(op, key string, call func() error) error
}

func newHost(t *testing.T, c Config) *host {
	local, err := store.Open(t.TempDir(), "")
	require.NoError(t, err)
	c.Timeout, c.Check = 5*time.Minute, func(*store.Manifest) error { return nil }
	if c.KeyFile == "" {
		c.KeyFile = local.Path("remote.key")
		require.NoError(t, os.WriteFile(c.KeyFile, []byte(strings.Repeat("5a", keyfile.Size)), 0o600))
	}
	shelf, err := Open(local, c)
	require.NoError(t, err)
	t.Cleanup(func() { shelf.Close(); require.NoError(t, local.Close(true)) })
	shelf.width = 1 // so that the hooks count calls in one order
	h := &host{Shelf: shelf, t: t, raw: shelf.objects}
	if h.raw != nil {
		shelf.objects = hooked{h.raw, h}
	}
	return h
}

type hooked struct {
	objects
	host *host
}

func (o hooked) do(op, key string, call func() error) error {
	if o.host.around == nil {
		return call()
	}
	return o.host.around(op, key, call)
}

func (o hooked) get(ctx context.Context, key string, offset int64) (r io.ReadCloser, err error) {
	err = o.do("get", key, func() (err error) { r, err = o.objects.get(ctx, key, offset); return err })
	return r, err
}

func (o hooked) has(ctx context.Context, key string) (there bool, err error) {
	err = o.do("has", key, func() (err error) { there, err = o.objects.has(ctx, key); return err })
	return there, err
}

func (o hooked) put(ctx context.Context, key string, data *io.SectionReader, ifAbsent bool) error {
	return o.do("put", key, func() error { return o.objects.put(ctx, key, data, ifAbsent) })
}

func (o hooked) remove(ctx context.Context, key string) error {
	return o.do("remove", key, func() error { return o.objects.remove(ctx, key) })
}

func (o hooked) list(ctx context.Context, dir string, visit func(string, time.Time) error) error {
	return o.do("list", dir, func() error { return o.objects.list(ctx, dir, visit) })
}

// at runs f before the host's call number n, and reports afterwards whether it did.
func (h *host) at(n int, f func()) (reached *bool) {
	reached = new(bool)
	h.around = func(_, _ string, call func() error) error {
		n--
		if n == -1 {
			*reached = true
			f()
		}
		return call()
	}
	return reached
}

// cutAt lets the host's write number n take effect or not, and then fails every call.
func (h *host) cutAt(n int, lands bool) (reached *bool) {
	reached = new(bool)
	h.around = func(op, _ string, call func() error) error {
		if *reached {
			return errCut
		}
		if op == "put" || op == "remove" {
			n--
			if n == -1 {
				*reached = true
				if lands {
					_ = call()
				}
				return errCut
			}
		}
		return call()
	}
	return reached
}

func (h *host) file(text string) *store.File {
	f, err := h.local.Make(func(f *os.File) error {
		_, err := f.WriteAt([]byte(strings.Repeat(text, 1000)), 8192)
		return errors.Join(err, f.Truncate(sampleSize))
	})
	require.NoError(h.t, err)
	return f
}

// suspend stores a sandbox, whose newest memory holds text.
func (h *host) suspend(id, text string, volumes ...store.Mount) {
	base := h.file("base")
	n := &store.Snapshot{
		Manifest: store.Manifest{Agent: 1, Sandbox: id, Settings: []byte(`""`), Shape: store.Shape{Memory: sampleSize, Disk: sampleSize, Volumes: volumes}},
		State:    []byte("state"), AgentDisk: base, RootDisk: base.Retain(),
		Memory: []*store.File{base.Retain(), h.file(text)}, Disk: []*store.File{base.Retain()},
	}
	defer n.Release()
	require.NoError(h.t, h.local.Commit(store.Suspended, id, n))
}

func (h *host) send(id, text string) {
	h.suspend(id, text)
	require.NoError(h.t, h.Send(h.t.Context(), id, Parcel{}))
}

// resume returns what the sandbox's newest memory holds, and then its settings.
func (h *host) resume(id string) (found string, err error) {
	err = h.Take(h.t.Context(), id, func(_ *Entry, claim func() error) error {
		n, err := h.local.Load(store.Suspended, id)
		if err != nil {
			return err
		}
		defer n.Release()
		text := make([]byte, 4)
		if _, err := n.Memory[1].ReadAt(text, 8192); err != nil {
			return err
		}
		if err := claim(); err != nil {
			return err
		}
		found = string(text) + strings.Trim(string(n.Settings), `"`)
		return h.local.Remove(store.Suspended, id)
	})
	return found, err
}

func (h *host) mustResume(id, want string) {
	h.t.Helper()
	found, err := h.resume(id)
	require.NoError(h.t, err)
	require.Equal(h.t, want, found)
}

// amend adds to a sandbox's settings, once.
func (h *host) amend(id, more string) error {
	return h.Amend(h.t.Context(), id, nil, func(m *store.Manifest) ([]byte, error) {
		return fmt.Appendf(nil, "%q", strings.ReplaceAll(strings.Trim(string(m.Settings), `"`), more, "")+more), nil
	})
}

func (h *host) prune() int {
	removed, err := h.Prune(h.t.Context())
	require.NoError(h.t, err)
	return removed
}

func (h *host) keys(dir string) (keys []string) {
	require.NoError(h.t, h.raw.list(h.t.Context(), dir, func(key string, _ time.Time) error {
		keys = append(keys, dir+"/"+key)
		return nil
	}))
	return keys
}

func (h *host) content(key string) string {
	r, err := h.raw.get(h.t.Context(), key, 0)
	require.NoError(h.t, err)
	defer r.Close()
	plain, err := h.sealer.Load().open(r, key)
	require.NoError(h.t, err)
	data, err := io.ReadAll(plain)
	require.NoError(h.t, err)
	return string(data)
}

func (h *host) overwrite(key, data string) {
	require.NoError(h.t, h.writeLarge(h.t.Context(), key, func(w io.Writer) error {
		_, err := io.WriteString(w, data)
		return err
	}))
}

func (h *host) requireEmpty() {
	h.t.Helper()
	for _, dir := range []string{"suspended", "scratch"} {
		entries, err := os.ReadDir(h.local.Path(dir))
		require.NoError(h.t, err)
		require.Empty(h.t, entries, dir)
	}
}
