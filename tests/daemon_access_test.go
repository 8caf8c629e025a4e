//go:build host

package tests

import (
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/client"
)

func TestDaemonKeepsKeysApart(t *testing.T) {
	d := serve(t, "--allow=example.com")
	ownerKey, otherKey := d.cli("key", "create", "owner"), d.cli("key", "create", "other")
	owner, other, ctx := d.as(ownerKey), d.as(otherKey), t.Context()
	overheard := servedEvent(t, other, "", "created")
	id, own := servedCreate(t, owner, servedSpec()), servedCreate(t, other, servedSpec())
	require.Equal(t, own, overheard().Sandbox)
	_, err := owner.Snapshot(ctx, id, "thing")
	require.NoError(t, err)
	_, err = owner.CreateVolume(ctx, client.Volume{Name: "thing", Size: 16 * mib})
	require.NoError(t, err)
	token := func(id, key string) string {
		var access struct{ EnvdAccessToken string }
		_, reply := d.request(http.MethodPost, "/v2/sandboxes/"+id+"/connect", "", "X-API-Key", key)
		require.NoError(t, json.Unmarshal([]byte(reply), &access))
		require.NotEmpty(t, access.EnvdAccessToken)
		return access.EnvdAccessToken
	}

	t.Run("on every route of the document", func(t *testing.T) {
		var document struct {
			Paths map[string]map[string]struct{ Tags []string }
		}
		require.NoError(t, json.Unmarshal([]byte(hostFile(t, "../docs/openapi.json")), &document))
		otherToken, tried := token(own, otherKey), 0
		for pattern, methods := range document.Paths {
			for method, operation := range methods {
				body := ""
				if strings.HasSuffix(pattern, "/tag") {
					body = `{"name":"copy"}`
				}
				expect := func(want int, name string, header ...string) {
					path := strings.NewReplacer("{sandboxID}", id, "{name}", name, "{port}", "80").Replace(pattern)
					status, reply := d.request(strings.ToUpper(method), path, body, header...)
					assert.Equal(t, want, status, "%s %s: %s", method, path, reply)
				}
				switch {
				case operation.Tags[0] == "Guest":
					expect(http.StatusBadGateway, "", "E2B-Sandbox-Id", id, "X-API-Key", otherKey)
					expect(http.StatusUnauthorized, "", "E2B-Sandbox-Id", id, "X-Access-Token", otherToken)
					expect(http.StatusUnauthorized, "", "E2B-Sandbox-Id", id)
				case strings.HasSuffix(pattern, "/archive"), strings.HasSuffix(pattern, "/tag"):
					expect(http.StatusNotFound, "thing", "X-API-Key", otherKey)
				case strings.Contains(pattern, "/images/"), strings.HasPrefix(pattern, "/uploads/"):
					expect(http.StatusForbidden, "thing", "X-API-Key", otherKey)
				case strings.Contains(pattern, "{"):
					expect(http.StatusNotFound, "thing", "X-API-Key", otherKey)
					expect(http.StatusNotFound, "owner.thing", "X-API-Key", otherKey)
				default:
					continue
				}
				tried++
			}
		}
		require.Greater(t, tried, 40)
		status, _ := d.request(http.MethodGet, "/", "", "E2B-Sandbox-Id", id, "E2B-Sandbox-Port", "80", "X-API-Key", otherKey)
		require.Equal(t, http.StatusForbidden, status)
	})
	t.Run("in listings and in bodies", func(t *testing.T) {
		for _, path := range []string{"/v2/sandboxes", "/snapshots", "/volumes", "/bulkhead/v1/sandboxes", "/bulkhead/v1/snapshots", "/bulkhead/v1/volumes"} {
			_, mine := d.request(http.MethodGet, path, "", "X-API-Key", ownerKey)
			require.Regexp(t, id+"|thing", mine)
			status, theirs := d.request(http.MethodGet, path, "", "X-API-Key", otherKey)
			require.Equal(t, http.StatusOK, status)
			require.NotRegexp(t, id+"|thing", theirs)
		}
		for _, name := range []string{"thing", "owner.thing"} {
			_, err := other.Create(ctx, client.Spec{Snapshot: name})
			servedRefusal(t, http.StatusNotFound, err)
			_, err = other.Create(ctx, client.Spec{Volumes: []client.Mount{{Volume: name, Path: "/v"}}})
			servedRefusal(t, http.StatusNotFound, err)
			servedRefusal(t, http.StatusNotFound, other.Rollback(ctx, own, name))
		}
		_, err := other.Events(ctx, id)
		servedRefusal(t, http.StatusNotFound, err)
	})
	t.Run("E2B's routes answer as the document says", func(t *testing.T) {
		checked := http.Client{Transport: d.checked(&http.Transport{DisableKeepAlives: true})}
		for _, call := range []string{
			"GET /v2/sandboxes", "GET /sandboxes/ID", "GET /sandboxes/ID/metrics", "POST /v2/sandboxes/ID/connect", "POST /sandboxes/ID/fork",
			"GET /snapshots", "GET /volumes", "GET /volumes/thing", "GET /bulkhead/v1/sandboxes/ID/policy", "POST /process.Process/List",
			"POST /filesystem.Filesystem/Stat", "POST /filesystem.Filesystem/ListDir",
		} {
			method, path, _ := strings.Cut(strings.ReplaceAll(call, "ID", id), " ")
			request, err := http.NewRequestWithContext(ctx, method, d.url+path, nil)
			require.NoError(t, err)
			request.Header = http.Header{"X-Api-Key": {ownerKey}, "E2b-Sandbox-Id": {id}, "Content-Type": {"application/json"}}
			response, err := checked.Do(request)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			require.Less(t, response.StatusCode, 300, call)
		}
	})
	t.Run("a token opens one sandbox, while its key lasts", func(t *testing.T) {
		boxes, err := owner.Sandboxes(ctx)
		require.NoError(t, err)
		require.Len(t, boxes, 2)
		parent := token(id, ownerKey)
		health := func(id, token string) int {
			status, _ := d.request(http.MethodGet, "/health", "", "E2B-Sandbox-Id", id, "X-Access-Token", token)
			return status
		}
		require.Equal(t, http.StatusNoContent, health(id, parent))
		require.Equal(t, http.StatusUnauthorized, health(boxes[1].ID, parent))
		require.Equal(t, http.StatusUnauthorized, health(id, boxes[0].PortToken))
		d.cli("key", "rm", "owner")
		require.Equal(t, http.StatusUnauthorized, health(id, parent))
	})
}

