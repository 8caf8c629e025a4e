// Package ext4 formats empty ext4 file systems in sparse files.
//
// It writes only the blocks that are not zero, so a format costs a few writes
// whatever the size. It never reads a file system: once a guest has had a disk,
// the disk is hostile.
//
// Field offsets and constants follow Linux's fs/ext4/ext4.h and
// include/linux/jbd2.h.
package ext4

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"
)

const (
	// MinSize is the size of the smallest disk, in bytes.
	MinSize = 16 << 20
	// MaxSize is the size of the largest disk, in bytes.
	MaxSize = 1 << 40

	// This many of the longest names still fit in the root's one block.
	maxDirs = 15
	maxName = 255

	lostAndFound = "lost+found"
)

var le = binary.LittleEndian

// Options says what a new file system holds. The zero value gives one with no
// journal and nothing in it but lost+found.
type Options struct {
	// Journal adds a journal and a spare superblock, for a disk that must
	// survive its guest's crash.
	Journal bool
	// Dirs names up to 15 empty folders to make in the root, owned by root
	// with mode 0755.
	Dirs []string
	// RootMode holds the root folder's permission, setgid and sticky bits.
	// Zero means 0755.
	RootMode fs.FileMode
}

// Format discards what the regular file f holds and makes it an empty file
// system of size bytes. It does not sync f.
func Format(f *os.File, size int64, opts Options) error {
	if size < MinSize || size > MaxSize {
		return fmt.Errorf("a disk of %d bytes is out of range; choose from 16 MiB to 1 TiB", size)
	}
	if err := opts.check(); err != nil {
		return err
	}
	if err := resize(f, size); err != nil {
		return fmt.Errorf("format disk: %w", err)
	}
	v := &volume{geometry: newGeometry(size, opts), opts: opts, now: time.Now().Unix()}
	rand.Read(v.uuid[:])
	rand.Read(v.hashSeed[:])
	for _, r := range v.runs() {
		if _, err := f.WriteAt(r.data, int64(r.block)*blockSize); err != nil {
			return fmt.Errorf("format disk: %w", err)
		}
	}
	return nil
}

func (o Options) check() error {
	if o.RootMode&^(fs.ModeDir|fs.ModePerm|fs.ModeSetgid|fs.ModeSticky) != 0 {
		return fmt.Errorf("root mode %v holds more than permission, setgid and sticky bits", o.RootMode)
	}
	if len(o.Dirs) > maxDirs {
		return fmt.Errorf("a new disk can hold %d folders, not %d", maxDirs, len(o.Dirs))
	}
	taken := []string{".", "..", lostAndFound}
	for _, name := range o.Dirs {
		if name == "" || len(name) > maxName || strings.ContainsAny(name, "/\x00") {
			return fmt.Errorf("folder name %q must have 1 to %d bytes, with no slash or NUL", name, maxName)
		}
		if slices.Contains(taken, name) {
			return fmt.Errorf("folder name %q is taken", name)
		}
		taken = append(taken, name)
	}
	return nil
}

// resize leaves f as one hole.
func resize(f *os.File, size int64) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	// Only when needed: an ext4 host flushes a file on close once it has been
	// truncated to nothing.
	if info.Size() > 0 {
		if err := f.Truncate(0); err != nil {
			return err
		}
	}
	return f.Truncate(size)
}

// volume is one file system being made.
type volume struct {
	geometry
	opts     Options
	now      int64
	uuid     [16]byte
	hashSeed [16]byte
}

// run is data for consecutive blocks.
type run struct {
	block uint32
	data  []byte
}

// runs returns everything in the file system that is not zero.
func (v *volume) runs() []run {
	descriptors := v.descriptors()
	runs := []run{
		{0, slices.Concat(v.superblock(0), descriptors, v.blockBitmap(0), v.inodeBitmap(), v.inodeTable())},
		{v.firstDirBlock(), append(v.dirBlocks(), v.journalSuperblock()...)},
	}
	if v.backupGroup != 0 {
		runs = append(runs, run{v.backupGroup * blocksPerGroup, append(v.superblock(v.backupGroup), descriptors...)})
	}
	if last := v.groups - 1; last > 0 {
		runs = append(runs, run{v.blockBitmapBlock(last), v.blockBitmap(last)})
	}
	return runs
}
