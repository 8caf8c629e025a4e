package engine

import (
	"io"
	"log"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
)

// imageEngine returns an Engine that has its image store and needs no KVM.
func imageEngine(t *testing.T, limits api.ImageLimits) *Engine {
	return newRig(t, func(c *setup.Config) { c.ImageLimits = limits }).Engine
}

func TestAnImageIsPulledOnFirstUseOnly(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	require.NoError(t, os.WriteFile(os.Getenv("DOCKER_CONFIG")+"/config.json", []byte("{}"), 0o600))
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	ref, err := name.NewTag(server.Listener.Addr().String() + "/app:1")
	require.NoError(t, err)
	source, err := random.Image(100, 2)
	require.NoError(t, err)
	source, err = mutate.Config(source, v1.Config{
		Env: []string{"A=1"}, User: "app", WorkingDir: "/srv", Entrypoint: []string{"app"}, Cmd: []string{"serve"},
	})
	require.NoError(t, err)
	require.NoError(t, remote.Write(ref, source))
	digest, err := source.Digest()
	require.NoError(t, err)

	e := imageEngine(t, api.ImageLimits{})
	var last api.ImageProgress
	img, err := e.AcquireImage(t.Context(), ref.String(), func(p api.ImageProgress) { last = p })
	require.NoError(t, err)
	require.Equal(t, 2, last.Layer)
	require.NoError(t, img.Close())
	_, err = e.AcquireImage(t.Context(), ref.RegistryStr()+"/app:2", nil)
	require.ErrorIs(t, err, api.ErrImageNotFound)

	server.Close()
	img, err = e.AcquireImage(t.Context(), ref.String(), nil)
	require.NoError(t, err)
	infos, err := e.Images()
	require.NoError(t, err)
	require.Equal(t, []api.ImageInfo{{
		Name: ref.String(), Digest: digest.String(), Size: img.Size, Added: img.Added,
		Env: []string{"A=1"}, User: "app", WorkDir: "/srv", Entrypoint: []string{"app"}, Cmd: []string{"serve"},
	}}, infos)
	require.ErrorIs(t, e.RemoveImage(ref.String()), api.ErrImageInUse)
	require.NoError(t, img.Close())
	require.NoError(t, e.RemoveImage(ref.String()))
}

func TestImageLimitsApply(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/file", make([]byte, 5000), 0o644))
	for limits, want := range map[api.ImageLimits]error{
		{}:                    nil,
		{Size: -1, Ratio: -1}: nil,
		{Size: 4096}:          api.ErrImageLimit,
		{Entries: 1}:          api.ErrImageLimit,
		{Metadata: 1}:         api.ErrImageLimit,
	} {
		_, err := imageEngine(t, limits).ImportImage(t.Context(), dir, "app", nil)
		require.ErrorIs(t, err, want, "%+v", limits)
	}
}

func TestABadMirrorIsRefusedAtOpen(t *testing.T) {
	_, err := Open(Options{Config: setup.Config{StateDir: t.TempDir(), RegistryMirrors: []string{"http://mirror.example.com"}}})
	require.ErrorIs(t, err, api.ErrInvalid)
}
