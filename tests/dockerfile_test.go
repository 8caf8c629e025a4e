//go:build host

package tests

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
)

// dockerContext makes a folder of files, whose names and contents come in turn.
func dockerContext(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for ; len(files) > 0; files = files[2:] {
		name := filepath.Join(dir, files[0])
		require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
		require.NoError(t, os.WriteFile(name, []byte(files[1]), 0o644))
	}
	return dir
}

// stepsThatRan returns the numbers of the steps that a build's progress shows were not cached.
func stepsThatRan(progress string) (steps []string) {
	for _, match := range regexp.MustCompile(`(?m)^\[(\d+)/.*\n(?:  \|.*\n)*  done in`).FindAllStringSubmatch(progress, -1) {
		steps = append(steps, match[1])
	}
	return steps
}

// unpackedByUmoci exports an image. It returns each file below top as "NAME MODE UID:GID CONTENT", and
// the runtime's config.
func unpackedByUmoci(t *testing.T, state, image, top string) (files []string, config string) {
	dir := t.TempDir()
	script := `set -o pipefail; mkdir oci && bulkhead --state "$1" image export "$2" | tar -xC oci &&
		umoci unpack --image "oci:$(umoci ls --layout oci)" bundle`
	unpack := exec.CommandContext(t.Context(), "bash", "-c", script, "", state, image)
	unpack.Dir = dir
	out, err := unpack.CombinedOutput()
	require.NoError(t, err, "%s", out)

	root := filepath.Join(dir, "bundle/rootfs", top)
	require.NoError(t, filepath.Walk(root, func(name string, info fs.FileInfo, err error) error {
		if err != nil || name == root {
			return err
		}
		var content []byte
		if target, notLink := os.Readlink(name); notLink == nil {
			content = []byte("-> " + target)
		} else if !info.IsDir() {
			content, err = os.ReadFile(name)
		}
		stat := info.Sys().(*syscall.Stat_t)
		files = append(files, strings.TrimSpace(fmt.Sprintf("%s %o %d:%d %s", name[len(root)+1:], stat.Mode&0o7777, stat.Uid, stat.Gid, content)))
		return err
	}))
	runtime, err := os.ReadFile(filepath.Join(dir, "bundle/config.json"))
	require.NoError(t, err)
	return files, string(runtime)
}

const stagedDockerfile = `ARG BASE
FROM $BASE AS make
USER root
ARG WORD=plain
RUN --mount=type=secret,id=key <<EOF
echo "$WORD $(busybox wc -c </run/secrets/key)" >/made
printf 'making\033[2J\n'
EOF

FROM unneeded.example.com/absent

FROM $BASE
COPY --from=make --chown=app /made /out/
COPY --chmod=600 src /out/
ENTRYPOINT ["cat", "/out/made"]
`

func TestADockerfileBuildsAndRebuildsOnlyWhatChanged(t *testing.T) {
	const secret = "a-key-that-no-layer-has"
	state, base := t.TempDir(), imageServed(t, "app")
	dir := dockerContext(t, "Dockerfile", stagedDockerfile, ".dockerignore", "**/*.log", "src/a", "first", "src/b.log", "")
	build := func() result {
		cmd := command(t, "build", "--state", state, "--memory=128M", "-t", "built:1", "--build-arg", "BASE="+base, "--build-arg", "WORD", "--mount-secret", "id=key,env=KEY", dir)
		cmd.Env = append(cmd.Env, "WORD=given", "KEY="+secret)
		got := finish(t, cmd)
		require.Zero(t, got.status, got.stderr)
		require.Regexp(t, `^sha256:\w{64}\n$`, got.stdout)
		return got
	}
	first := build()
	assert.Equal(t, []string{"4", "6", "7"}, stepsThatRan(first.stderr), first.stderr)
	assert.Contains(t, first.stderr, "\n  | making\n")

	require.NoError(t, os.WriteFile(dir+"/src/a", []byte("first"), 0))
	same := build()
	assert.Empty(t, stepsThatRan(same.stderr), same.stderr)
	assert.Equal(t, first.stdout, same.stdout)
	require.NoError(t, os.WriteFile(dir+"/src/a", []byte("second"), 0))
	assert.Equal(t, []string{"7"}, stepsThatRan(build().stderr))

	files, config := unpackedByUmoci(t, state, "built:1", "out")
	assert.Equal(t, []string{"a 600 0:0 second", fmt.Sprint("made 644 1000:1001 given ", len(secret))}, files)
	var runtime struct{ Process struct{ Args, Env []string } }
	require.NoError(t, json.Unmarshal([]byte(config), &runtime))
	assert.Equal(t, []string{"cat", "/out/made"}, runtime.Process.Args)
	assert.NotContains(t, config, "WORD")

	// The state folder has the layer of the step that mounted it, too, and packs no layer.
	found := finish(t, exec.CommandContext(t.Context(), "grep", "-rlaF", "-e", secret, state))
	assert.Equal(t, result{status: 1}, found)
	assert.Zero(t, finish(t, exec.CommandContext(t.Context(), "grep", "-rqaF", "given 23", state)).status)
}

