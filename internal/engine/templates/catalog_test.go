package templates

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

// rig is a catalog on a fake host, with the image "app".
type rig struct {
	*Catalog
	t    *testing.T
	host *fake.Host
	// taken counts the snapshots that have been begun.
	taken atomic.Int64
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, host: fake.New(t)}
	e, err := engine.Open(engine.Options{Config: r.host.Config(), Jails: r.host, Network: r.host, LiveRoot: r.host.LiveRoot()})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, e.Close()) })
	r.Catalog = &Catalog{Engine: e, Admit: func(context.Context, string, *api.Spec) (func(), error) {
		r.taken.Add(1)
		return func() {}, nil
	}}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	require.NoError(t, w.WriteHeader(&tar.Header{Name: "file", Mode: 0o644}))
	require.NoError(t, w.Close())
	_, err = e.ImportStream(t.Context(), &archive, "app")
	require.NoError(t, err)
	return r
}

func small(name, start, ready string) api.Template {
	return api.Template{Name: name, Image: "app", Memory: fake.Spec().Memory, Disk: fake.Spec().Disk, Start: start, Ready: ready}
}

func (r *rig) create(t api.Template) {
	r.t.Helper()
	_, err := r.Create(r.t.Context(), "", t, "app")
	require.NoError(r.t, err)
}

func (r *rig) start(name string, spec api.Spec) *engine.Sandbox {
	r.t.Helper()
	found, err := r.Find("", name)
	require.NoError(r.t, err)
	box, err := r.Start(r.t.Context(), found, spec, engine.Extras{})
	require.NoError(r.t, err)
	return box
}

// value returns what the guest's "set" was last given.
func (r *rig) value(box *engine.Sandbox) string {
	r.t.Helper()
	call, err := box.Start(r.t.Context(), protocol.Command{Args: []protocol.Text{"get"}})
	require.NoError(r.t, err)
	defer call.Close()
	var out strings.Builder
	_, err = engine.Follow(r.t.Context(), call, &out, nil)
	require.NoError(r.t, err)
	value, _, _ := strings.Cut(out.String(), "\n")
	return value
}

// stored counts the templates' images and snapshots.
func (r *rig) stored() (images, snapshots int) {
	r.t.Helper()
	all, err := r.Engine.ImageStore().ListPrefix(image.InternalPrefix + "templates/")
	require.NoError(r.t, err)
	names, err := r.store().List(store.Snapshots)
	require.NoError(r.t, err)
	return len(all), len(names)
}

func (r *rig) assertStored(images, snapshots int) {
	r.t.Helper()
	gotImages, gotSnapshots := r.stored()
	assert.Equal(r.t, [2]int{images, snapshots}, [2]int{gotImages, gotSnapshots}, "images and snapshots")
}

func TestCreatesAreCopiesOfTheReadyGuest(t *testing.T) {
	r := newRig(t)
	template := small("Web", "sleep", "set warm")
	template.Policy = &api.Policy{Allow: []api.Rule{{Host: "example.com"}}}
	r.create(template)
	require.NoError(t, r.Engine.RemoveImage("app"))
	for range 2 {
		box := r.start("WEB:default", api.Spec{})
		assert.Equal(t, "warm", r.value(box))
		assert.Equal(t, 1, r.host.VMM(box.Info().PID).Sleeping())
		assert.Empty(t, box.Policy().Allow, "the start command's policy is its own")
	}
	assert.EqualValues(t, 1, r.taken.Load())
}

func TestACreateOfAnotherSizeRunsTheCommandsItself(t *testing.T) {
	r := newRig(t)
	r.create(small("web", "sleep", "set warm"))
	box := r.start("web", api.Spec{Memory: 96 << 20})
	assert.EqualValues(t, 96<<20, box.Info().Memory)
	assert.Equal(t, "warm", r.value(box))
	assert.Equal(t, 1, r.host.VMM(box.Info().PID).Sleeping())
	assert.Nil(t, box.Policy())
	assert.EqualValues(t, 1, r.taken.Load())
}

func TestATemplateWithNoCommandsHasNoSnapshot(t *testing.T) {
	r := newRig(t)
	r.create(small("plain", "", ""))
	assert.Equal(t, fake.Spec().Memory, r.start("plain", api.Spec{}).Info().Memory)
	r.assertStored(1, 0)
}

