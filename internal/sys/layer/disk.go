package layer

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
)

// Disk is a chain under a private top that takes all writes. It is a blk.Disk
// with blocks of BlockSize, and is not safe for concurrent use.
type Disk struct {
	Chain
	marks *marks // nil unless it is to outlive a crash
}

// NewDisk puts the empty file top over chain.
func NewDisk(chain *Chain, top int) *Disk {
	return &Disk{Chain: Chain{chain.size, append(chain.levels, level{top, blockSet{}})}}
}

func (d *Disk) top() *level { return &d.levels[len(d.levels)-1] }

// WriteAt implements blk.Disk.
func (d *Disk) WriteAt(bufs [][]byte, offset int64) error {
	data := iov.All(bufs)
	if err := data.WriteAt(d.top().fd, offset); err != nil {
		return err
	}
	d.mark(Extent{offset, offset + int64(data.Len)}, true)
	return nil
}

// Discard frees a range of the top. Older content may show through again.
func (d *Disk) Discard(offset, length int64) error {
	d.mark(Extent{offset, offset + length}, false)
	err := unix.Fallocate(d.top().fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil // a discard is only a hint
	}
	return err
}

// Finish makes the top's file a whole layer. The disk can still go on as it was.
func (d *Disk) Finish() error { return WriteTable(d.top().fd, d.size, d.top().blocks.extents()) }

// Advance follows Finish. It puts the empty file top over the old top, which is read
// through frozen from now on. If below is not nil, it replaces the layers under
// that one, and must read the same.
func (d *Disk) Advance(below *Chain, frozen, top int) {
	d.marks = nil
	old := level{frozen, d.top().blocks}
	d.levels = d.levels[:len(d.levels)-1]
	if below != nil {
		d.levels = below.levels
	}
	d.levels = append(d.levels, old, level{top, blockSet{}})
}