func TestAKeyBuildsAndCommitsThroughTheDaemon(t *testing.T) {
	base := imageServed(t, "app")
	registry, _, _ := strings.Cut(base, "/")
	d := serveAlone(t, "--registry", registry)
	key := d.cli("key", "create", "team")
	c := d.as(key)
	dir := dockerContext(t, "dockerfile", "from "+base+"\r\ncopy a /\r\n", "a", "copied")

	cmd := d.command("build", "--daemon", d.url, "--memory=128M", "-t", "mine", dir)
	cmd.Env = append(cmd.Env, "BULKHEAD_API_KEY="+key)
	built := finish(t, cmd)
	require.Zero(t, built.status, built.stderr)
	id := servedCreate(t, c, client.Spec{Image: "mine", User: "root", Memory: 128 * mib, Cold: true})
	assert.Equal(t, "copied", servedOutput(t, c, id, "sh", "-c", "cat /a; echo committed >/b"))
	cmd = d.command("commit", "--daemon", d.url, id, "mine:2")
	cmd.Env = append(cmd.Env, "BULKHEAD_API_KEY="+key)
	committed := finish(t, cmd)
	require.Zero(t, committed.status, committed.stderr)

	var output strings.Builder
	_, err := c.Build(t.Context(), client.Build{
		Names: []string{"failed"}, Dockerfile: []byte("FROM mine:2\nRUN cat /a /b; exit 3"), Memory: 128 * mib,
		Progress: func(p client.BuildProgress) { output.Write(p.Output) },
	})
	assert.EqualError(t, err, "Dockerfile:2: RUN cat /a /b; exit 3: exit status 3")
	var exit *client.ExitError
	require.ErrorAs(t, err, &exit)
	assert.Equal(t, 3, exit.Code)
	assert.Equal(t, "copiedcommitted\n", output.String())

	images, err := c.Images(t.Context())
	require.NoError(t, err)
	digests := map[string]string{}
	for _, image := range images {
		digests[image.Name] = image.Digest + "\n"
	}
	delete(digests, base)
	assert.Equal(t, map[string]string{"mine:latest": built.stdout, "mine:2": committed.stdout}, digests)
}

const wideDockerfile = `# syntax=docker/dockerfile:1
ARG BASE
FROM $BASE AS base
ONBUILD ENV HOOK=fired
FROM base
WORKDIR /out/work
COPY --parents --exclude=**/skip.txt src/./**/*.txt ../parents/
COPY --chown=7:extra --chmod=u+x link-to-* ../linked/
ADD bundle.tgz ../added
COPY <<EOF ../note
$HOOK "$GREETING"
EOF
RUN --mount=type=cache,target=/cache,uid=1000 --mount=source=src,target=/src --mount=type=tmpfs,target=/scratch \
    --mount=type=secret,id=key,env=KEY <<EOF
#!/bin/sh -e
echo again >>/cache/log
echo $(id -u) $PWD $(cat /src/a.txt /cache/log) ${#KEY} >ran
EOF
LABEL kind=wide
EXPOSE 80
`

func TestADockerfileTakesDockersOptions(t *testing.T) {
	state := t.TempDir()
	dir := dockerContext(t, "Dockerfile", wideDockerfile, "src/a.txt", "a\n", "src/deep/b.txt", "b", "src/deep/skip.txt", "", "src/c.md", "",
		"bundle.tgz", string(tarball(t, "inner/file", "unpacked")))
	require.NoError(t, os.Symlink("/src/deep/b.txt", dir+"/link-to-b"))
	engine := open(t, bulkhead.Config{StateDir: state})
	b := bulkhead.Build{
		Names: []string{"wide"}, Context: dir, Args: map[string]string{"BASE": imageServed(t, "app")}, Memory: 128 * mib,
		SecretFiles: map[string][]byte{"key": []byte("four")},
		Progress:    func(p bulkhead.BuildProgress) { t.Logf("%s %s%s %v", p.Kind, p.Text, p.Output, p.Took) },
	}
	_, err := engine.Build(t.Context(), b)
	require.NoError(t, err)
	// Only the RUN binds this file, and it finds its cache as it left it.
	require.NoError(t, os.WriteFile(dir+"/src/c.md", []byte("changed"), 0))
	_, err = engine.Build(t.Context(), b)
	require.NoError(t, err)

	box := create(t, engine, bulkhead.Spec{Image: "wide"})
	assert.Equal(t, "fired", sh(t, box, "echo $HOOK; echo later >committed; ls -d /cache /src /scratch 2>/dev/null || true"))
	_, err = box.Commit(t.Context(), "wide:2")
	require.NoError(t, err)
	files, config := unpackedByUmoci(t, state, "wide:2", "out")
	assert.Equal(t, []string{
		"added 755 0:0", "added/inner 755 0:0", "added/inner/file 644 0:0 unpacked",
		"linked 755 7:1002", "linked/link-to-b 744 7:1002 b",
		`note 644 0:0 fired "from the image"`,
		"parents 755 0:0", "parents/a.txt 644 0:0 a", "parents/deep 755 0:0", "parents/deep/b.txt 644 0:0 b",
		"work 755 1000:1001", "work/committed 644 1000:1001 later", "work/ran 644 1000:1001 1000 /out/work a again again 4",
	}, files)
	assert.Contains(t, config, `"kind": "wide"`)
	assert.Contains(t, config, `80/tcp`)

	freed, err := engine.PruneBuilds(t.Context())
	require.NoError(t, err)
	assert.Positive(t, freed)
}
