package layer

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

type cleaner interface {
	require.TestingT
	Cleanup(func())
}

func newFile(t cleaner) int {
	fd, err := unix.MemfdCreate("layer", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func withTable(t cleaner, size int64, table []byte) int {
	fd := newFile(t)
	_, err := unix.Pwrite(fd, table, size)
	require.NoError(t, err)
	return fd
}

func table(numbers ...uint64) []byte {
	data, _ := binary.Append([]byte("BHLAYER\x00"), binary.LittleEndian, numbers)
	return data
}

const tableSize = 16 * BlockSize

func TestTableHasTheDocumentedBytes(t *testing.T) {
	fd := newFile(t)
	require.NoError(t, WriteTable(fd, tableSize, []Extent{{0, 4096}, {8192, tableSize}}))
	got := make([]byte, 100)
	n, err := unix.Pread(fd, got, tableSize)
	require.NoError(t, err)
	assert.Equal(t, table(1, tableSize, 2, 0, 4096, 8192, tableSize), got[:n])
}

func TestTheLongestTableFits(t *testing.T) {
	const size = 10_001 * BlockSize
	var extents []Extent
	for at := int64(0); at < size; at += 2 * BlockSize {
		extents = append(extents, Extent{at, at + BlockSize})
	}
	fd := newFile(t)
	require.NoError(t, WriteTable(fd, size, extents))
	got, err := ReadTable(fd, size)
	require.NoError(t, err)
	assert.Equal(t, extents, got)
	length, err := unix.Seek(fd, 0, unix.SEEK_END)
	require.NoError(t, err)
	assert.Equal(t, MaxFileSize(size), length)
}

var badTables = map[string][]byte{
	"none":             nil,
	"no magic":         append([]byte("x"), table(1, tableSize, 0)[1:]...),
	"format 0":         table(0, tableSize, 0),
	"another size":     table(1, tableSize+BlockSize, 0),
	"huge count":       table(1, tableSize, 1<<62),
	"cut short":        table(1, tableSize, 2, 0, 4096),
	"empty extent":     table(1, tableSize, 1, 4096, 4096),
	"past the end":     table(1, tableSize, 1, 0, tableSize+BlockSize),
	"negative":         table(1, tableSize, 1, 1<<63, 4096),
	"part of a block":  table(1, tableSize, 1, 0, 512),
	"out of order":     table(1, tableSize, 2, 8192, 12288, 0, 4096),
	"extents touching": table(1, tableSize, 2, 0, 4096, 4096, 8192),
}

func TestBadTablesAreRefused(t *testing.T) {
	for name, data := range badTables {
		_, err := ReadTable(withTable(t, tableSize, data), tableSize)
		assert.ErrorIs(t, err, ErrCorrupt, name)
	}
	_, err := ReadTable(withTable(t, tableSize, table(2, tableSize, 0)), tableSize)
	assert.ErrorIs(t, err, ErrVersion)
	_, err = OpenChain(tableSize, slices.Repeat([]int{withTable(t, tableSize, table(1, tableSize, 0))}, MaxDepth+1))
	assert.ErrorIs(t, err, ErrCorrupt)
}

func FuzzTable(f *testing.F) {
	f.Add(table(1, tableSize, 2, 0, 4096, 8192, tableSize))
	for _, data := range badTables {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		fd := withTable(t, tableSize, data)
		extents, err := ReadTable(fd, tableSize)
		if err != nil {
			return
		}
		chain, err := OpenChain(tableSize, []int{fd})
		require.NoError(t, err)
		require.Equal(t, extents, chain.levels[0].blocks.extents())
		require.NoError(t, chain.ReadAt([][]byte{make([]byte, tableSize)}, 0))
	})
}

const modelBlocks = 16

// modelExtents is the plainest way from a flag for each block to a list.
func modelExtents(blocks []bool) (list []Extent) {
	for i, on := range blocks {
		if on && i > 0 && blocks[i-1] {
			list[len(list)-1].End += BlockSize
		} else if on {
			list = append(list, Extent{int64(i) * BlockSize, int64(i+1) * BlockSize})
		}
	}
	return list
}

func TestExtentsBehaveAsSets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		flags := rapid.SliceOfN(rapid.Bool(), modelBlocks, modelBlocks)
		a, b := flags.Draw(t, "a"), flags.Draw(t, "b")
		either, both, onlyA := make([]bool, modelBlocks), make([]bool, modelBlocks), make([]bool, modelBlocks)
		for i := range a {
			either[i], both[i], onlyA[i] = a[i] || b[i], a[i] && b[i], a[i] && !b[i]
		}
		require.True(t, slices.Equal(modelExtents(either), Union(modelExtents(a), modelExtents(b))))
		require.Equal(t, modelExtents(onlyA), Subtract(modelExtents(a), modelExtents(b)))
		met := slices.DeleteFunc(modelExtents(a), func(e Extent) bool { return Intersect([]Extent{e}, modelExtents(b)) == nil })
		require.True(t, slices.Equal(met, Meeting(modelExtents(a), modelExtents(b))))
		require.Equal(t, modelExtents(both), Intersect(modelExtents(a), modelExtents(b)))
	})
}

func TestCoalesceFillsTheLeastThatWillDo(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		list := modelExtents(rapid.SliceOfN(rapid.Bool(), 0, 200).Draw(t, "blocks"))
		gap, limit := rapid.Int64Range(0, 3).Draw(t, "gap")*BlockSize, rapid.IntRange(1, 40).Draw(t, "limit")
		var gaps []int64
		for i := 1; i < len(list); i++ {
			gaps = append(gaps, list[i].Start-list[i-1].End)
		}
		want := Total(list)
		for slices.Sort(gaps); len(gaps) > 0 && (gaps[0] <= gap || len(gaps) >= limit); gaps = gaps[1:] {
			want += gaps[0]
		}
		got := Coalesce(list, gap, limit)
		require.LessOrEqual(t, len(got), limit)
		require.Equal(t, list, Intersect(got, list))
		require.Equal(t, want, Total(got))
	})
}

