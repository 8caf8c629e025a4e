package image

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// flatDisk applies all the layers to one tree, as format 1 did.
func flatDisk(t *testing.T, layers [][]byte) []byte {
	f := must(os.Create(filepath.Join(t.TempDir(), "disk")))
	defer f.Close()
	tree := newTree(erofs.NewWriter(f), &budget{Limits: Limits{}.withDefaults()})
	for _, data := range layers {
		require.NoError(t, tree.apply(t.Context(), bytes.NewReader(data), ociLayer))
	}
	require.NoError(t, tree.disk.Finish(tree.root))
	return must(os.ReadFile(f.Name()))
}

// stackedDisk is flatDisk with a delta for each layer but the first, and with no store.
func stackedDisk(t *testing.T, layers [][]byte) []byte {
	dir, base := t.TempDir(), must(os.Open(writeFile(t, flatDisk(t, layers[:1]))))
	defer base.Close()
	stack := layer.NewStack(int(base.Fd()), must(base.Stat()).Size())
	for _, data := range layers[1:] {
		f := must(os.CreateTemp(dir, ""))
		t.Cleanup(func() { f.Close() })
		w, root, err := erofs.NewDeltaWriter(f, must(erofs.NewReader(stack, stack.Size)))
		require.NoError(t, err)
		tree := &tree{root: root, disk: w, budget: &budget{Limits: Limits{}.withDefaults()}}
		require.NoError(t, tree.apply(t.Context(), bytes.NewReader(data), ociLayer))
		require.NoError(t, w.Finish(root))
		stack = must(stack.With(int(f.Fd()), must(f.Stat()).Size()))
	}
	return must(io.ReadAll(io.NewSectionReader(stack, 0, stack.Size)))
}

// listDisk gives the superblock's count of inodes, and a line with all there is to know of each path.
func listDisk(disk []byte) []string {
	r := must(erofs.NewReader(bytes.NewReader(disk), int64(len(disk))))
	lines, firstName := []string{fmt.Sprint(binary.LittleEndian.Uint64(disk[1040:]))}, map[erofs.Address]string{}
	var walk func(name string, a erofs.Address)
	walk = func(name string, a erofs.Address) {
		in := must(r.Inode(a))
		if firstName[a] == "" {
			firstName[a] = name
		}
		lines = append(lines, fmt.Sprintf("%q %o %d:%d %d links=%d first=%q %d:%d %.20s", name, in.Mode, in.UID, in.GID, in.Mtime.UnixNano(),
			in.Links, firstName[a], in.Major, in.Minor, hashID(fmt.Sprint(in.Xattrs, in.Target, string(must(io.ReadAll(r.Content(in))))))))
		if in.IsDir() {
			for _, e := range must(r.List(in)) {
				walk(path.Join(name, e.Name), e.Address)
			}
		}
	}
	walk("/", r.Root)
	return lines
}

