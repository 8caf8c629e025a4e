package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// The cases follow layer.md of the OCI image specification.
func TestLayersApplyInOrder(t *testing.T) {
	base := tarOf(folder("d"), file("d/old", "1"), folder("d/sub"), file("d/sub/old", "2"), file("f", "3"))
	opaque := file("d/"+opaqueMarker, "")
	for name, c := range map[string]struct {
		top  []entry
		want map[string]string
	}{
		"whiteouts of a file and a folder": {
			[]entry{file(".wh.f", ""), file("d/.wh.sub", "")}, map[string]string{"d/old": "1"},
		},
		"an opaque marker first": {
			[]entry{opaque, file("d/sub/new", "4")}, map[string]string{"d/sub/new": "4", "f": "3"},
		},
		"an opaque marker last": {
			[]entry{file("d/sub/new", "4"), opaque}, map[string]string{"d/sub/new": "4", "f": "3"},
		},
		"an opaque root": {[]entry{file(opaqueMarker, ""), file("g", "4")}, map[string]string{"g": "4"}},
		"a whiteout spares its own layer": {
			[]entry{file("f", "4"), file(".wh.f", ""), file("d/new", "5"), file(".wh.d", "")},
			map[string]string{"f": "4", "d/new": "5"},
		},
		"whiteouts of nothing": {
			[]entry{file(".wh.d", ""), file("x/.wh.y", ""), file("f/.wh.y", ""), file(".wh.", ""), file(".wh...", "")},
			map[string]string{"f": "3"},
		},
		"types replace each other": {[]entry{file("d", "4"), folder("f")}, map[string]string{"d": "4", "f": "/"}},
		"a hard link outlives its target": {
			[]entry{hardLink("g", "f"), hardLink("h", "/d/old"), file("f", "4"), file(".wh.d", "")},
			map[string]string{"f": "4", "g": "3", "h": "1"},
		},
		"paths stay inside the root": {
			[]entry{
				file(".wh.d", ""), file("../../up", "4"), file("/abs", "5"),
				symlink("out", "../../tmp"), file("out/a", "6"), symlink("x/abs", "/tmp"), file("x/abs/b", "7"),
			},
			map[string]string{"f": "3", "up": "4", "abs": "5", "out": "-> ../../tmp", "x/abs": "-> /tmp", "tmp/a": "6", "tmp/b": "7"},
		},
		"a file replaces a link, not its target": {
			[]entry{file(".wh.d", ""), symlink("l", "f"), file("l", "4")}, map[string]string{"f": "3", "l": "4"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			mustImport(t, s, layoutOf(t, layered(base, tarOf(c.top...))), "app")
			require.Equal(t, c.want, contents(t, s, "app"))
		})
	}
}

func TestALayerMayBeEmptyOrLackItsEndMarker(t *testing.T) {
	s, layer := newStore(t), tarOf(file("a", "1"))
	mustImport(t, s, layoutOf(t, layered(nil, tarOf(), layer[:len(layer)-2*tarBlock])), "app")
	require.Equal(t, map[string]string{"a": "1"}, contents(t, s, "app"))
}

func TestWhatALaterLayerRemovesIsNotOnTheDisk(t *testing.T) {
	s := newStore(t)
	mustImport(t, s, layoutOf(t, layered(
		tarOf(file("a", "removed"), file("b", "kept"), file("c", "replaced"), symlink("link", "pointed"),
			file("d/named", "nested").xattr("user.a", "attribute"), file("d/twin", "linked"), hardLink("twin", "d/twin")),
		tarOf(file(".wh.a", ""), file("c", ""), file(".wh.d", ""), file(".wh.link", "")),
	)), "app")
	disk := must(os.ReadFile(rawDisk(t, s, "app")))
	for text, want := range map[string]bool{
		"removed": false, "replaced": false, "pointed": false, "named": false, "nested": false, "attribute": false, "kept": true, "linked": true,
	} {
		require.Equal(t, want, bytes.Contains(disk, []byte(text)), text)
	}
}

func TestAttributesOfTheBuildHostAreLeftOut(t *testing.T) {
	e := file("a", "").xattr("trusted.overlay.redirect", "/x").xattr("security.selinux", "x").
		xattr("com.apple.provenance", "x").xattr("user.kept", "1")
	xattrs, _ := keptXattrs(&e.Header)
	require.Len(t, xattrs, 1)
	require.Equal(t, "user.kept", xattrs[0].Name)
}

// randomImage draws layers over few names, so that their entries collide. A layer
// lists each folder before what it holds, and no path twice, as builders do.
// After an opaque marker that is not first in its folder, umoci leaves the time of
// unpacking on the folders that it prunes, so lateMarkers rules out comparing times.
func randomImage(seed uint64, lateMarkers bool) recipe {
	random := rand.New(rand.NewPCG(seed, 0))
	dress := func(e entry) entry {
		e = e.mode(0o700|random.Int64N(0o10000)).owner(random.IntN(3), random.IntN(3)).
			at(time.Unix(random.Int64N(1<<32), random.Int64N(1e9)))
		if e.Typeflag != tar.TypeSymlink && random.IntN(3) == 0 {
			e = e.xattr(fmt.Sprint("user.", random.IntN(2)), noise(1+random.IntN(9)))
		}
		return e
	}
	var r recipe
	for range 4 {
		entries := []entry{dress(folder("."))}
		var files []string
		var fill func(dir string)
		fill = func(dir string) {
			for place, i := range random.Perm(5) {
				name := path.Join(dir, fmt.Sprint(i))
				switch kind := random.IntN(16); {
				case kind < 7 && strings.Count(name, "/") < 2:
					entries = append(entries, dress(folder(name)))
					fill(name)
				case kind == 7 || kind == 8:
					entries, files = append(entries, dress(file(name, noise(random.IntN(9000))))), append(files, name)
				case kind == 9:
					entries = append(entries, dress(symlink(name, fmt.Sprint("/missing/", i))))
				case kind == 10 && len(files) > 0:
					entries = append(entries, hardLink(name, files[random.IntN(len(files))]))
				case kind == 11:
					entries = append(entries, file(path.Join(dir, fmt.Sprint(whiteoutPrefix, i)), ""))
				case kind >= 14 && (lateMarkers && i == 0 || !lateMarkers && place == 0):
					entries = append(entries, file(path.Join(dir, opaqueMarker), ""))
				}
			}
		}
		fill(".")
		r.layers = append(r.layers, tarOf(entries...))
	}
	return r
}

func rounds(usual uint64) uint64 {
	if os.Getenv("BULKHEAD_SOAK") != "" {
		return 20 * usual
	}
	return usual
}

// The host tests compare metadata too.
func TestRandomLayersGiveUmocisFiles(t *testing.T) {
	for seed := range rounds(12) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s, layout, bundle := newStore(t), layoutOf(t, randomImage(seed, true)), t.TempDir()
			run(t, "umoci", "unpack", "--rootless", "--image", layout, bundle)
			mustImport(t, s, layout, "app")
			require.Equal(t, readFolder(t, bundle+"/rootfs"), contents(t, s, "app"))
		})
	}
}
