//go:build host

package tests

import (
	"errors"
	"io/fs"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

// This file has each line of the manual's Go, in order. A unit test checks that.

func (l *lab) proxyTo(host, target string) {
	to, err := url.Parse(target)
	require.NoError(l.t, err)
	l.Handle(host+"/", httputil.NewSingleHostReverseProxy(to))
	l.Handle(host+"/v2/", http.NotFoundHandler())
}

func TestTheManualsGoRuns(t *testing.T) {
	inLab(t, func(l *lab) {
		l.mockOutside()
		runScript(t, ".", "for name in python:3.13 base:1; do bulkhead image tag mock:1 $name; done")
		t.Run("library", manualsLibrary)
		t.Run("remote", func(t *testing.T) { manualsRemote(t, l) })
		t.Run("client", func(t *testing.T) { manualsClient(t, l) })
	})
}

func manualsLibrary(t *testing.T) {
	ctx := t.Context()
	engine, err := bulkhead.Open(bulkhead.Config{})
	require.NoError(t, err)
	defer engine.Close()
	box, err := engine.Create(ctx, bulkhead.Spec{Image: "python:3.13"})
	require.NoError(t, err)
	out, err := box.Command(ctx, "python3", "-c", "print(6 * 7)").Output()
	require.NoError(t, err)
	data, err := fs.ReadFile(box.FS(), "etc/os-release")
	require.NoError(t, err)
	require.Equal(t, "42\nNAME=Mock\n", string(out)+string(data))
	forks, err := box.Fork(ctx, 8)
	require.NoError(t, err)
	for _, fork := range forks {
		require.NoError(t, fork.Close())
	}
	saved, err := box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: "ready"})
	require.NoError(t, err)
	other, err := engine.Create(ctx, bulkhead.Spec{Snapshot: saved.Name})
	require.NoError(t, err)
	manualsProcesses(t, other)
	manualsFiles(t, create(t, engine, bulkhead.Spec{}))
	manualsBuilds(t, engine)
	manualsPolicy(t, engine)
}

func manualsProcesses(t *testing.T, box *bulkhead.Sandbox) {
	ctx := t.Context()
	out, err := box.Command(ctx, "python3", "job.py").Output()
	require.NoError(t, err)
	require.NotEmpty(t, out)
	process, err := box.Command(ctx, "python3", "-m", "http.server").Background()
	require.NoError(t, err)
	all, err := box.Processes(ctx)
	require.NoError(t, err)
	require.Len(t, all, 1)
	awaitTrue(t, "it serves", func() bool {
		client := &http.Client{Transport: &http.Transport{DialContext: box.DialContext}}
		response, err := client.Get("http://localhost:8000/")
		return err == nil && response.Body.Close() == nil
	})
	err = process.Signal(ctx, syscall.SIGTERM)
	require.NoError(t, err)
	err = process.Wait(ctx) // an *ExitError
	require.ErrorAs(t, err, new(*bulkhead.ExitError))
}

func manualsFiles(t *testing.T, box *bulkhead.Sandbox) {
	const source = "print(1)"
	files := box.FS()
	err := files.MkdirAll("work", 0o755)
	require.NoError(t, err)
	err = files.WriteFile("work/job.py", strings.NewReader(source), 0o644)
	require.NoError(t, err)
	data, err := files.ReadFile("work/job.py")
	require.NoError(t, err)
	require.Equal(t, source, string(data))

	sh(t, box, "mkdir /work/src; touch /work/src/main.c")
	watcher, err := files.Watch("work", true) // with all below it
	require.NoError(t, err)
	defer watcher.Close()
	sh(t, box, "echo >>/work/src/main.c")
	change, err := watcher.Next() // {Name: "src/main.c", Kind: "write"}
	require.NoError(t, err)
	require.EqualValues(t, "src/main.c", change.Name)
	require.EqualValues(t, "write", change.Kind)
}

func manualsBuilds(t *testing.T, engine *bulkhead.Engine) {
	ctx := t.Context()
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("Dockerfile", []byte("FROM base:1\nENV A=1\n"), 0o644))
	info, err := engine.Build(ctx, bulkhead.Build{
		Names:   []string{"app:1"},
		Context: ".",
		Policy:  &bulkhead.Policy{Allow: []bulkhead.Rule{{Host: "mirror.example.com"}}},
		Progress: func(p bulkhead.BuildProgress) {
			log.Printf("%d/%d %s %q %q", p.Step, p.Steps, p.Kind, p.Text, p.Output)
		},
	})
	if failed, ok := errors.AsType[*bulkhead.BuildError](err); ok {
		log.Printf("line %d: %v", failed.Line, failed.Err)
	}
	require.NoError(t, err)
	require.NotZero(t, info)
	{
		_, err := engine.CreateTemplate(ctx, bulkhead.Template{Name: "web", Image: "app:1", Start: "app serve", Ready: "wget -qO- localhost:8000"})
		require.NoError(t, err)
		box, err := engine.Create(ctx, bulkhead.Spec{Snapshot: "web"})
		require.NoError(t, err)
		require.Equal(t, "up", sh(t, box, "wget -qO- localhost:8000"))
	}
}

func manualsPolicy(t *testing.T, engine *bulkhead.Engine) {
	ctx, token := t.Context(), "a long value"
	box, err := engine.Create(ctx, bulkhead.Spec{Policy: &bulkhead.Policy{
		Allow:   []bulkhead.Rule{{Host: "api.example.com", Methods: []string{"GET"}}},
		Secrets: []bulkhead.Secret{{Name: "TOKEN", Value: token, Hosts: []string{"api.example.com"}}},
	}})
	require.NoError(t, err)
	sh(t, box, "wget -qO- https://api.example.com/")
	err = box.SetPolicy(ctx, bulkhead.Policy{}) // offline from here on
	require.NoError(t, err)
	sh(t, box, "! wget -qO- https://api.example.com/")
}

func manualsRemote(t *testing.T, l *lab) {
	server := s3test.Start(t, fixture("../tools/s3/bin/weed"))
	l.proxyTo("s3.example.com", "http://"+server.Address)
	ctx, access, secret := t.Context(), server.AccessKey, server.SecretKey
	t.Chdir(t.TempDir())
	engine, err := bulkhead.Open(bulkhead.Config{
		Remote:            "s3://bucket/prod?endpoint=https://s3.example.com&region=eu-1",
		RemoteKeyFile:     "remote.key",
		RemoteCredentials: bulkhead.RemoteCredentials{AccessKey: access, SecretKey: secret},
	})
	require.NoError(t, err)
	defer engine.Close()
	box := create(t, engine, bulkhead.Spec{})
	err = box.Suspend(ctx) // on one host
	require.NoError(t, err)
	if id := box.ID(); assert.True(t, box.Info().Remote) {
		box, err := engine.Sandbox(id) // on any other
		require.NoError(t, err)
		err = box.Resume(ctx)
		require.NoError(t, err)
	}
}

func manualsClient(t *testing.T, l *lab) {
	d := serveIn(t, bulkhead.DefaultStateDir)
	l.proxyTo("bulkhead.example.com", d.url)
	ctx, key := t.Context(), d.cli("key", "create", "team")
	c, err := client.New(client.Config{Address: "https://bulkhead.example.com", Key: key})
	require.NoError(t, err)
	box, err := c.Create(ctx, client.Spec{Timeout: time.Hour})
	require.NoError(t, err)
	err = c.Run(ctx, box.ID, client.Command{Args: []string{"uname", "-a"}, Stdout: os.Stdout})
	require.NoError(t, err)
}