func TestTheSnapshotIsMadeAgainOnceForANewKernel(t *testing.T) {
	r := newRig(t)
	r.create(small("web", "", "set warm"))
	before := r.start("web", api.Spec{}).Info().Snapshot
	kernel := filepath.Join(r.host.Config().AssetsDir, assets.Kernel)
	require.NoError(t, os.WriteFile(kernel+".new", make([]byte, 8192), 0o644))
	require.NoError(t, os.Rename(kernel+".new", kernel))

	var creates sync.WaitGroup
	for range 8 {
		creates.Go(func() {
			box := r.start("web", api.Spec{})
			assert.NotEqual(t, before, box.Info().Snapshot)
			assert.Equal(t, "warm", r.value(box))
		})
	}
	creates.Wait()
	assert.EqualValues(t, 2, r.taken.Load())
	r.assertStored(1, 1)
}

func TestADamagedSnapshotIsMadeAgain(t *testing.T) {
	r := newRig(t)
	r.create(small("web", "", "set warm"))
	found, err := r.Find("", "web")
	require.NoError(t, err)
	name, err := r.snapshotName(found.Build)
	require.NoError(t, err)
	require.NoError(t, os.Remove(r.store().Path(string(store.Snapshots), name, "state")))
	assert.Equal(t, "warm", r.value(r.start("web", api.Spec{})))
}

func TestAFailedBuildLeavesTheOldOne(t *testing.T) {
	r := newRig(t)
	r.create(small("web", "", "set old"))
	for _, name := range []string{"web", "new"} {
		_, err := r.Create(t.Context(), "", small(name, "exit 3", "exit 1"), "app")
		require.ErrorIs(t, err, api.ErrInvalid)
		assert.ErrorContains(t, err, "start command: exit status 3")
	}
	assert.Equal(t, "old", r.value(r.start("web", api.Spec{})))
	names, err := r.Names()
	require.NoError(t, err)
	assert.Equal(t, []Name{{Name: "web"}}, names)
	r.assertStored(1, 1)
}

func TestTheReadyCommandIsRepeatedUntilItsContextEnds(t *testing.T) {
	r := newRig(t)
	r.create(small("first", "", "exit 0")) // so that the boot cache's own commands are not counted
	ctx, cancel := context.WithCancel(t.Context())
	var tries atomic.Int64
	r.host.Inject(func(step string) (fault fake.Fault) {
		if step == "agent."+string(protocol.OpStart) && tries.Add(1) == 3 {
			cancel()
		}
		return fault
	})
	_, err := r.Create(ctx, "", small("web", "", "exit 1"), "app")
	require.ErrorIs(t, err, context.Canceled)
	assert.EqualValues(t, 3, tries.Load())
	assert.Empty(t, r.Engine.Handles())
}

func TestTagsKeepBuildsAndTheRestAreDropped(t *testing.T) {
	r := newRig(t)
	name := Name{Name: "web"}
	r.create(small("web", "", "set first"))
	_, err := r.Assign(name, "", []string{"stable"})
	require.NoError(t, err)
	for i := range keptUntagged + 3 {
		r.create(small("web", "", fmt.Sprint("set ", i)))
	}
	r.assertStored(keptUntagged+2, 2)
	assert.Equal(t, "first", r.value(r.start("web:stable", api.Spec{})))
	assert.Equal(t, fmt.Sprint(keptUntagged+2), r.value(r.start("web", api.Spec{})))

	record, err := r.Read(name)
	require.NoError(t, err)
	assert.Equal(t, "2", r.value(r.start("web:"+record.Builds[1].ID, api.Spec{})), "an untagged build goes by its ID")
	require.ErrorIs(t, r.Untag(name, []string{"stable", "absent"}), api.ErrNotFound)
	require.NoError(t, r.RemoveNamed("", "web:stable"))
	_, err = r.Find("", "web:stable")
	require.ErrorIs(t, err, api.ErrNotFound)
}

func TestAnEarlierBuildThatEndsLaterTakesNoTag(t *testing.T) {
	r := newRig(t)
	name := Name{Name: "web"}
	slow, err := r.Request(name, nil, Recipe{})
	require.NoError(t, err)
	job, err := r.Begin(name, slow.ID)
	require.NoError(t, err)
	r.create(small("web", "", "set later"))
	require.ErrorIs(t, r.Remove(name), api.ErrInUse)
	_, err = r.Begin(name, slow.ID)
	require.ErrorIs(t, err, api.ErrState)
	_, err = job.Finish()
	require.NoError(t, err)
	assert.Equal(t, "later", r.value(r.start("web", api.Spec{})))
}