func TestBlockSetAcrossWordsAndChunks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set, model := blockSet{}, make([]bool, 3*chunkBlocks)
		for range rapid.IntRange(1, 12).Draw(t, "steps") {
			start := rapid.IntRange(0, len(model)).Draw(t, "start")
			end, on := rapid.IntRange(start, len(model)).Draw(t, "end"), rapid.Bool().Draw(t, "on")
			set.mark(Extent{int64(start) * BlockSize, int64(end) * BlockSize}, on)
			for i := start; i < end; i++ {
				model[i] = on
			}
		}
		require.Equal(t, modelExtents(model), set.extents())
		for i, same := len(model)-1, 0; i >= 0; i-- {
			same++
			if i+1 < len(model) && model[i+1] != model[i] {
				same = 1
			}
			if has, n := set.run(int64(i)*BlockSize, (len(model)-i)*BlockSize); has != model[i] || n != same*BlockSize {
				t.Fatalf("%d blocks from %d should be %t, not %d bytes %t", same, i, model[i], n, has)
			}
		}
	})
}

func TestZerosTakeNoSpace(t *testing.T) {
	data := make([]byte, 8*BlockSize+5)
	data[3*BlockSize+7], data[len(data)-1] = 1, 2
	fd := newFile(t)
	require.NoError(t, WriteSparse(fd, data, BlockSize))
	got := make([]byte, len(data))
	_, err := unix.Pread(fd, got, BlockSize)
	require.NoError(t, err)
	assert.Equal(t, data, got)
	first, err := unix.Seek(fd, 0, unix.SEEK_DATA)
	require.NoError(t, err)
	assert.EqualValues(t, 4*BlockSize, first)
}

func TestFailedWriteLeavesTheOldContent(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_RDWR, 0)
	require.NoError(t, err)
	defer full.Close()
	old, below := bytes.Repeat([]byte{7}, BlockSize), withTable(t, tableSize, table(1, tableSize, 1, 0, BlockSize))
	require.NoError(t, WriteSparse(below, old, 0))
	chain, err := OpenChain(tableSize, []int{below})
	require.NoError(t, err)
	disk, got := NewDisk(chain, int(full.Fd())), make([]byte, BlockSize)
	assert.ErrorIs(t, disk.WriteAt([][]byte{got}, 0), unix.ENOSPC)
	assert.ErrorIs(t, disk.Finish(), unix.ENOSPC)
	require.NoError(t, disk.ReadAt([][]byte{got}, 0))
	assert.Equal(t, old, got)
}

// Every snapshot must read as the disk did then, whatever has happened since.
func TestDiskAndItsSnapshotsMatchAModel(t *testing.T) {
	const size = modelBlocks * BlockSize
	type snapshot struct {
		layers  []int
		content []byte
	}
	rapid.Check(t, func(t *rapid.T) {
		open := func(layers []int) *Chain {
			chain, err := OpenChain(size, layers)
			require.NoError(t, err)
			return chain
		}
		read := func(chain *Chain) []byte {
			got, cut := bytes.Repeat([]byte{0xee}, size), rapid.IntRange(0, size).Draw(t, "cut")
			require.NoError(t, chain.ReadAt([][]byte{got[:cut], got[cut:]}, 0))
			return got
		}
		span := func() (int, int) {
			start := rapid.IntRange(0, modelBlocks-1).Draw(t, "start")
			return start * BlockSize, rapid.IntRange(start+1, min(start+6, modelBlocks)).Draw(t, "end") * BlockSize
		}
		model, top := make([]byte, size), newFile(t)
		disk, taken := NewDisk(open(nil), top), []snapshot{{nil, make([]byte, size)}}
		base := taken[0]
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				start, end := span()
				copy(model[start:], bytes.Repeat([]byte{rapid.ByteRange(0, 3).Draw(t, "fill")}, end-start))
				require.NoError(t, disk.WriteAt([][]byte{model[start:end]}, int64(start)))
			},
			"discard": func(*rapid.T) {
				start, end := span()
				copy(model[start:], base.content[start:end])
				require.NoError(t, disk.Discard(int64(start), int64(end-start)))
			},
			"a snapshot that fails": func(*rapid.T) { require.NoError(t, disk.Finish()) },
			"snapshot": func(*rapid.T) {
				var below *Chain
				layers := slices.Clone(base.layers)
				if len(layers) > 2 {
					keep, limit, merged := rapid.IntRange(0, len(layers)-2).Draw(t, "keep"), rapid.IntRange(1, 8).Draw(t, "limit"), newFile(t)
					require.NoError(t, open(layers).Merge(merged, keep, limit))
					layers = append(layers[:keep], merged)
					below = open(layers)
					require.LessOrEqual(t, len(below.levels[keep].blocks.extents()), limit)
				}
				require.NoError(t, disk.Finish())
				base = snapshot{append(layers, top), slices.Clone(model)}
				taken, top = append(taken, base), newFile(t)
				disk.Advance(below, base.layers[len(layers)], top)
			},
			"": func(t *rapid.T) { require.True(t, bytes.Equal(model, read(&disk.Chain))) },
		})
		for _, s := range taken {
			require.True(t, bytes.Equal(s.content, read(open(s.layers))))
		}
	})
}
