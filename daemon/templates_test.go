package daemon

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

const templateImage = "registry.example.com/app:1"

// templateFixture has an image that the operator and the keys of templateKey may use.
func templateFixture(t *testing.T) (f *fixture, operator *client.Client) {
	f = newFixture(t, func(c *Config) { c.Registries = []string{"registry.example.com"} })
	operator = f.client(f.socket, "")
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	require.NoError(t, w.WriteHeader(&tar.Header{Name: "file", Mode: 0o644}))
	require.NoError(t, w.Close())
	_, err := f.engine.ImportStream(t.Context(), &archive, templateImage)
	require.NoError(t, err)
	return f, operator
}

func (f *fixture) templateKey(name string, quota keys.Quota) (string, *client.Client) {
	secret, err := f.keys.Create(name, quota, templateImage)
	require.NoError(f.t, err)
	return secret, f.client(f.url, secret)
}

func (f *fixture) makeTemplate(c *client.Client, t client.Template) error {
	t.Image, t.Memory, t.Disk = templateImage, fake.Spec().Memory, fake.Spec().Disk
	_, err := c.CreateTemplate(f.t.Context(), t)
	return err
}

// valueFrom returns what the ready command of a template has set.
func (f *fixture) valueFrom(c *client.Client, template string) string {
	f.t.Helper()
	var out strings.Builder
	box := f.create(c, client.Spec{Snapshot: template})
	require.NoError(f.t, c.Run(f.t.Context(), box.ID, client.Command{Args: []string{"get"}, Stdout: &out}))
	require.NoError(f.t, c.Remove(f.t.Context(), box.ID))
	value, _, _ := strings.Cut(out.String(), "\n")
	return value
}

func (f *fixture) templateNames(c *client.Client) []string {
	all, err := c.Templates(f.t.Context())
	require.NoError(f.t, err)
	return convert(all, func(t client.Template) string { return t.Name })
}

func callFor[T any](f *fixture, key, line, body string, want int) (reply T) {
	f.t.Helper()
	status, text := f.call(key, line, body)
	require.Equal(f.t, want, status, text)
	if text != "" {
		require.NoError(f.t, json.Unmarshal([]byte(text), &reply))
	}
	return reply
}

func TestAKeyHasItsOwnTemplatesAndThePublicOnes(t *testing.T) {
	f, operator := templateFixture(t)
	_, ci := f.templateKey("ci", keys.DefaultQuota)
	otherKey, other := f.templateKey("other", keys.DefaultQuota)
	require.NoError(t, f.makeTemplate(operator, client.Template{Name: "web", Ready: "set shared", Public: true}))
	require.NoError(t, f.makeTemplate(operator, client.Template{Name: "web:draft", Ready: "set draft"}))
	require.NoError(t, f.makeTemplate(operator, client.Template{Name: "private"}))
	require.NoError(t, f.makeTemplate(ci, client.Template{Name: "web", Ready: "set own"}))
	require.ErrorIs(t, f.makeTemplate(ci, client.Template{Name: "open", Public: true}), api.ErrInvalid)

	assert.Equal(t, "own shared own", f.valueFrom(ci, "web")+" "+f.valueFrom(other, "web")+" "+f.valueFrom(operator, "ci.web"))
	assert.Equal(t, []string{"web"}, f.templateNames(other))
	assert.Equal(t, []string{"ci.web", "private", "web", "web:draft"}, f.templateNames(operator))
	for _, name := range []string{"private", "web:draft", "ci.web", "ci/web"} {
		_, err := other.Create(t.Context(), client.Spec{Snapshot: name})
		require.ErrorIs(t, err, api.ErrNotFound, name)
		callFor[any](f, otherKey, "DELETE "+own+"/templates/"+url.PathEscape(name), "", http.StatusNotFound)
		callFor[any](f, otherKey, "GET /templates/aliases/"+url.PathEscape(name), "", http.StatusNotFound)
	}
	for _, name := range []string{"private", "ci.web"} {
		callFor[any](f, otherKey, "GET /templates/"+name, "", http.StatusNotFound)
	}
	assert.Len(t, callFor[[]e2bTag](f, otherKey, "GET /templates/web/tags", "", http.StatusOK), 1)
	require.ErrorIs(t, other.RemoveTemplate(t.Context(), "web"), api.ErrNotFound)
	callFor[any](f, otherKey, "POST /templates/tags", `{"target":"web","tags":["mine"]}`, http.StatusNotFound)

	snapshots, err := operator.Snapshots(t.Context())
	require.NoError(t, err)
	assert.Empty(t, snapshots)
}

