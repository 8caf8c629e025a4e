//go:build host

package tests

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// stepper is a build whose steps must succeed.
type stepper struct {
	*build.Builder
	t      *testing.T
	engine *engine.Engine
}

func newStepper(t *testing.T, e *bulkhead.Engine, o build.Options) *stepper {
	o.Spec.Memory, o.Spec.Disk = max(o.Spec.Memory, 128*mib), 256*mib
	b, err := build.New((*engine.Engine)(e), o)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Close()) })
	return &stepper{b, t, (*engine.Engine)(e)}
}

// pullApp stores the small image that has BusyBox, as "app".
func pullApp(t *testing.T, e *bulkhead.Engine) {
	images := (*engine.Engine)(e).ImageStore()
	pulled, err := (*engine.Engine)(e).AcquireImage(t.Context(), imageServed(t, "app"), nil)
	require.NoError(t, err)
	defer pulled.Close()
	_, err = images.Tag(t.Context(), pulled, "app", pulled.Config)
	require.NoError(t, err)
}

func (s *stepper) from(name string) build.State {
	state, err := s.From(name)
	require.NoError(s.t, err)
	state.Config.User, state.Config.WorkingDir = "", ""
	return state
}

func shellStep(script string, mounts ...build.Mount) build.Run {
	return build.Run{Args: []string{"sh", "-ec", script}, Mounts: mounts}
}

// run returns the step's output, or "cached".
func (s *stepper) run(state build.State, r build.Run) (build.State, string) {
	s.t.Helper()
	var out bytes.Buffer
	r.Stdout, r.Stderr = &out, &out
	next, cached, err := s.Run(s.t.Context(), state, r)
	require.NoError(s.t, err, "%s", &out)
	if cached {
		return next, "cached"
	}
	return next, strings.TrimSpace(out.String())
}

type stepFile struct {
	tar.Header
	content string
}

type stepFiles map[string]stepFile

// names leaves out the folders that hold something.
func (l stepFiles) names() []string {
	all := slices.Sorted(maps.Keys(l))
	return slices.DeleteFunc(slices.Clone(all), func(name string) bool {
		return slices.ContainsFunc(all, func(other string) bool { return strings.HasPrefix(other, name+"/") })
	})
}

// top stores a state as "result", and reads its last layer back from the disk.
func (s *stepper) top(state build.State) (stepFiles, image.Info) {
	s.t.Helper()
	info, err := s.Name(s.t.Context(), state, "result")
	require.NoError(s.t, err)
	img, err := s.engine.ImageStore().Acquire("result")
	require.NoError(s.t, err)
	defer img.Close()
	var layer bytes.Buffer
	require.NoError(s.t, s.engine.ImageStore().WriteLayer(s.t.Context(), img, len(img.Layers)-1, &layer))
	files := stepFiles{}
	for in := tar.NewReader(&layer); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return files, info
		}
		require.NoError(s.t, err)
		content, err := io.ReadAll(in)
		require.NoError(s.t, err)
		if name := strings.Trim(filepath.Join("/", h.Name), "/"); name != "" {
			files[name] = stepFile{*h, string(content)}
		}
	}
}

// tarSource has files that user 77 owns, given as names and contents.
func tarSource(t *testing.T, files ...string) *build.Source {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for pair := range slices.Chunk(files, 2) {
		require.NoError(t, out.WriteHeader(&tar.Header{Name: pair[0], Size: int64(len(pair[1])), Mode: 0o644, Uid: 77}))
		_, err := io.WriteString(out, pair[1])
		require.NoError(t, err)
	}
	require.NoError(t, out.Close())
	return &build.Source{
		Digest: fmt.Sprintf("%x", sha256.Sum256(archive.Bytes())),
		Open: func(context.Context) (io.ReadCloser, error) {
			return io.NopCloser(bytes.NewReader(archive.Bytes())), nil
		},
	}
}

