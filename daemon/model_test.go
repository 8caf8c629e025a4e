package daemon

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

const modelQuota, modelCapacity = 3, 5

// tenantModel is one key's view, and what it should be.
type tenantModel struct {
	f     *fixture
	name  string
	key   string
	c     *client.Client
	boxes map[string]client.Sandbox
	taken map[string]int
}

// learn takes note of the sandboxes that a call has made. It was refused exactly if they would
// not have fitted, unless a fault struck.
func (m *tenantModel) learn(t *testing.T, n int, made []client.Sandbox, err error) {
	failure, refused := errors.AsType[*client.Error](err)
	require.Equal(t, len(m.boxes)+n > modelQuota, refused && failure.Reason == reasonQuota, "%v", err)
	if err != nil {
		return
	}
	require.Len(t, made, n)
	for _, box := range made {
		m.boxes[box.ID] = box
	}
}

// step makes one request. Any may fail, for a fault or a full host, but none may do more than that.
func (m *tenantModel) step(t *testing.T, stranger *tenantModel) {
	ctx, ids := t.Context(), slices.Collect(maps.Keys(m.boxes))
	steps := map[string]func() error{"create": func() error {
		box, err := m.c.Create(ctx, client.Spec{Timeout: time.Hour, Policy: &client.Policy{}, AutoResume: rand.N(2) == 0})
		m.learn(t, 1, []client.Sandbox{box}, err)
		return err
	}}
	if len(ids) > 0 {
		id := ids[rand.N(len(ids))]
		maps.Copy(steps, m.stepsOn(t, id))
		steps["trespass"] = func() error {
			require.ErrorIs(t, stranger.c.Remove(ctx, id), api.ErrNotFound)
			status, _ := m.f.call(stranger.key, "GET /", "", headerSandbox, id, headerPort, "80")
			require.Equal(t, http.StatusForbidden, status)
			return nil
		}
	}
	name := slices.Sorted(maps.Keys(steps))[rand.N(len(steps))]
	if steps[name]() == nil {
		m.taken[name]++
	}
}

func (m *tenantModel) stepsOn(t *testing.T, id string) map[string]func() error {
	ctx := t.Context()
	return map[string]func() error{
		"suspend": func() error { return m.c.Suspend(ctx, id) },
		"resume":  func() error { return m.c.Resume(ctx, id) },
		"restart": func() error { return m.c.Restart(ctx, id) },
		"fork": func() error {
			n := 1 + rand.N(2)
			forks, err := m.c.Fork(ctx, id, n)
			m.learn(t, n, forks, err)
			return err
		},
		"remove": func() error {
			delete(m.boxes, id)
			require.NoError(t, m.c.Remove(ctx, id))
			return nil
		},
		"expire": func() error {
			status, reply := m.f.call(m.key, "POST /sandboxes/"+id+"/timeout", `{"timeout":0}`)
			if status != http.StatusNoContent {
				return errors.New(reply)
			}
			// The deadline of one that was suspended on purpose starts with its resume.
			if box, err := m.c.Sandbox(ctx, id); err == nil && box.Deadline.IsZero() && m.c.Resume(ctx, id) != nil {
				_ = m.c.Remove(ctx, id) // it may have expired after all
			}
			delete(m.boxes, id)
			m.f.await("its removal", func() bool { return m.f.lookup(id) == nil })
			return nil
		},
		"run": func() error {
			var out strings.Builder
			err := m.c.Run(ctx, id, client.Command{Args: []string{"get"}, Stdout: &out})
			require.True(t, err != nil || strings.Contains(out.String(), id), &out)
			return err
		},
		"visit": func() error {
			status, reply := m.f.visit(id, m.boxes[id].PortToken)
			require.NotContains(t, []int{http.StatusUnauthorized, http.StatusNotFound}, status, reply)
			if status != http.StatusOK {
				return errors.New(reply)
			}
			require.True(t, strings.HasPrefix(reply, id), reply)
			require.NotContains(t, reply, m.boxes[id].PortToken)
			return nil
		},
	}
}

func (m *tenantModel) check(t *testing.T) {
	listed, err := m.c.Sandboxes(t.Context())
	require.NoError(t, err)
	require.Len(t, listed, len(m.boxes))
	for _, box := range listed {
		require.Equal(t, []string{m.name, m.boxes[box.ID].PortToken}, []string{box.Owner, box.PortToken})
	}
}

func TestTenantsKeepTheirSandboxesAndQuotasThroughFaultsAndRestarts(t *testing.T) {
	f := newFixture(t, func(c *Config) {
		c.Engine.MaxSandboxes, c.Engine.Idle, c.Engine.Spares = modelCapacity, 100*time.Millisecond, 1
	})
	quota := keys.DefaultQuota
	quota.Sandboxes, quota.Rate = modelQuota, 100_000
	tenants := make([]*tenantModel, 3)
	for i := range tenants {
		name := fmt.Sprint("team", i)
		tenants[i] = &tenantModel{f: f, name: name, key: f.key(name, quota), boxes: map[string]client.Sandbox{}, taken: map[string]int{}}
	}
	for round := range 7 {
		f.host.Inject(func(string) fake.Fault {
			if rand.N(30) == 0 {
				return 1 + rand.N[fake.Fault](2)
			}
			return fake.None
		})
		var all sync.WaitGroup
		for _, m := range tenants {
			var err error
			m.c, err = client.New(client.Config{Address: f.url, Key: m.key})
			require.NoError(t, err)
		}
		for i, m := range tenants {
			all.Go(func() {
				t.Run(fmt.Sprint(round, "/", m.name), func(t *testing.T) {
					for range 100 {
						m.check(t)
						m.step(t, tenants[(i+1)%len(tenants)])
					}
				})
			})
		}
		all.Wait()
		require.False(t, t.Failed())
		require.Empty(t, f.claims)
		f.host.Inject(nil)
		f.restart()
		require.LessOrEqual(t, len(f.host.VMMs()), modelCapacity+1)
	}
	for _, m := range tenants {
		assert.Len(t, m.taken, 10, "some call never worked: %v", m.taken)
	}
}

func TestParallelCreatesMeetAQuotaExactly(t *testing.T) {
	f := newFixture(t)
	quota := keys.DefaultQuota
	quota.Sandboxes = 5
	c := f.client(f.url, f.key("team", quota))
	var all sync.WaitGroup
	for i := range 40 {
		all.Go(func() {
			_, err := c.Create(t.Context(), client.Spec{IdempotencyKey: strconv.Itoa(i / 2)})
			assert.True(t, err == nil || errors.Is(err, api.ErrLimit), "%v", err)
		})
	}
	all.Wait()
	once := map[string]bool{}
	for _, b := range f.all() {
		once[b.first.Once] = true
	}
	assert.Equal(t, []int{5, 5}, []int{len(f.all()), len(once)})
}