func TestDaemonCreatesInParallelWithinItsLimits(t *testing.T) {
	const room = 32
	d, ctx := serve(t, "--max-sandboxes=32"), t.Context()
	// createAll returns the distinct IDs, and the statuses of the failures.
	createAll := func(c *client.Client, n int, spec client.Spec) (ids map[string]bool, failures []int) {
		var mu sync.Mutex
		var all sync.WaitGroup
		ids = map[string]bool{}
		for range n {
			all.Go(func() {
				box, err := c.Create(ctx, spec)
				mu.Lock()
				defer mu.Unlock()
				var failure *client.Error
				if err == nil {
					ids[box.ID] = true
				} else if assert.ErrorAs(t, err, &failure) {
					failures = append(failures, failure.Status)
				}
			})
		}
		all.Wait()
		return ids, failures
	}

	small := d.as(d.cli("key", "create", "small", "--sandboxes=2", "--snapshots=1"))
	ids, failures := createAll(small, 4, client.Spec{IdempotencyKey: "once", Policy: &client.Policy{}})
	require.Len(t, ids, 1)
	require.Empty(t, failures)
	ids, failures = createAll(small, 3, servedSpec())
	require.Len(t, ids, 1)
	require.Equal(t, []int{http.StatusTooManyRequests, http.StatusTooManyRequests}, failures)
	for id := range ids {
		_, err := small.Fork(ctx, id, 1)
		servedRefusal(t, http.StatusTooManyRequests, err)
		_, err = small.Snapshot(ctx, id, "")
		require.NoError(t, err)
		_, err = small.Snapshot(ctx, id, "")
		servedRefusal(t, http.StatusTooManyRequests, err)
	}
	d.removeAll()

	stored := servedCreate(t, d.operator, servedSpec())
	require.NoError(t, d.operator.Suspend(ctx, stored))
	ids, failures = createAll(d.operator, room, servedSpec())
	require.Empty(t, failures)
	require.Len(t, ids, room)
	_, err := d.operator.Create(ctx, servedSpec())
	servedRefusal(t, http.StatusServiceUnavailable, err)
	servedRefusal(t, http.StatusServiceUnavailable, d.operator.Resume(ctx, stored))
	for id := range ids {
		require.Equal(t, id+"\n", servedRead(t, d.operator, id, "/proc/sys/kernel/hostname"))
		require.NoError(t, d.operator.Remove(ctx, id))
	}
	require.NoError(t, d.operator.Resume(ctx, stored))
}