func TestALayerHoldsOnlyWhatItsStepDid(t *testing.T) {
	inLab(t, func(l *lab) {
		const token = "the-true-token"
		config := l.config()
		config.StateDir = t.TempDir()
		e := open(t, config)
		pullApp(t, e)
		policy := labPolicy(t, inspectAll, bulkhead.Secret{Name: "TOKEN", Value: token, Hosts: []string{"www.example.com"}})
		b := newStepper(t, e, build.Options{Spec: api.Spec{Policy: &policy}})
		base := b.from("app")

		step := shellStep(awaitCA+`
			echo "$TOKEN" | grep -v overridden >/dev/null
			cat /run/secrets/key /root/bound/a /etc/bound-file
			echo kept >/var/cache/tool/a; echo lost >/scratch/a; echo lost >/root/bound/a; echo lost >>/etc/hosts
			(echo no >/etc/bound-file) 2>/dev/null && exit 1
			store=/venv/lib/python3.11/site-packages/certifi/cacert.pem
			mkdir -p /venv/bin ${store%/*}
			printf -- '-----BEGIN CERTIFICATE-----\n-----END CERTIFICATE-----\n' >$store
			await_ca $store
			(while :; do : >/etc/hostname; sleep 1; done) >/dev/null 2>&1 &
			mv /opaque /moved; chmod 600 /plain/linked; mv /bin/probe-capable /capable; rm /bin/probe-setuid
			mknod /null c 1 3; echo engine >/var/lib/docker/a; cp `+trustedCA+` /copied`,
			build.Mount{Kind: build.Secret, Target: "/run/secrets/key", Data: []byte("mounted-secret ")},
			build.Mount{Kind: build.Cache, Target: "/var/cache/tool"},
			build.Mount{Kind: build.Tmpfs, Target: "/scratch"},
			build.Mount{Kind: build.Bind, Target: "/root/bound", From: tarSource(t, "a", "bound ")},
			build.Mount{Kind: build.Bind, Target: "/etc/bound-file", From: tarSource(t, "d/b", "file"), Path: "d/b", ReadOnly: true})
		step.Env = []string{"TOKEN=overridden"}
		built, out := b.run(base, step)
		assert.Equal(t, "mounted-secret bound file", out)

		const store = "venv/lib/python3.11/site-packages/certifi/cacert.pem"
		layer, first := b.top(built)
		assert.Equal(t, []string{
			".wh.opaque", "bin/.wh.probe-capable", "bin/.wh.probe-setuid", "capable", "copied", "moved/new", "null", "plain/kept", "plain/linked",
			"var/lib/docker/a", "venv/bin", store,
		}, layer.names())
		assert.Equal(t, "-----BEGIN CERTIFICATE-----\n-----END CERTIFICATE-----\n", layer[store].content)
		assert.Contains(t, layer["capable"].PAXRecords, "SCHILY.xattr.security.capability")
		assert.EqualValues(t, 0o600, layer["plain/kept"].Mode)
		assert.Equal(t, "plain/kept", layer["plain/linked"].Linkname)
		assert.EqualValues(t, 3, layer["null"].Devminor)
		assert.NotZero(t, layer[store].ModTime.Nanosecond())
		assert.Contains(t, layer["copied"].content, "BEGIN CERTIFICATE")
		assert.NoFileExists(t, config.StateDir+"/gateway/ca.json", "no stored key signs for a CA that a step can copy")

		t.Run("a new value of a secret repeats nothing", func(t *testing.T) {
			renewed := policy
			renewed.Secrets = []bulkhead.Secret{{Name: "TOKEN", Value: "another-token", Hosts: []string{"www.example.com"}}}
			step.Mounts[0].Data = []byte("another")
			b := newStepper(t, e, build.Options{Spec: api.Spec{Policy: &renewed}})
			again, out := b.run(b.from("app"), step)
			assert.Equal(t, "cached", out)
			_, second := b.top(again)
			assert.Equal(t, first.Digest, second.Digest)
		})
		t.Run("another scope or policy has no such step", func(t *testing.T) {
			refused := errors.New("over quota")
			admit := func(context.Context) error { return refused }
			for _, o := range []build.Options{{Scope: "other", Spec: api.Spec{Policy: &policy}}, {Spec: api.Spec{Policy: &api.Policy{}}}} {
				o.Admit = admit
				b := newStepper(t, e, o)
				_, _, err := b.Run(t.Context(), b.from("app"), step)
				assert.ErrorIs(t, err, refused)
			}
		})
		t.Run("the next step has the cache, and changes nothing", func(t *testing.T) {
			next, out := b.run(built, build.Run{
				Script: []byte("#!/bin/sh\ncat /cache/a /var/lib/docker/a; ls /sys/class/net"), NoNetwork: true,
				Mounts: []build.Mount{{Kind: build.Cache, Target: "/cache", ID: "/var/cache/tool"}},
			})
			assert.Equal(t, "kept\nengine\nlo", out)
			layer, _ := b.top(next)
			assert.Empty(t, layer.names())
		})
	})
}

