package daemon

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

// imageFixture is a daemon whose ceiling has one registry. Its repositories under private/
// need a password: "daemons", which Docker's config has, or "brought".
type imageFixture struct {
	*fixture
	registry string
	// seed is the same registry, with no passwords and outside the ceiling.
	seed     string
	operator *client.Client
	// While gate is locked, downloads of layers wait. held counts them.
	gate      sync.RWMutex
	held      atomic.Int64
	manifests atomic.Int64
	layers    sync.Map
	// stop ends the registry.
	stop func()
}

func newImageFixture(t *testing.T) *imageFixture {
	f := &imageFixture{}
	open := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	seed := httptest.NewServer(open)
	t.Cleanup(seed.Close)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); strings.Contains(r.URL.Path, "/private/") && password != "daemons" && password != "brought" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/manifests/") {
			f.manifests.Add(1)
		}
		if _, layer := f.layers.Load(filepath.Base(r.URL.Path)); layer && r.Method == http.MethodGet {
			f.held.Add(1)
			f.gate.RLock()
			defer f.gate.RUnlock()
			f.held.Add(-1)
		}
		open.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	f.stop = server.Close
	f.registry, f.seed = server.Listener.Addr().String(), seed.Listener.Addr().String()
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	config := fmt.Appendf(nil, `{"auths":{%q:{"username":"u","password":"daemons"}}}`, f.registry)
	require.NoError(t, os.WriteFile(os.Getenv("DOCKER_CONFIG")+"/config.json", config, 0o600))
	f.fixture = newFixture(t, func(c *Config) { c.Registries = []string{f.registry} })
	f.operator = f.client(f.socket, "")
	return f
}

// publish puts a new image of one layer in the registry, and returns its name.
func (f *imageFixture) publish(repository string) string {
	source, err := random.Image(100, 1)
	require.NoError(f.t, err)
	manifest, err := source.Manifest()
	require.NoError(f.t, err)
	f.layers.Store(manifest.Layers[0].Digest.String(), true)
	tag, err := name.NewTag(f.seed + "/" + repository)
	require.NoError(f.t, err)
	require.NoError(f.t, remote.Write(tag, source))
	return f.registry + "/" + repository
}

// shut holds downloads until open, which may be called twice.
func (f *imageFixture) shut() (open func()) {
	f.gate.Lock()
	open = sync.OnceFunc(f.gate.Unlock)
	f.t.Cleanup(open)
	return open
}

func (f *imageFixture) awaitHeld(n int64) {
	f.await("downloads have begun", func() bool { return f.held.Load() == n })
}

func (f *imageFixture) pulls() int {
	f.transfers.mu.Lock()
	defer f.transfers.mu.Unlock()
	return len(f.transfers.pulls)
}

func (f *imageFixture) as(key keys.Key) (*client.Client, caller) {
	if key.Quota == (keys.Quota{}) {
		key.Quota = keys.DefaultQuota
	}
	secret, err := f.keys.Add(key)
	require.NoError(f.t, err)
	key, err = f.keys.Get(key.Name)
	require.NoError(f.t, err)
	return f.client(f.url, secret), caller{Key: key}
}

// store makes an image of size bytes under a stored name.
func (f *imageFixture) store(stored string, size int) image.Info {
	dir, data := f.t.TempDir(), make([]byte, size)
	for i := range data {
		data[i] = byte(rand.Int())
	}
	require.NoError(f.t, os.WriteFile(dir+"/file", data, 0o644))
	info, err := f.engine.ImageStore().Import(f.t.Context(), dir, stored, nil)
	require.NoError(f.t, err)
	return info
}

// build stores an image as a caller's build does.
func (f *imageFixture) build(who caller, name string, size int) image.Info {
	stored, release, err := f.reserveImage(f.t.Context(), who, name)
	require.NoError(f.t, err)
	defer release()
	return f.store(stored, size)
}

func (f *imageFixture) listed(c *client.Client) []string {
	all, err := c.Images(f.t.Context())
	require.NoError(f.t, err)
	return convert(all, func(info client.ImageInfo) string { return info.Name })
}

func (f *imageFixture) storedBytes(key string) int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.tenant(key).storedBytes
}

// uses returns the outcome of each way to name an image that exists.
func (f *imageFixture) uses(c *client.Client, name string) map[string]error {
	ctx, errs := f.t.Context(), map[string]error{}
	_, errs["create"] = c.Create(ctx, client.Spec{Image: name})
	_, errs["pull"] = c.PullImage(ctx, name)
	_, errs["tag"] = c.TagImage(ctx, name, "copy")
	_, errs["push"] = c.PushImage(ctx, name, client.PushOptions{Destination: f.registry + "/copy"})
	errs["export"] = c.ExportImage(ctx, name, io.Discard)
	errs["rm"] = c.RemoveImage(ctx, name)
	return errs
}