func TestRemovalFreesAllAndLeavesSandboxesRunning(t *testing.T) {
	for name, damage := range map[string]bool{"whole": false, "damaged": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.create(small("web", "", "set warm"))
			require.NoError(t, r.Engine.RemoveImage("app"))
			copied, booted := r.start("web", api.Spec{}), r.start("web", api.Spec{Cold: true})
			if damage {
				require.NoError(t, os.WriteFile(r.path(Name{Name: "web"}, recordFile), []byte("{"), 0o600))
				_, err := r.Find("", "web")
				require.ErrorIs(t, err, api.ErrCorrupt)
			}
			require.NoError(t, r.RemoveNamed("", "web"))
			r.assertStored(0, 0)
			assert.NoDirExists(t, r.path(Name{Name: "web"}))
			assert.Equal(t, "warm warm", r.value(copied)+" "+r.value(booted))
			require.ErrorIs(t, r.RemoveNamed("", "web"), api.ErrNotFound)
		})
	}
}

func TestABuildWhoseProcessDiedHasFailed(t *testing.T) {
	r := newRig(t)
	name := Name{Owner: "ci", Name: "web"}
	b, err := r.Request(name, nil, recipeOf(new(small("", "", "set warm"))))
	require.NoError(t, err)
	job, err := r.Begin(name, b.ID)
	require.NoError(t, err)
	require.NoError(t, job.keep(t.Context(), "app"))
	require.NoError(t, job.Prepare(t.Context()))
	status := func() Status {
		record, err := r.Read(name)
		require.NoError(t, err)
		return record.Builds[0].Status
	}
	assert.Equal(t, Building, status())
	require.NoError(t, store.Unlock(job.file))
	assert.Equal(t, Failed, status())
	r.assertStored(0, 0)
}

func TestARecordOfALaterReleaseIsLeftAlone(t *testing.T) {
	r := newRig(t)
	path := r.path(Name{Name: "web"}, recordFile)
	require.NoError(t, r.store().WriteFile(path, []byte(`{"version":2,"builds":{}}`)))
	require.ErrorIs(t, r.RemoveNamed("", "web"), api.ErrVersion)
	_, err := r.Create(t.Context(), "", small("web", "", ""), "app")
	require.ErrorIs(t, err, api.ErrVersion)
	assert.FileExists(t, path)
}

func TestALogIsPrintableAndBounded(t *testing.T) {
	r := newRig(t)
	name := Name{Name: "web"}
	b, err := r.Request(name, nil, Recipe{})
	require.NoError(t, err)
	job, err := r.Begin(name, b.ID)
	require.NoError(t, err)
	job.Say(Info, "1", "first")
	fmt.Fprint(job, "a\x1b[2J\r\nb\t", "c\n", strings.Repeat("x", 2*maxOutput))
	require.NoError(t, job.Fail("1", "it broke"))

	lines, err := r.Log(name, b)
	require.NoError(t, err)
	var messages []string
	for _, line := range lines {
		var entry Entry
		require.NoError(t, json.Unmarshal(line, &entry))
		messages = append(messages, entry.Message)
	}
	assert.Equal(t, []string{"first", `a\x1b[2J`, "b    c"}, messages[:3])
	assert.Contains(t, messages[len(messages)-2], "The log is full")
	assert.Equal(t, "Build failed: it broke", messages[len(messages)-1])
	assert.Less(t, len(strings.Join(messages, "")), maxOutput+2*maxLine)
}

func TestNames(t *testing.T) {
	for _, c := range []struct{ owner, text, want string }{
		{"", " Web_1:V1.2 ", "web_1 v1.2"}, {"", "ci.web", "ci.web "}, {"ci", "web", "ci.web "}, {"ci", "ci/web:a", "ci.web a"},
		{"ci", "other.web", ""}, {"ci", "other/web", ""}, {"", "../web", ""}, {"", ".web", ""}, {"", "a.b.c", ""}, {"", "web:", ""}, {"", ":a", ""},
		{"", "", ""}, {"", "tags", ""}, {"", "a b", ""}, {"", strings.Repeat("a", maxName+1), ""},
	} {
		name, tag, err := Parse(c.owner, c.text)
		if c.want == "" {
			require.ErrorIs(t, err, api.ErrInvalid, c.text)
		} else {
			assert.Equal(t, c.want, name.String()+" "+tag)
		}
	}
}

func TestATemplateStoresNoSecret(t *testing.T) {
	template := small("web", "", "")
	template.Policy = &api.Policy{Allow: []api.Rule{{Host: "example.com"}}, Secrets: []api.Secret{{Name: "TOKEN", Value: "0123456789abcdef", Hosts: []string{"example.com"}}}}
	require.ErrorContains(t, Check(template), "stores no secret")
}