func TestCopyStepsNeedNothingOfTheImage(t *testing.T) {
	e := open(t, bulkhead.Config{StateDir: t.TempDir()})
	pullApp(t, e)
	b := newStepper(t, e, build.Options{})
	app := b.from("app")

	// The agent has its own files at two of these paths.
	root := tarSource(t, "etc/hosts", "mine", "dev/note", "mine", "etc/passwd", "app:x:5:6::/:", "big", strings.Repeat("big", mib))
	state, _, err := b.Copy(t.Context(), build.Scratch().Note("ARG a"), build.Copy{From: *root, Paths: []string{"."}, Dest: "/"})
	require.NoError(t, err)
	layer, _ := b.top(state)
	assert.Equal(t, []string{"big", "dev/note", "etc/hosts", "etc/passwd"}, layer.names())
	assert.Equal(t, "mine", layer["etc/hosts"].content)
	assert.Len(t, layer["big"].content, 3*mib)
	assert.Zero(t, layer["big"].Uid)

	state.Config.WorkingDir = "/srv"
	state, _, err = b.Copy(t.Context(), state, build.Copy{
		Description: "COPY", From: build.Source{State: &app}, Paths: []string{"/bin/*-capable", "plain"}, Dest: ".", Chown: "app",
	})
	require.NoError(t, err)
	layer, info := b.top(state.Note("CMD"))
	assert.Equal(t, []string{"srv/kept", "srv/linked", "srv/probe-capable"}, layer.names())
	assert.Equal(t, []int{5, 6, 5}, []int{layer["srv/kept"].Uid, layer["srv/kept"].Gid, layer["srv"].Uid})
	assert.Equal(t, "srv/kept", layer["srv/linked"].Linkname)
	assert.Contains(t, layer["srv/probe-capable"].PAXRecords, "SCHILY.xattr.security.capability")
	require.Len(t, info.History, 4)
	assert.Equal(t, "COPY", info.History[2].CreatedBy)
}

func TestStepsThatFailSayWhyAndLeaveNothing(t *testing.T) {
	e := open(t, bulkhead.Config{StateDir: t.TempDir(), MaxSandboxes: 2})
	pullApp(t, e)
	b := newStepper(t, e, build.Options{})
	app := b.from("app")

	_, _, err := b.Run(t.Context(), app, shellStep("exit 3"))
	exit, ok := errors.AsType[*api.ExitError](err)
	require.True(t, ok, err)
	assert.Equal(t, 3, exit.Code)
	_, _, err = b.Run(t.Context(), app, build.Run{Args: []string{"true"}, User: "nobody-here"})
	assert.ErrorIs(t, err, build.ErrNoUser)
	for _, from := range []build.Source{{State: &app}, *tarSource(t, "a", "1")} {
		_, _, err = b.Copy(t.Context(), app, build.Copy{From: from, Paths: []string{"missing"}, Dest: "/"})
		assert.EqualError(t, err, `"/missing" is not in the source`)
	}
	broken := errors.New("the upload broke")
	_, _, err = b.Copy(t.Context(), app, build.Copy{Paths: []string{"."}, From: build.Source{Digest: "1", Open: func(ctx context.Context) (io.ReadCloser, error) {
		whole, _ := tarSource(t, "a", "1").Open(ctx)
		return io.NopCloser(io.MultiReader(whole, iotest.ErrReader(broken))), nil
	}}})
	assert.ErrorIs(t, err, broken)

	made, _, err := b.MakeDir(t.Context(), app, build.MakeDir{Path: "/a/b", User: "1000"})
	require.NoError(t, err)
	layer, _ := b.top(made)
	assert.Equal(t, []string{"a/b"}, layer.names())
	assert.Equal(t, 1000, layer["a"].Uid)
	require.NoError(t, b.Close())
	kept, err := b.engine.ImageStore().ListPrefix(image.InternalPrefix)
	require.NoError(t, err)
	assert.Len(t, kept, 1)
}

// holder hears a step's first output, and then holds the step up.
type holder struct{ heard, release chan struct{} }

func (h holder) Write(p []byte) (int, error) {
	close(h.heard)
	<-h.release
	return len(p), nil
}

