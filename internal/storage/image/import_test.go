package image

import (
	"context"
	"encoding/json"
	"io"
	"io/fs"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	ggcr "github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// failImport returns the error of an import that must leave the empty store s empty.
func failImport(t testing.TB, s *Store, path string) error {
	t.Helper()
	_, err := s.Import(t.Context(), path, "app", nil)
	require.Error(t, err)
	requireHolds(t, s, 0, 0)
	return err
}

// Neither the image, its copies nor the registry are this project's work.
func TestEveryFormOfAnImageFromOtherToolsGivesOneDisk(t *testing.T) {
	dir := t.TempDir()
	image, bundle := dir+"/layout:1", dir+"/bundle"
	run(t, "umoci", "init", "--layout", dir+"/layout")
	run(t, "umoci", "new", "--image", image)
	run(t, "umoci", "unpack", "--rootless", "--image", image, bundle)
	for _, script := range []string{
		"mkdir bin old; echo app >bin/app; ln -s app bin/link; echo 1 >old/a; echo 1 >changed",
		"rm -r old; echo 22 >changed",
	} {
		run(t, "sh", "-ec", `cd "$0"; `+script, bundle+"/rootfs")
		run(t, "umoci", "repack", "--refresh-bundle", "--image", image, bundle)
	}
	run(t, "umoci", "config", "--image", image, "--config.env=PATH=/bin", "--config.env=A=b c", "--config.user=app:staff",
		"--config.workingdir=/srv", "--config.entrypoint=/bin/app", "--config.entrypoint=--flag", "--config.cmd=serve")

	server := httptest.NewServer(ggcr.New(ggcr.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	remote := server.Listener.Addr().String() + "/team/app"
	for _, args := range [][]string{
		{"docker-archive:" + dir + "/saved.tar:app:1"},
		{"oci-archive:" + dir + "/oci.tar"},
		{"oci:" + dir + "/zstd:1", "--dest-compress-format=zstd"},
		{"docker://" + remote + ":oci", "--dest-tls-verify=false"},
		{"docker://" + remote + ":docker", "--dest-tls-verify=false", "--format=v2s2"},
	} {
		run(t, "skopeo", append([]string{"--insecure-policy", "--tmpdir", dir, "copy", "oci:" + image}, args...)...)
	}
	saved := must(os.ReadFile(dir + "/saved.tar"))
	unpacked := t.TempDir()
	run(t, "tar", "-C", unpacked, "-xf", dir+"/saved.tar")

	disks := map[string]bool{}
	for _, source := range []string{
		dir + "/layout", dir + "/zstd", dir + "/oci.tar", dir + "/saved.tar", unpacked,
		writeFile(t, gzipped(saved)), writeFile(t, zstded(saved)), remote + ":oci", remote + ":docker",
	} {
		s := newStore(t)
		var info Info
		if filepath.IsAbs(source) {
			info = mustImport(t, s, source, "app")
		} else {
			info = mustPull(t, s, source)
		}
		require.Equal(t, testConfig, info.Config, source)
		require.Equal(t, map[string]string{"bin/app": "app\n", "bin/link": "-> app", "changed": "22\n"}, contents(t, s, info.Name))
		requireHolds(t, s, 1, 2)
		disks[info.DiskID+digestOf(must(os.ReadFile(s.diskPath(info.DiskID))))] = true
	}
	require.Len(t, disks, 1)
}

func TestImportOfARootTarball(t *testing.T) {
	// Neither name means anything in a plain root.
	root := tarOf(file("./a", "1"), file(".wh.a", "2"), file("manifest.json", `[{"name":"x"}]`))
	forms := map[string][]byte{
		"gzip in two members":    slices.Concat(gzipped(root[:700]), gzipped(root[700:])),
		"gzip padded with zeros": append(gzipped(root), make([]byte, 5000)...),
		"zstd after a skipped":   append([]byte("\x50\x2a\x4d\x18\x01\x00\x00\x00x"), zstded(root)...),
	}
	for kind, compress := range compressions {
		forms[kind] = compress(root)
	}
	for kind, data := range forms {
		t.Run(kind, func(t *testing.T) {
			s := newStore(t)
			info := mustImport(t, s, writeFile(t, data), "app")
			require.Equal(t, digestOf(root), info.Digest)
			require.Zero(t, info.Config)
			require.Equal(t, map[string]string{"a": "1", ".wh.a": "2", "manifest.json": `[{"name":"x"}]`}, contents(t, s, "app"))
		})
	}
}

func TestImportOfGNUTarsFormats(t *testing.T) {
	long := strings.Repeat("long/", 40) + "name"
	dir := writeFolder(t, map[string][]byte{long: []byte("1"), "holes": []byte("start")})
	require.NoError(t, os.Truncate(dir+"/holes", 3<<20))
	for _, format := range []string{"gnu", "posix"} {
		s, archive := newStore(t), t.TempDir()+"/root.tar.gz"
		run(t, "tar", "-C", dir, "--format="+format, "--sparse", "-czf", archive, ".")
		require.Less(t, mustImport(t, s, archive, "app").Size, int64(2<<20), "holes stay holes")
		require.Equal(t, readFolder(t, dir), contents(t, s, "app"))
	}
}

func TestImportOfAFolderFollowsNoLink(t *testing.T) {
	outside := writeFolder(t, map[string][]byte{"private": []byte("not for the guest")})
	dir := writeFolder(t, map[string][]byte{"a/b": []byte(noise(70000)), "odd \n\xff": nil, ".wh.a": nil})
	require.NoError(t, os.Symlink(outside, dir+"/link"))
	require.NoError(t, os.Link(dir+"/a/b", dir+"/twin"))
	require.NoError(t, os.Mkdir(dir+"/empty", 0o755))
	require.NoError(t, unix.Mkfifo(dir+"/manifest.json", 0o644))
	want := readFolder(t, dir)
	require.NoError(t, unix.Mknod(dir+"/socket", unix.S_IFSOCK|0o644, 0))

	s := newStore(t)
	info := mustImport(t, s, dir, "app")
	require.Equal(t, want, contents(t, s, "app"))
	require.Equal(t, info.DiskID, mustImport(t, s, dir, "again").DiskID)
}

func TestALayoutCannotReadOutsideItself(t *testing.T) {
	b := blobs{}
	image := b.addImage(layered(tarOf(file("a", "1"))))
	dir, outside := writeFolder(t, b.layout(image)), t.TempDir()
	require.NoError(t, os.Rename(dir+"/blobs", outside+"/blobs"))
	require.NoError(t, os.Symlink(outside+"/blobs", dir+"/blobs"))
	require.ErrorContains(t, failImport(t, newStore(t), dir), "escapes")
}

// savedArchive returns the files of a docker save archive with an image per name.
// Each holds its name in the file "name".
func savedArchive(names ...string) map[string][]byte {
	files := map[string][]byte{}
	var images []savedImage
	for _, name := range names {
		layer := tarOf(file("name", name))
		config := layered(layer).configJSON()
		id := strings.TrimPrefix(digestOf(config), "sha256:")
		files[id+".json"], files[id+"/layer.tar"] = config, layer
		images = append(images, savedImage{Config: id + ".json", RepoTags: []string{name}, Layers: []string{id + "/layer.tar"}})
	}
	files["manifest.json"] = must(json.Marshal(images))
	return files
}

func TestTheNamePicksOneOfSeveralImages(t *testing.T) {
	b := blobs{}
	layout := b.layout(tagged(holding(file("name", "app:1"))(b), "1"), tagged(holding(file("name", "app:2"))(b), "2"))
	for _, files := range []map[string][]byte{layout, savedArchive("app:1", "app:2")} {
		s, archive := newStore(t), writeFile(t, archiveOf(files))
		require.ErrorContains(t, failImport(t, s, archive), "several images")
		for _, name := range []string{"app:2", "app:1"} {
			mustImport(t, s, archive, name)
			require.Equal(t, map[string]string{"name": name}, contents(t, s, name))
		}
	}
}

func TestAChangedDockerArchiveIsRefused(t *testing.T) {
	for _, suffix := range []string{".json", "layer.tar"} {
		files := savedArchive("app:1")
		for name, data := range files {
			if strings.HasSuffix(name, suffix) && name != "manifest.json" {
				files[name] = append(data, ' ')
			}
		}
		require.ErrorIs(t, failImport(t, newStore(t), writeFile(t, archiveOf(files))), ErrDigest, suffix)
	}
}

func TestImportExplainsWhatItCannotRead(t *testing.T) {
	s := newStore(t)
	require.ErrorIs(t, failImport(t, s, t.TempDir()+"/missing"), fs.ErrNotExist)
	for says, path := range map[string]string{
		"holds no files":   t.TempDir(),
		"image store":      s.dir,
		"not a tar":        writeFile(t, []byte(strings.Repeat("text\n", 200))),
		"xz and bzip2":     writeFile(t, []byte("\xfd7zXZ\x00")),
		"invalid header":   writeFile(t, append(gzipped(tarOf(file("a", ""))), "\x00\x00 and some more text"...)),
		"invalid checksum": writeFile(t, flip(gzipped(bigLayer))),
		"must be 1.x":      writeFolder(t, map[string][]byte{"oci-layout": []byte(`{"imageLayoutVersion":"2.0.0"}`)}),
	} {
		require.ErrorContains(t, failImport(t, s, path), says)
	}
	_, err := s.Import(t.Context(), writeFile(t, bigLayer), "app@"+digestOf(nil), nil)
	require.ErrorIs(t, err, ErrName)
}

func TestImportFromAPipe(t *testing.T) {
	archive := archiveOf(savedArchive("app:1"))
	for _, whole := range []bool{false, true} {
		s, pipe := newStore(t), t.TempDir()+"/pipe"
		require.NoError(t, unix.Mkfifo(pipe, 0o600))
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			w := must(os.OpenFile(pipe, os.O_WRONLY, 0))
			defer w.Close()
			if whole {
				must(w.Write(archive))
				return
			}
			// The pipe holds less than this, so the import has started to read.
			_, err := w.Write(half(bigLayer))
			assert.NoError(t, err)
			cancel()
			<-t.Context().Done()
		}()
		_, err := s.Import(ctx, pipe, "app", nil)
		cancel()
		if whole {
			require.NoError(t, err)
			require.Equal(t, map[string]string{"name": "app:1"}, contents(t, s, "app"))
		} else {
			require.ErrorIs(t, err, context.Canceled)
			requireHolds(t, s, 0, 0)
		}
	}
}

func TestAWaitForAPipesWriterCanBeCancelled(t *testing.T) {
	pipe := t.TempDir() + "/pipe"
	require.NoError(t, unix.Mkfifo(pipe, 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := newStore(t).Import(ctx, pipe, "app", nil)
	require.ErrorIs(t, err, context.Canceled)
}
