//go:build host

package tests

import (
	"bufio"
	"debug/elf"
	"encoding/binary"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// imageServed puts one of the small images that fixture-images.sh made in a
// registry on loopback, and returns its name.
func imageServed(t *testing.T, tag string) string {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	return pushImage(t, server.Listener.Addr().String(), tag)
}

func pushImage(t *testing.T, address, tag string) string {
	ref, err := name.ParseReference(address + "/" + tag + ":test")
	require.NoError(t, err)
	index, err := layout.ImageIndexFromPath(fixture("oci"))
	require.NoError(t, err)
	manifest, err := index.IndexManifest()
	require.NoError(t, err)
	for _, entry := range manifest.Manifests {
		if entry.Annotations["org.opencontainers.image.ref.name"] == tag {
			image, err := index.Image(entry.Digest)
			require.NoError(t, err)
			require.NoError(t, remote.Write(ref, image))
		}
	}
	return ref.String()
}

// imagePulled returns a state folder with the big images that fixture-images.sh
// pulled, and the name of one. They have one disk, and so share a boot cache there.
func imagePulled(t *testing.T, tag string) (state, name string) {
	state = sharedState() + "-images"
	require.NoError(t, os.MkdirAll(state, 0o700))
	if err := os.Symlink(fixture("images"), filepath.Join(state, "images")); !os.IsExist(err) {
		require.NoError(t, err)
	}
	images, err := open(t, bulkhead.Config{StateDir: state}).Images()
	require.NoError(t, err)
	for _, image := range images {
		if strings.HasSuffix(image.Name, "/"+tag+":test") {
			return state, image.Name
		}
	}
	require.FailNow(t, "run make fixtures", "no image %s among %v", tag, images)
	return "", ""
}

func TestImageFromScratchRuns(t *testing.T) {
	state := "--state=" + t.TempDir()
	image := "--image=" + imageServed(t, "scratch")
	got := run(t, state, image)
	assert.Equal(t, 0, got.status, got.stderr)
	assert.Regexp(t, `^uid=0 euid=0 gid=0 caps=\w+ folder=/ greeting= args=\[alone\]\n$`, got.stdout)
	assert.Equal(t, 127, run(t, state, image, "--", "sh").status)
}

func TestImageSettingsAndMetadata(t *testing.T) {
	state, image := t.TempDir(), imageServed(t, "app")
	engine := open(t, bulkhead.Config{StateDir: state})
	box := create(t, engine, bulkhead.Spec{Image: image})

	t.Run("ENV, USER, WORKDIR, ENTRYPOINT and CMD", func(t *testing.T) {
		const start = "uid=1000 euid=1000 gid=1001 caps=0 folder=/srv/app greeting=from the image args=[first]"
		out, err := box.Entrypoint(t.Context()).Output()
		require.NoError(t, err)
		assert.Equal(t, start+"[by default]\n", string(out))
		out, err = box.Entrypoint(t.Context(), "a b", "").Output()
		require.NoError(t, err)
		assert.Equal(t, start+"[a b][]\n", string(out))
		assert.Equal(t, "/home/app /bin 1001 1002", sh(t, box, "echo $HOME $PATH $(id -G)"))
	})

	t.Run("flags override them", func(t *testing.T) {
		got := run(t, "--state", state, "--image", image, "-u", "7:8", "-w", "/plain", "-e", "GREETING=mine", "--entrypoint", "/bin/probe")
		assert.Equal(t, result{stdout: "uid=7 euid=7 gid=8 caps=0 folder=/plain greeting=mine args=\n"}, got)
	})

	t.Run("setuid and file capabilities work", func(t *testing.T) {
		assert.Contains(t, output(t, box, "probe-setuid"), "uid=1000 euid=0 ")
		assert.Contains(t, output(t, box, "probe-capable"), "euid=1000 gid=1001 caps=2000 ")
	})

	t.Run("whiteouts, owners, times and hard links", func(t *testing.T) {
		assert.Equal(t, []string{"new"}, fsNames(t, box.FS(), "opaque"))
		assert.Equal(t, []string{"kept", "linked"}, fsNames(t, box.FS(), "plain"))
		assert.Equal(t, "640 12:34 1234567890 2", output(t, box, "stat", "-c", "%a %u:%g %Y %h", "/plain/linked"))
	})

	t.Run("it is not removed while in use", func(t *testing.T) {
		assert.ErrorIs(t, engine.RemoveImage(image), bulkhead.ErrImageInUse)
		forks, err := box.Fork(t.Context(), 1)
		require.NoError(t, err)
		require.NoError(t, box.Close())
		got := finish(t, command(t, "--state", state, "image", "rm", image))
		assert.Equal(t, 125, got.status)
		assert.Contains(t, got.stderr, "in use")

		require.NoError(t, forks[0].Close())
		require.NoError(t, engine.RemoveImage(image))
		assert.Empty(t, fsNames(t, os.DirFS(state), "images/layers"))
	})
}

func TestImageBuildsARepository(t *testing.T) {
	state, image := imagePulled(t, "debian")
	artifacts := t.TempDir()
	got := finish(t, command(t, "run", "--state", state, "--memory=256M", "--image", image,
		"--copy", "testdata/repository:/src", "-w", "/work", "--output", "/work/out:"+artifacts, "--", "sh", "-ec", `
		git -C /src init -q --template=
		git -C /src add .
		git -C /src -c user.name=test -c user.email=test@example.com -c maintenance.auto=false commit -qm 'Add it'
		git --git-dir /src/.git checkout -qf
		make -s test`))
	require.Equal(t, 0, got.status, got.stderr)
	assert.Equal(t, "3 passed\n", fsGet(t, os.DirFS(artifacts), "report.txt"))
	// The host's C library may be older than the image's, so the program is not run here.
	program, err := elf.Open(artifacts + "/sum")
	require.NoError(t, err)
	defer program.Close()
	assert.NotZero(t, program.Entry)
}

func TestImageRunsPostgreSQLAsItsOwnUser(t *testing.T) {
	state, image := imagePulled(t, "postgres")
	box := create(t, open(t, bulkhead.Config{StateDir: state}), bulkhead.Spec{Image: image, Memory: 256 * mib})
	// This is why boot time does not grow with an image's size.
	sectors, err := strconv.Atoi(strings.Fields(fsGet(t, box.FS(), "sys/block/vdb/stat"))[2])
	require.NoError(t, err)
	assert.Less(t, sectors*512, 4*mib, "bytes of the image that the boot read")

	fsPut(t, box.FS(), "tmp/hba.conf", "host all all 127.0.0.1/32 trust\n")
	server := box.Entrypoint(t.Context(), "--hba_file=/tmp/hba.conf", "--ssl=off", "--shared_buffers=1MB", "--max_connections=8", "--autovacuum=off")
	stderr, err := server.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	for lines := bufio.NewScanner(stderr); !strings.Contains(lines.Text(), "ready to accept connections"); t.Log(lines.Text()) {
		require.True(t, lines.Scan(), "the server ended")
	}
	go func() { _, _ = io.Copy(io.Discard, stderr) }()
	assert.Equal(t, "postgres", output(t, box, "stat", "-c", "%U", "/proc/"+strconv.Itoa(server.Process.PID)))

	conn, err := box.DialContext(t.Context(), "tcp", "localhost:5432")
	require.NoError(t, err)
	defer conn.Close()
	postgresExchange(t, conn, "", "\x00\x03\x00\x00user\x00postgres\x00\x00")
	rows := postgresExchange(t, conn, "Q", "create table t as select generate_series(1, 100) n; select sum(n) from t\x00")
	assert.Equal(t, []string{"5050"}, rows)
}

// postgresExchange sends a message of PostgreSQL's protocol 3.0, and returns the
// one-column rows that come before the server is ready again.
func postgresExchange(t *testing.T, conn io.ReadWriter, kind, body string) (rows []string) {
	_, err := conn.Write(append(binary.BigEndian.AppendUint32([]byte(kind), uint32(4+len(body))), body...))
	require.NoError(t, err)
	for {
		var header struct {
			Kind   byte
			Length uint32
		}
		require.NoError(t, binary.Read(conn, binary.BigEndian, &header))
		reply := make([]byte, header.Length-4)
		_, err := io.ReadFull(conn, reply)
		require.NoError(t, err)
		switch header.Kind {
		case 'E':
			require.FailNow(t, "PostgreSQL refused", "%q", reply)
		case 'D':
			rows = append(rows, string(reply[6:]))
		case 'Z':
			return rows
		}
	}
}
