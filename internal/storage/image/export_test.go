package image

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// changedTree is what changedImage unpacks to.
var changedTree = map[string]string{"etc/b": "2", "etc/c": "3", "twin": "2", "link": "-> etc/c"}

// changedImage ends in two layers that are the same, since they change nothing.
func changedImage(t *testing.T) string {
	return layoutOf(t, recipe{config: testConfig, layers: [][]byte{
		tarOf(folder("etc"), file("etc/a", "1"), file("etc/b", "2"), folder("gone"), file("gone/big", noise(1<<20))),
		tarOf(file("etc/.wh.a", ""), file(".wh.gone", ""), file("etc/c", "3"), hardLink("twin", "etc/b"), symlink("link", "etc/c")),
		tarOf(), tarOf(),
	}})
}

func exported(t testing.TB, s *Store, name string) []byte {
	var out bytes.Buffer
	require.NoError(t, s.Export(t.Context(), acquire(t, s, name), &out))
	return out.Bytes()
}

// extracted returns the folder of an archive's layout.
func extracted(t testing.TB, archive []byte) string {
	dir := t.TempDir()
	run(t, "tar", "-C", dir, "-xf", writeFile(t, archive))
	return dir
}

func unpackedByUmoci(t *testing.T, image string) map[string]string {
	root := filepath.Join(t.TempDir(), "root")
	run(t, "umoci", "raw", "unpack", "--rootless", "--image", image, root)
	return readFolder(t, root)
}

// copiedBySkopeo returns an OCI layout's image, which skopeo has checked against every digest.
func copiedBySkopeo(t *testing.T, source string) string {
	image := t.TempDir() + ":copy"
	run(t, "skopeo", "--insecure-policy", "--tmpdir", t.TempDir(), "copy", "--src-tls-verify=false", source, "oci:"+image)
	return image
}

func TestOtherToolsReadAnExport(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, changedImage(t), "app:1")
	archive := exported(t, s, "app:1")
	require.Equal(t, changedTree, unpackedByUmoci(t, extracted(t, archive)+":1"))
	path := writeFile(t, archive)
	require.Equal(t, changedTree, unpackedByUmoci(t, copiedBySkopeo(t, "docker-archive:"+path+":app:1")))

	text, err := exec.CommandContext(t.Context(), "skopeo", "--tmpdir", t.TempDir(), "inspect", "--config", "oci-archive:"+path+":1").Output()
	require.NoError(t, err)
	var config packedConfig
	require.NoError(t, json.Unmarshal(text, &config))
	require.Equal(t, testConfig, config.Config)
	require.Equal(t, hostPlatform, config.String())
	require.Len(t, config.History, 4)
}

func TestAnExportImportsBackAndExportsAlike(t *testing.T) {
	s, other := newStore(t), newStore(t)
	info := mustImport(t, s, changedImage(t), "app:1")
	archive := exported(t, s, "app:1")
	back := mustImport(t, other, writeFile(t, archive), "app:1")
	require.Equal(t, changedTree, contents(t, other, "app:1"))
	require.Equal(t, info.Config, back.Config)
	require.Equal(t, info.History, back.History)
	require.Equal(t, digestOf(archive), digestOf(exported(t, other, "app:1")))
}

func TestAKeysExportHasTheKeysName(t *testing.T) {
	s, source := newStore(t), changedImage(t)
	mustImport(t, s, source, "app:1")
	owned := mustImport(t, s, source, must(OwnedName("ci", "app:1"))).Name
	require.Equal(t, digestOf(exported(t, s, "app:1")), digestOf(exported(t, s, owned)))
}

func TestAFormatOneImageExports(t *testing.T) {
	archive := exported(t, openFixture(t, formatOne), "registry.example.com/app:1")
	require.Equal(t, map[string]string{"bin/app": "app\n", "bin/twin": "app\n", "link": "-> bin/app"}, unpackedByUmoci(t, extracted(t, archive)+":1"))
	require.Equal(t, testConfig, mustImport(t, newStore(t), writeFile(t, archive), "app").Config)
}

func TestAnExportThatBrokeOffIsNoImage(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, changedImage(t), "app:1")
	var part []byte
	err := s.Export(t.Context(), acquire(t, s, "app:1"), writerFunc(func(data []byte) (int, error) {
		if len(part) > 1<<19 {
			return 0, &os.PathError{Op: "write", Err: syscall.ENOSPC}
		}
		part = append(part, data...)
		return len(data), nil
	}))
	require.ErrorIs(t, err, syscall.ENOSPC)
	require.ErrorIs(t, failImport(t, newStore(t), writeFile(t, part)), ErrTruncated)
}