func TestTemplatesAreWithinTheQuotaAndTheCeiling(t *testing.T) {
	f, _ := templateFixture(t)
	quota := keys.DefaultQuota
	quota.Sandboxes = 1
	_, ci := f.templateKey("ci", quota)
	wide := client.Template{Name: "web", Ready: "set warm", Policy: &api.Policy{Allow: []api.Rule{{Host: "example.org"}}}}
	assert.Equal(t, http.StatusForbidden, statusOf(t, f.makeTemplate(ci, wide)))
	_, err := f.client(f.url, f.key("ungranted", quota)).CreateTemplate(t.Context(), client.Template{Name: "web", Image: "elsewhere.example.com/app"})
	assert.Equal(t, http.StatusForbidden, statusOf(t, err))

	box := f.create(ci, client.Spec{})
	require.ErrorIs(t, f.makeTemplate(ci, client.Template{Name: "web", Ready: "set warm"}), api.ErrLimit)
	require.NoError(t, ci.Remove(t.Context(), box.ID))
	stored := func() int64 {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.tenant("ci").storedBytes
	}
	before := stored()
	require.NoError(t, f.makeTemplate(ci, client.Template{Name: "web", Ready: "set warm"}))
	assert.Greater(t, stored(), before)
	require.NoError(t, ci.RemoveTemplate(t.Context(), "web"))
	assert.Equal(t, before, stored())

	// A snapshot that is made again has only what the ceiling allows by then.
	spec := fake.Spec()
	spec.Policy = &api.Policy{Allow: []api.Rule{{Host: "example.org"}, {Host: "api.example.com"}}}
	release, err := f.admitTemplate(t.Context(), "ci", &spec)
	require.NoError(t, err)
	release()
	assert.Equal(t, []api.Rule{{Host: "api.example.com"}}, spec.Policy.Allow)
}

func TestWarmingMakesSnapshotsForANewKernel(t *testing.T) {
	f, operator := templateFixture(t)
	_, ci := f.templateKey("ci", keys.DefaultQuota)
	for _, c := range []*client.Client{operator, ci} {
		require.NoError(t, f.makeTemplate(c, client.Template{Name: "web", Ready: "set warm"}))
	}
	before := f.storedSnapshots()
	kernel := filepath.Join(f.config.Engine.AssetsDir, "vmlinux")
	require.NoError(t, os.WriteFile(kernel+".new", make([]byte, 8192), 0o644))
	require.NoError(t, os.Rename(kernel+".new", kernel))
	f.restart()
	f.warmTemplates()

	after := f.storedSnapshots()
	require.Len(t, after, 2)
	for _, s := range after {
		assert.NotContains(t, []string{before[0].Name, before[1].Name}, s.Name)
	}
	assert.Equal(t, "warm", f.valueFrom(f.client(f.socket, ""), "web"))
	assert.Equal(t, after, f.storedSnapshots())
}

func TestE2BTagsAndAliases(t *testing.T) {
	f, _ := templateFixture(t)
	key, ci := f.templateKey("ci", keys.DefaultQuota)
	require.NoError(t, f.makeTemplate(ci, client.Template{Name: "web:v1", Ready: "set one"}))
	require.NoError(t, f.makeTemplate(ci, client.Template{Name: "web", Ready: "set two"}))
	tagged := callFor[e2bTagged](f, key, "POST /templates/tags", `{"target":"web:v1","tags":["Stable","default"]}`, http.StatusCreated)
	assert.Equal(t, []string{"default", "stable"}, tagged.Tags)
	assert.Equal(t, "one", f.valueFrom(ci, "web"))
	builds := callFor[[]e2bBuild](f, key, "GET /templates/web/builds?tags=stable,other&statuses=ready", "", http.StatusOK)
	require.Len(t, builds, 1)
	assert.Equal(t, []string{"default", "stable", "v1"}, builds[0].Tags)
	assert.Equal(t, tagged.BuildID, callFor[e2bTemplateDetail](f, key, "GET /v2/templates/web", "", http.StatusOK).Default.BuildID)
	assert.Equal(t, 2, callFor[[]e2bTemplate](f, key, "GET /v2/templates", "", http.StatusOK)[0].BuildCount)
	created := callFor[e2bAccess](f, key, "POST /sandboxes", `{"templateID":"web:stable"}`, http.StatusCreated)
	assert.Equal(t, fake.Spec().Memory>>20, created.MemoryMB)

	for line, want := range map[string]int{
		"GET /templates/aliases/web": http.StatusOK, "GET /templates/aliases/base": http.StatusOK, "GET /templates/aliases/web:v1": http.StatusOK,
		"GET /templates/aliases/none": http.StatusNotFound, "GET /templates/web/unknown": http.StatusNotImplemented,
	} {
		callFor[any](f, key, line, "", want)
	}
	callFor[any](f, key, "POST /templates/tags", `{"target":"web","tags":[":bad"]}`, http.StatusBadRequest)
	callFor[any](f, key, "PATCH /v2/templates/web", `{"public":true}`, http.StatusForbidden)
	callFor[any](f, key, "DELETE /templates/tags", `{"name":"web","tags":["v1","stable"]}`, http.StatusNoContent)
	assert.Len(t, callFor[[]e2bTag](f, key, "GET /templates/web/tags", "", http.StatusOK), 1)
	callFor[any](f, key, "DELETE /templates/web", "", http.StatusNoContent)
	callFor[any](f, key, "DELETE /templates/web", "", http.StatusNotFound)
}