func TestStepsShareACacheMountAsTheyAsk(t *testing.T) {
	e := open(t, bulkhead.Config{StateDir: t.TempDir()})
	pullApp(t, e)
	b := newStepper(t, e, build.Options{})
	app := b.from("app")
	cache := build.Mount{Kind: build.Cache, Target: "/c", From: tarSource(t, "seed", "1"), UID: 9}

	first, held := shellStep("touch /c/first; printf x", cache), holder{make(chan struct{}), make(chan struct{})}
	first.Stdout = held
	ended := make(chan error, 2)
	var waited bytes.Buffer
	second := shellStep("ls /c", cache)
	second.Stdout = &waited
	start := func(r build.Run) {
		_, _, err := b.Run(t.Context(), app, r)
		ended <- err
	}
	go start(first)
	<-held.heard
	go start(second)

	cache.Sharing = build.Private
	_, out := b.run(app, shellStep("ls /c; stat -c %u /c", cache))
	assert.Equal(t, "seed\n9", out)
	close(held.release)
	require.NoError(t, errors.Join(<-ended, <-ended))
	assert.Equal(t, "first\nseed\n", waited.String())

	other := newStepper(t, e, build.Options{Scope: "other"})
	_, out = other.run(other.from("app"), second)
	assert.Equal(t, "seed", out)
}

func TestARebuiltTrustStoreLeavesNoCAInItsLayer(t *testing.T) {
	inLab(t, func(l *lab) {
		config := l.config()
		state, name := imagePulled(t, "debian")
		config.StateDir = state
		e := open(t, config)
		policy := labPolicy(t, inspectAll, bulkhead.Secret{Name: "TOKEN", Value: "the-true-token", Hosts: []string{"www.example.com"}})
		b := newStepper(t, e, build.Options{Scope: t.Name(), Spec: api.Spec{Policy: &policy, Memory: 256 * mib}, CacheBytes: 1})
		step := shellStep(`grep -m1 ^mozilla /etc/ca-certificates.conf >/one; update-ca-certificates --certsconf /one >/dev/null; useradd -m new
			curl -sS -H "Authorization: $TOKEN" -o /fetched https://www.example.com; sed -n 2p ` + trustedCA)
		built, ca := b.run(b.from(name), step)
		assert.Equal(t, "the-true-token", l.lastRequest().Header.Get("Authorization"))

		layer, _ := b.top(built)
		defer func() { require.NoError(t, e.RemoveImage("result")) }()
		assert.Equal(t, "hello from www.example.com\n", layer["fetched"].content)
		assert.Equal(t, 1, strings.Count(layer["etc/ssl/certs/ca-certificates.crt"].content, "BEGIN"))
		for name, file := range layer {
			assert.NotRegexp(t, `(?i)bulkhead|the-true-token|\.pki|containers|docker|chrom|firefox`, name+" "+file.Linkname+" "+file.content)
			assert.NotContains(t, file.content, ca, name)
		}
	})
}

func TestACommitHasASandboxsFilesAndLeavesItRunning(t *testing.T) {
	e := open(t, bulkhead.Config{StateDir: t.TempDir()})
	pullApp(t, e)
	_, err := e.CreateVolume(bulkhead.Volume{Name: "data", Size: 16 * mib})
	require.NoError(t, err)
	box := create(t, e, bulkhead.Spec{
		Image: "app", User: "0", Env: []string{"GREETING=mine"}, Volumes: []bulkhead.Mount{{Volume: "data", Path: "/mnt/data"}},
	})
	b := newStepper(t, e, build.Options{})
	sleeper := sh(t, box, `echo unsynced >/new; echo volume >/mnt/data/a; rm /plain/kept; sleep 9999 >/dev/null 2>&1 & echo $!`)

	state, err := b.Commit(t.Context(), (*engine.Sandbox)(box))
	require.NoError(t, err)
	sh(t, box, "kill -0 "+sleeper+" && echo later >/new")
	layer, info := b.top(state)
	assert.Equal(t, []string{"new", "plain/.wh.kept", "srv/app"}, slices.DeleteFunc(layer.names(), func(name string) bool { return name == "plain/linked" }))
	assert.Equal(t, "unsynced\n", layer["new"].content)
	base, err := b.engine.ImageStore().Stat("app")
	require.NoError(t, err)
	assert.Equal(t, base.Layers, info.Layers[:len(info.Layers)-1])
	assert.Equal(t, []any{"0", "/srv/app", base.Config.Entrypoint}, []any{info.Config.User, info.Config.WorkingDir, info.Config.Entrypoint})
	assert.Contains(t, info.Config.Env, "GREETING=mine")
	assert.Len(t, info.Config.Env, len(base.Config.Env))
}