func TestAKeysImagesAreItsOwn(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	ci, who := f.as(keys.Key{Name: "ci"})
	other, _ := f.as(keys.Key{Name: "other", Images: []string{"*"}})
	theirs, ours := f.build(theOperator, "app:1", 1), f.build(who, "app:1", 2)
	require.Equal(t, []string{"app:1", "bulkhead.invalid/keys/ci/app:1"}, f.listed(f.operator))
	require.Equal(t, []string{"app:1"}, f.listed(ci))
	require.Empty(t, f.listed(other))

	box := f.create(ci, client.Spec{Image: "app:1"})
	require.Equal(t, "app:1", box.Template)
	require.Equal(t, ours.Name, f.lookup(box.ID).Info().Image)
	require.Equal(t, theirs.Name, f.create(f.operator, client.Spec{Image: "app:1"}).Image)
	for _, name := range []string{"app:1", ours.Name} {
		for use, err := range f.uses(other, name) {
			require.Contains(t, []int{400, 403, 404}, statusOf(t, err), "%s %s", use, name)
		}
	}

	require.ErrorIs(t, ci.RemoveImage(ctx, "app:1"), api.ErrImageInUse)
	require.NoError(t, ci.Remove(ctx, box.ID))
	require.NoError(t, f.operator.Remove(ctx, f.create(f.operator, client.Spec{Image: ours.Name}).ID))
	_, err := ci.TagImage(ctx, "app:1", "app:2")
	require.NoError(t, err)
	require.NoError(t, ci.RemoveImage(ctx, "app:1"))
	require.NoError(t, f.operator.RemoveImage(ctx, "bulkhead.invalid/keys/ci/app:2"))
	require.Equal(t, []string{"app:1"}, f.listed(f.operator))
}

func TestAKeysOwnImageComesBeforeTheRegistrys(t *testing.T) {
	f := newImageFixture(t)
	ci, who := f.as(keys.Key{Name: "ci"})
	name := f.publish("app:1")
	_, err := ci.PullImage(t.Context(), name)
	require.NoError(t, err)
	ours := f.build(who, name, 1)
	all, err := ci.Images(t.Context())
	require.NoError(t, err)
	require.Len(t, all, 1)
	require.Equal(t, ours.Digest, all[0].Digest)
	require.Equal(t, ours.Name, f.lookup(f.create(ci, client.Spec{Image: name}).ID).Info().Image)
	_, err = ci.PullImage(t.Context(), name)
	require.ErrorIs(t, err, api.ErrExists)
}

func TestNobodyNamesAnInternalImage(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	ci, who := f.as(keys.Key{Name: "ci", Images: []string{"*"}})
	internal := f.store(image.InternalPrefix+"steps/one:1", 1).Name
	for c, who := range map[*client.Client]caller{ci: who, f.operator: theOperator} {
		require.NotContains(t, f.listed(c), internal)
		for use, err := range f.uses(c, internal) {
			require.ErrorIs(t, err, api.ErrImageName, use)
		}
		f.build(who, "app", 1)
		for _, name := range []string{internal, image.OwnedPrefix("other") + "app"} {
			_, err := c.TagImage(ctx, "app", name)
			require.ErrorIs(t, err, api.ErrImageName)
		}
	}
	_, err := f.operator.ImportImage(ctx, bytes.NewReader(make([]byte, 1024)), internal)
	require.ErrorIs(t, err, api.ErrImageName)
}

func TestAKeysImagesCountInItsQuota(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	defer func(was int) { maxOwnImages = was }(maxOwnImages)
	maxOwnImages = 2
	quota := keys.DefaultQuota
	quota.Disk = 1 << 20
	ci, who := f.as(keys.Key{Name: "ci", Quota: quota})
	first := f.build(who, "app:1", 600<<10)
	tag := func(name string) error {
		_, err := ci.TagImage(ctx, "app:1", name)
		return err
	}
	require.NoError(t, tag("app:2"))
	require.Equal(t, first.Size, f.storedBytes("ci"), "two names of one layer")
	require.ErrorContains(t, tag("app:3"), "3 images of its own")
	require.NoError(t, tag("app:2"), "a name that it has")

	require.NoError(t, ci.RemoveImage(ctx, "app:2"))
	_, release, err := f.reserveImage(ctx, who, "under-way")
	require.NoError(t, err)
	require.ErrorContains(t, tag("app:3"), "3 images of its own")
	release()

	f.build(who, "app:2", 600<<10)
	require.ErrorContains(t, tag("app:2"), "bytes of disk")
	require.NoError(t, ci.RemoveImage(ctx, "app:2"))
	require.NoError(t, tag("app:2"))
}

func TestAKeyTakesOutOnlyWhatItMayUse(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	private := f.publish("private/app:1")
	_, err := f.operator.PullImage(ctx, private)
	require.NoError(t, err)
	other, _ := f.as(keys.Key{Name: "other"})
	for use, err := range f.uses(other, private) {
		require.Contains(t, []int{403, 404}, statusOf(t, err), use)
	}

	granted, _ := f.as(keys.Key{Name: "granted", Images: []string{private}})
	var archive bytes.Buffer
	require.NoError(t, granted.ExportImage(ctx, private, &archive))
	_, err = f.operator.ImportImage(ctx, &archive, "back")
	require.NoError(t, err)
}