// wildLayers draws what no builder would write: entries in any order and again, paths through
// links, hard links to earlier layers, and folders whose attributes and listings grow and shrink
// across blocks. Every content, target and attribute has a token of its own.
func wildLayers(t *testing.T, seed uint64) (layers [][]byte) {
	random, tokens := rand.New(rand.NewPCG(seed, 1)), 0
	token := func() string {
		tokens++
		return fmt.Sprintf("<token %d>", tokens)
	}
	somewhere := func() string {
		name := "."
		for range 1 + random.IntN(3) {
			name = path.Join(name, fmt.Sprint(random.IntN(3)))
		}
		return name
	}
	scratch := must(os.Create(filepath.Join(t.TempDir(), "disk")))
	defer scratch.Close()
	trial := newTree(erofs.NewWriter(scratch), &budget{Limits: Limits{}.withDefaults()})
	for range 6 {
		var entries []entry
		trial.fresh, trial.pruned = map[dirent]struct{}{}, map[*erofs.Node]struct{}{}
		try := func(e entry) {
			e = e.owner(random.IntN(3), 0).at(time.Unix(random.Int64N(1<<32), random.Int64N(1e9)))
			if e.Typeflag != tar.TypeSymlink && random.IntN(3) == 0 {
				e = e.xattr("user.a", token()+strings.Repeat("v", []int{0, 20, 4000, 5000}[random.IntN(4)]))
			}
			if trial.applyEntry(t.Context(), &e.Header, strings.NewReader(e.content), ociLayer) == nil {
				entries = append(entries, e)
			}
		}
		for range random.IntN(30) {
			name := somewhere()
			switch kind := random.IntN(20); {
			case kind < 4:
				try(folder(path.Dir(name)))
			case kind < 8:
				try(file(name+"f", token()+noise(random.IntN(9000))))
			case kind < 13:
				for range 4 {
					try(hardLink(somewhere()+"f", somewhere()+"f"))
				}
			case kind == 13:
				try(symlink(name+"f", token()+strings.Repeat("t", 4060*random.IntN(2))))
			case kind == 14:
				try([]entry{symlink(name, "/"+somewhere()), file(name, token()), folder(name + "f")}[random.IntN(3)])
			case kind == 15:
				for i := range random.IntN(60) {
					try(file(fmt.Sprintf("%s/%0200d", name, i), ""))
				}
			case kind == 16:
				try(file(path.Join(name, opaqueMarker), ""))
			default:
				try(file(path.Join(path.Dir(name), whiteoutPrefix+path.Base(name)+"f"[:random.IntN(2)]), ""))
			}
		}
		layers = append(layers, tarOf(entries...))
	}
	return layers
}

var tokenPattern = regexp.MustCompile(`<token \d+>`)

func tokensOn(disk []byte) []string {
	return slices.Sorted(slices.Values(tokenPattern.FindAllString(string(disk), -1)))
}

func TestDeltasGiveTheFlatDisksTreeAndNothingDeleted(t *testing.T) {
	for seed := range rounds(25) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			layers := wildLayers(t, seed)
			flat, stacked := flatDisk(t, layers), stackedDisk(t, layers)
			require.Equal(t, listDisk(flat), listDisk(stacked))
			require.Equal(t, tokensOn(flat), tokensOn(stacked))
			run(t, "fsck.erofs", writeFile(t, stacked))
		})
	}
}

func TestAFormatOneImageIsWrittenAsOneLayer(t *testing.T) {
	s := openFixture(t, formatOne)
	img := must(s.Acquire("registry.example.com/app:1"))
	defer img.Close()
	require.Equal(t, listDisk(wholeDisk(img)), listDisk(flatDisk(t, writtenLayers(t, s, img.Name))))
}

func TestADamagedDiskIsRefusedOrRead(t *testing.T) {
	disk := flatDisk(t, [][]byte{tarOf(folder("d").xattr("user.a", "1"), file("d/a", ""), symlink("l", "d"), folder("d/e"))})
	var walk func(r *erofs.Reader, a erofs.Address, depth int) error
	walk = func(r *erofs.Reader, a erofs.Address, depth int) error {
		in, err := r.Inode(a)
		if err != nil || !in.IsDir() || depth == 4 {
			return err
		}
		entries, err := r.List(in)
		for i := 0; err == nil && i < len(entries); i++ {
			err = walk(r, entries[i].Address, depth+1)
		}
		return err
	}
	refused := 0
	for i := erofs.BlockSize; i < erofs.BlockSize+800; i++ {
		for _, bits := range []byte{0x01, 0x10, 0xff} {
			disk[i] ^= bits
			r := must(erofs.NewReader(bytes.NewReader(disk), int64(len(disk))))
			if err := walk(r, r.Root, 0); err != nil {
				require.ErrorIs(t, err, erofs.ErrCorrupt)
				refused++
			}
			disk[i] ^= bits
		}
	}
	require.Greater(t, refused, 100)
}