func TestACommitTakesASandboxInAnyState(t *testing.T) {
	inLab(t, func(l *lab) {
		config := l.config()
		config.StateDir, config.Durable = t.TempDir(), true
		e := open(t, config)
		box := l.create(e, bulkhead.Spec{}, labPolicy(t, inspectAll))
		defer func() { require.NoError(t, box.Remove()) }()
		b := newStepper(t, e, build.Options{})
		commit := func(want string, state bulkhead.State) {
			committed, err := b.Commit(t.Context(), (*engine.Sandbox)(box))
			require.NoError(t, err)
			assert.Equal(t, state, box.Info().State)
			layer, info := b.top(committed)
			assert.Len(t, info.Layers, 1)
			assert.Equal(t, want+"\n", layer["new"].content)
			assert.Contains(t, layer, "usr/lib/busybox")
			for name := range layer {
				assert.NotRegexp(t, `bulkhead|\.pki|containers|docker|chrom|firefox`, name)
			}
		}

		sh(t, box, "echo paused >/new")
		require.NoError(t, box.Pause(t.Context()))
		commit("paused", api.Paused)
		require.NoError(t, box.Resume(t.Context()))
		sh(t, box, "echo suspended >/new")
		require.NoError(t, box.Suspend(t.Context()))
		commit("suspended", api.Suspended)
		require.NoError(t, box.Resume(t.Context()))
		sh(t, box, "echo ended >/new; sync")
		vmm, err := os.FindProcess(box.Info().PID)
		require.NoError(t, err)
		require.NoError(t, vmm.Kill())
		awaitHost(t, func() bool { return box.Info().State == api.Ended })
		commit("ended", api.Ended)

		require.NoError(t, box.Restart(t.Context()))
		assert.Equal(t, "ended", sh(t, box, "cat /new"))
		copied := create(t, e, bulkhead.Spec{Image: "result", Cold: true})
		assert.Equal(t, "ended", sh(t, copied, "cat /new"))
		require.NoError(t, copied.Remove())
	})
}

func TestAKilledBuildLeavesTheStoreWhole(t *testing.T) {
	const inChild = "BULKHEAD_TEST_DOOMED_BUILD"
	cache := build.Mount{Kind: build.Cache, Target: "/c"}
	first := shellStep("echo 1 >/first")
	if state, cgroup, ok := strings.Cut(os.Getenv(inChild), " "); ok {
		b := newStepper(t, open(t, bulkhead.Config{StateDir: state, CgroupParent: cgroup, Durable: true}), build.Options{})
		built, _ := b.run(b.from("app"), first)
		second := shellStep("echo kept >/c/a; sync; echo ready; sleep 9999", cache)
		second.Stdout = os.Stdout
		_, _, err := b.Run(t.Context(), built, second)
		require.FailNow(t, "the step has ended", err)
	}

	p := newPlot(t)
	config := p.config()
	config.Durable = true
	e := open(t, config)
	pullApp(t, e)
	require.NoError(t, e.Close())
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env, child.Stderr = append(os.Environ(), inChild+"="+p.state+" "+p.cgroup), os.Stderr
	stdout, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	lines := bufio.NewReader(stdout)
	if line, _ := lines.ReadString('\n'); line != "ready\n" {
		rest, _ := io.ReadAll(lines)
		require.FailNow(t, line+string(rest))
	}
	require.NotEmpty(t, p.processes())
	require.NoError(t, child.Process.Kill())
	require.Error(t, child.Wait())
	awaitHost(t, func() bool { return len(p.processes()) == 0 })

	e = open(t, config)
	boxes, err := e.Sandboxes()
	require.NoError(t, err)
	assert.Empty(t, boxes)
	b := newStepper(t, e, build.Options{})
	built, out := b.run(b.from("app"), first)
	assert.Equal(t, "cached", out)
	_, out = b.run(built, shellStep("cat /first /c/a", cache))
	assert.Equal(t, "1\nkept", out)
	require.NoError(t, b.Close())

	freed, err := build.Prune(t.Context(), b.engine, "")
	require.NoError(t, err)
	assert.Positive(t, freed)
	for _, pattern := range []string{"builds/*/*", "volumes/*", "disks/*", "images/tmp/*"} {
		left, err := filepath.Glob(filepath.Join(p.state, pattern))
		require.NoError(t, err)
		assert.Empty(t, left)
	}
	internal, err := b.engine.ImageStore().ListPrefix(image.InternalPrefix)
	require.NoError(t, err)
	assert.Empty(t, internal)
	assert.Empty(t, p.survey().Cgroups)
}