func TestAKeyPushesOnlyWhereItIsGranted(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	ci, who := f.as(keys.Key{Name: "ci", Images: []string{"*"}, Pushes: []string{f.registry + "/private/ci/*", f.seed + "/*"}})
	f.build(who, "app", 1)
	push := func(options client.PushOptions) error {
		_, err := ci.PushImage(ctx, "app", options)
		return err
	}
	require.ErrorContains(t, push(client.PushOptions{Destination: f.seed + "/app"}), "not in a registry that the operator allows")
	require.Equal(t, http.StatusForbidden, statusOf(t, push(client.PushOptions{Destination: f.registry + "/private/app"})), "a grant to pull is none to push")
	require.ErrorIs(t, push(client.PushOptions{Destination: f.registry + "/private/ci/app", Username: "u", Password: "wrong"}), api.ErrImageDenied)
	require.ErrorIs(t, push(client.PushOptions{Destination: f.registry + "/private/ci/app", Username: "u"}), api.ErrInvalid)
	require.NoError(t, push(client.PushOptions{Destination: f.registry + "/private/ci/other", Username: "u", Password: "brought"}))
	require.ErrorContains(t, push(client.PushOptions{Destination: f.registry + "/public/app", Username: "u", Password: "brought"}), "may not push")

	reports := 0
	digest, err := ci.PushImage(ctx, "app", client.PushOptions{Destination: f.registry + "/private/ci/app", Progress: func(client.ImageProgress) { reports++ }})
	require.NoError(t, err)
	require.Positive(t, reports)
	back, err := f.operator.PullImage(ctx, f.registry+"/private/ci/app")
	require.NoError(t, err)
	require.Equal(t, digest, back.Digest)
}

func TestACallersExportsAreBounded(t *testing.T) {
	f := newImageFixture(t)
	ci, who := f.as(keys.Key{Name: "ci"})
	f.build(who, "app", 1)
	f.build(theOperator, "app", 1)
	var end func()
	for range maxSends {
		var err error
		_, end, err = f.sendImage(who, "app")
		require.NoError(t, err)
	}
	require.ErrorIs(t, ci.ExportImage(t.Context(), "app", io.Discard), api.ErrLimit)
	require.NoError(t, f.operator.ExportImage(t.Context(), "app", io.Discard))
	end()
	require.NoError(t, ci.ExportImage(t.Context(), "app", io.Discard))
}

func TestAnExportThatFailsLateIsAnError(t *testing.T) {
	f := newImageFixture(t)
	info := f.build(theOperator, "app", 1)
	disk := f.engine.Store().Path("images", "layers", info.DiskID, "disk")
	require.NoError(t, os.Chmod(disk, 0o600))
	require.NoError(t, os.Truncate(disk, 0))
	require.Error(t, f.operator.ExportImage(t.Context(), "app", io.Discard))
	_, err := f.operator.PushImage(t.Context(), "app", client.PushOptions{Destination: f.registry + "/app"})
	require.Equal(t, http.StatusInternalServerError, statusOf(t, err))
}

func TestAnImagePulledWithAKeysCredentialsIsThatKeysAlone(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	private := f.publish("private/app:1")
	ci, who := f.as(keys.Key{Name: "ci"})
	other, _ := f.as(keys.Key{Name: "other"})
	brought := login.Credentials{Username: "u", Password: "brought"}
	_, err := f.pullWith(ctx, who, f.seed+"/private/app:1", brought, nil)
	require.Equal(t, http.StatusForbidden, statusOf(t, err))
	_, err = f.pullWith(ctx, who, private, login.Credentials{}, nil)
	require.ErrorIs(t, err, api.ErrImageDenied)
	stored, err := f.pullWith(ctx, who, private, brought, nil)
	require.NoError(t, err)
	require.Equal(t, []string{stored}, f.listed(f.operator))
	require.Equal(t, []string{private}, f.listed(ci))
	require.Positive(t, f.storedBytes("ci"))
	_, err = other.Create(ctx, client.Spec{Image: private})
	require.ErrorIs(t, err, api.ErrImageNotFound)
}

func TestAnImageThatGoesDuringACreateIsNotPulledWithTheDaemonsCredentials(t *testing.T) {
	f, ctx := newImageFixture(t), t.Context()
	f.build(theOperator, "app", 1)
	spec := api.Spec{Image: f.registry + "/private/app", Memory: 64 << 20, Disk: 16 << 20}
	_, err := f.operator.PushImage(ctx, "app", client.PushOptions{Destination: spec.Image})
	require.NoError(t, err)
	_, err = f.engine.Create(ctx, spec, engine.Extras{NoPull: true})
	require.ErrorIs(t, err, api.ErrImageNotFound)
	_, err = f.engine.Create(ctx, spec, engine.Extras{})
	require.NoError(t, err)
}