func TestAFailedE2BBuildSaysWhy(t *testing.T) {
	f, _ := templateFixture(t)
	key, _ := f.templateKey("ci", keys.DefaultQuota)
	ticket := callFor[e2bBuildTicket](f, key, "POST /v3/templates", `{"name":"Web:v1","tags":["a"]}`, http.StatusAccepted)
	assert.Equal(t, []string{"a", "v1"}, ticket.Tags)
	build := "/templates/web/builds/" + ticket.BuildID
	for _, body := range []string{`{}`, `{"fromImage":"a","steps":[{"type":"VOLUME"}]}`, `{"fromImage":"a","fromImageRegistry":{"type":"aws"}}`} {
		callFor[any](f, key, "POST /v2"+build, body, http.StatusBadRequest)
	}
	callFor[any](f, f.key("other", keys.DefaultQuota), "POST /v2"+build, `{"fromImage":"a"}`, http.StatusNotFound)
	callFor[any](f, key, "POST /v2"+build, `{"fromImage":"elsewhere.example.com/app"}`, http.StatusAccepted)

	var status e2bBuildStatus
	f.await("the build's end", func() bool {
		status = callFor[e2bBuildStatus](f, key, "GET "+build+"/status", "", http.StatusOK)
		return status.Reason != nil
	})
	assert.Equal(t, "base", status.Reason.Step)
	assert.Contains(t, status.Reason.Message, "not in a registry that the operator allows")
	require.Len(t, status.Entries, 2)
	assert.Equal(t, status.Entries[1:], callFor[e2bBuildStatus](f, key, "GET "+build+"/status?logsOffset=1", "", http.StatusOK).Entries)
	assert.Empty(t, callFor[e2bBuildStatus](f, key, "GET "+build+"/status?logsOffset=1&level=error", "", http.StatusOK).Entries)
	assert.Equal(t, status.Entries[1:], callFor[e2bBuildLog](f, key, "GET "+build+"/logs?direction=backward&limit=1", "", http.StatusOK).Entries)
	callFor[any](f, key, "POST /v2"+build, `{"fromImage":"a"}`, http.StatusConflict)
	callFor[any](f, key, "GET /templates/aliases/web", "", http.StatusNotFound)
}

func TestAnUploadLinkOpensOneFileOfOneKey(t *testing.T) {
	f := newFixture(t)
	quota := keys.DefaultQuota
	quota.Disk = 10_000
	files := strings.Repeat("x", 6000)
	key, other := f.key("ci", quota), f.key("other", quota)
	ask := func(key, hash string) (present bool, link string) {
		callFor[any](f, key, "POST /v3/templates", `{"name":"web"}`, http.StatusAccepted)
		reply := callFor[e2bUploadLink](f, key, "GET /templates/web/files/"+hash, "", http.StatusCreated)
		return reply.Present, "PUT " + reply.URL
	}
	present, link := ask(key, "abc")
	assert.False(t, present)
	who, err := f.known(f.keys.Get("ci"))
	require.NoError(t, err)
	past := strconv.FormatInt(time.Now().Unix()-1, 10)
	for _, forged := range []string{
		strings.Replace(link, "/abc", "/abd", 1), strings.Replace(link, "key=ci", "key=other", 1), strings.Replace(link, "key=ci", "key=", 1),
		strings.Replace(link, "expires=", "expires=1", 1), "PUT /uploads/abc",
		"PUT /uploads/abc?key=ci&expires=" + past + "&signature=" + f.uploads.sign(who, "abc", past),
	} {
		callFor[any](f, "", forged, "files", http.StatusForbidden)
	}
	callFor[any](f, key, "GET /templates/web/files/..%2Fother.files", "", http.StatusBadRequest)

	callFor[any](f, "", link, files, http.StatusOK)
	present, _ = ask(key, "abc")
	assert.True(t, present)
	present, _ = ask(other, "abc")
	assert.False(t, present)
	_, second := ask(key, "def")
	callFor[any](f, "", second, files, http.StatusTooManyRequests)
	for requests, status := 0, http.StatusAccepted; status != http.StatusTooManyRequests; requests++ {
		require.Less(t, requests, 100, "records do not count in the quota")
		status, _ = f.call(key, "POST /v3/templates", `{"name":"web"}`)
	}

	path, err := f.uploads.use("ci", "abc")
	require.NoError(t, err)
	require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-uploadLife-time.Minute)))
	f.uploads.prune(false)
	assert.NoFileExists(t, path)
	require.NoError(t, f.keys.Remove("ci"))
	f.key("ci", quota)
	callFor[any](f, "", link, "1", http.StatusForbidden)
}
