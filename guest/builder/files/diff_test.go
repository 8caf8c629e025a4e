package files

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func layerOf(t *testing.T, d Diff) ([]string, map[string]*tar.Header) {
	t.Helper()
	var layer bytes.Buffer
	require.NoError(t, d.Write(&layer))
	return readTar(t, layer.Bytes())
}

func TestALayerHasWhatDiffers(t *testing.T) {
	for name, c := range map[string]struct{ old, now, want string }{
		"nothing":             {"a/b=1 c->a d=2 e==d", "a/b=1 c->a d=2 e==d", ""},
		"a new file":          {"a/b/c=1", "a/b/c=1 a/b/d=2", "a/ a/b/ a/b/d=2"},
		"only the content":    {"a=1", "a=2", "a=2"},
		"a link's target":     {"a->b", "a->c", "a->c"},
		"removals":            {"a/b/c=1 a/d=2 a/e=3", "a/e=3", "a/ a/.wh.b= a/.wh.d="},
		"a file for a folder": {"a/b=1", "a=1", "a=1"},
		"a folder for a file": {"a=1", "a/b=1", "a/ a/b=1"},
		"a folder for a link": {"a->c c/b=1", "a/b=1 c/b=1", "a/ a/b=1"},
		"a new hard link":     {"d/a=1", "d/a=1 e==d/a", "d/ d/a=1 e==d/a"},
		"a renamed hard link": {"d/a=1 e==d/a", "d/a=1 f==d/a", ".wh.e= f=1 d/ d/a==f"},
		"a removed hard link": {"a=1 b==a", "a=1", ".wh.b="},
		"equal files joined":  {"a=1 b=1", "a=1 b==a", "a=1 b==a"},
		"a name of any bytes": {"", "\xff\x01=1", "\xff\x01=1"},
	} {
		t.Run(name, func(t *testing.T) {
			items, _ := layerOf(t, Diff{Old: plant(t, strings.Fields(c.old)...), New: plant(t, strings.Fields(c.now)...)})
			assert.Equal(t, c.want, strings.Join(items, " "))
		})
	}
}

func TestALayerKeepsMetadata(t *testing.T) {
	items := []string{"mode=1", "time=1", "dated/", "passed/", "socket=1"}
	old, now := plant(t, items...), plant(t, items...)
	require.NoError(t, unix.Chmod(now+"/mode", 0o4711))
	require.NoError(t, setTime(now+"/time", longAgo.Add(time.Nanosecond)))
	require.NoError(t, setTime(now+"/dated", time.Unix(5, 0)))
	require.NoError(t, os.WriteFile(now+"/passed/draft", nil, 0o600))
	require.NoError(t, os.Remove(now+"/passed/draft"))
	require.NoError(t, unix.Mkfifo(now+"/fifo", 0o600))
	require.NoError(t, os.Remove(now+"/socket"))
	require.NoError(t, unix.Mknod(now+"/socket", unix.S_IFSOCK|0o600, 0))

	listed, headers := layerOf(t, Diff{Old: old, New: now})
	assert.Equal(t, []string{"dated/", "fifo", "mode=1", ".wh.socket=", "time=1"}, listed)
	assert.EqualValues(t, 0o4711, headers["mode"].Mode)
	assert.EqualValues(t, tar.TypeFifo, headers["fifo"].Typeflag)
	assert.Equal(t, longAgo.UnixNano()+1, headers["time"].ModTime.UnixNano())
}

func TestALayerLeavesOutWhatIsHidden(t *testing.T) {
	d := Diff{Hidden: []string{"/etc/hosts", "/etc/resolv.conf", "/dev"}}
	d.Old = plant(t, "etc->private", "private/hosts=image", "private/resolv.conf=image", "dev/null=image", "kept=1")
	d.New = plant(t, "etc->private", "private/hosts=agent", "dev/", "kept=1", "new=2")
	items, _ := layerOf(t, d)
	assert.Equal(t, []string{"new=2"}, items)

	d.Whole = true
	items, _ = layerOf(t, d)
	assert.Equal(t, []string{"dev/", "dev/null=image", "etc->private", "kept=1", "new=2", "private/", "private/hosts=image", "private/resolv.conf=image"}, items)
}

func TestTheUpperFolderSaysWhereToLook(t *testing.T) {
	d := Diff{
		Old:   plant(t, "a/seen=1", "a/unseen=1", "b/linked=1", "b/twin==b/linked", "m/n/file=1"),
		New:   plant(t, "a/seen=2", "a/unseen=2", "b/linked=2", "b/twin==b/linked", "m/n/file=2"),
		Upper: plant(t, "a/seen=2"),
	}
	items, _ := layerOf(t, d)
	assert.Equal(t, []string{"a/", "a/seen=2"}, items)

	d.Indexed, d.Mounted = true, []string{"/m/n"}
	items, _ = layerOf(t, d)
	assert.Equal(t, []string{"a/", "a/seen=2", "b/", "b/linked=2", "b/twin==b/linked", "m/", "m/n/", "m/n/file=2"}, items)
}

func TestScaffoldingMayLieInAFolderThatNothingTouched(t *testing.T) {
	d := Diff{
		Old: plant(t, "usr/bin/sh=1"), New: plant(t, "new=2", "usr/bin/sh=1"), Upper: plant(t, "new=2"),
		Hidden: []string{"/usr/local/absent"},
	}
	items, _ := layerOf(t, d)
	assert.Equal(t, []string{"new=2"}, items)
}

func TestANameThatLooksLikeARemovalIsRefused(t *testing.T) {
	err := Diff{Old: plant(t), New: plant(t, "a/.wh.b=1")}.Write(io.Discard)
	assert.ErrorContains(t, err, `"/a/.wh.b" cannot be in an image`)
}
