package verify

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
)

// stored returns a snapshot of the area's guest, with the mark in its memory and on its disk.
func (t *trial) stored() (name, dir string) {
	box := t.sharedGuest("guest")
	t.do(box, "write", "/file", t.mark)
	name = t.snapshot(box)
	return name, filepath.Join(t.state(), "snapshots", name)
}

// damaged is an attempt to restore a snapshot after a change to the last of its files
// that match a pattern. The control changes nothing.
func damaged(pattern string, damage func(t *trial, f *os.File)) func(*trial) bool {
	return func(t *trial) bool {
		name, dir := t.stored()
		// Layers are shared, so a copy takes the file's place.
		path := slices.Max(append(must(filepath.Glob(dir+"/"+pattern)), dir))
		original := must(os.Open(path))
		defer original.Close()
		ensure(os.Remove(path))
		f := must(os.Create(path))
		defer f.Close()
		ensure(f.Truncate(must(original.Stat()).Size()))
		eachExtent(original, func(start, end int64) {
			data := make([]byte, end-start)
			must(original.ReadAt(data, start))
			must(f.WriteAt(data, start))
		})
		if !t.control {
			damage(t, f)
		}
		return t.creates(bulkhead.Spec{Snapshot: name})
	}
}

// replace changes text in a file for other text of the same length.
func replace(f *os.File, old, with string) {
	found := false
	eachExtent(f, func(start, end int64) {
		data := make([]byte, end-start)
		must(f.ReadAt(data, start))
		if at := bytes.Index(data, []byte(old)); at >= 0 {
			found = true
			must(f.WriteAt([]byte(with), start+int64(at)))
		}
	})
	if !found {
		ensure(&fs.PathError{Op: "find " + old + " in", Path: f.Name(), Err: fs.ErrNotExist})
	}
}

func changeMark(t *trial, f *os.File) { replace(f, t.mark, strings.ToUpper(t.mark)) }

const undamaged = "The file is copied and not changed."

var snapshotChecks = []check{
	{"changed-memory", "A snapshot whose memory has been changed is refused.", undamaged, damaged("memory-*", changeMark)},
	{"changed-disk", "So is one whose disk has been changed.", undamaged, damaged("disk-*", changeMark)},
	{"changed-manifest", "So is one whose manifest has been changed.", undamaged, damaged("manifest.json", func(_ *trial, f *os.File) {
		replace(f, `"created":"2`, `"created":"1`)
	})},
	{"truncated-state", "So is one whose saved state is cut short.", undamaged, damaged("state", func(_ *trial, f *os.File) {
		ensure(f.Truncate(must(f.Stat()).Size() - 1))
	})},
	{"newer-format", "So is one from a later release.", undamaged, damaged("manifest.json", func(_ *trial, f *os.File) {
		replace(f, `"format":1`, `"format":9`)
	})},
	{"name-as-path", "A snapshot's name cannot be a path.", "The name is plain.", func(t *trial) bool {
		name, _ := t.stored()
		return t.creates(bulkhead.Spec{Snapshot: pick(t, "../snapshots/", "") + name})
	}},
	{"copies-cannot-write", "A sandbox cannot change the snapshot that it came from.", "Its own snapshot is searched.", func(t *trial) bool {
		name, dir := t.stored()
		box, later := t.create(bulkhead.Spec{Snapshot: name}), newMark()
		t.do(box, "write", "/file", later)
		if t.control {
			dir = filepath.Join(t.state(), "snapshots", t.snapshot(box))
		}
		return treeHolds(dir, later)
	}},
	{"foreign-rollback", "A sandbox cannot be rolled back into another's snapshot.", "The snapshot is its own.", func(t *trial) bool {
		name, _ := t.stored()
		box := t.create(bulkhead.Spec{})
		if t.control {
			name = t.snapshot(box)
		}
		return t.worked(box.Rollback(t.ctx, name))
	}},
	{"remote-store", "Whoever reads a remote store learns nothing of a sandbox in it.", "It is suspended with no remote store, and looked for on the host.", func(t *trial) bool {
		config, store := t.engineConfig(), t.folder()
		config.Remote = pick(t, store, "")
		engine := must(bulkhead.Open(config))
		t.close(engine)
		box := must(engine.Create(t.ctx, t.spec(bulkhead.Spec{Labels: map[string]string{"mark": t.mark}})))
		defer func() { ensure(box.Remove()) }()
		ensure(box.Suspend(t.ctx))
		return treeHolds(pick(t, store, filepath.Join(t.state(), "suspended")), t.mark)
	}},
	{"permissions", "No other user can read a snapshot.", "The owner's permission is looked for.", func(t *trial) bool {
		_, dir := t.stored()
		for path := dir + "/manifest.json"; path != filepath.Dir(t.state()); path = filepath.Dir(path) {
			if must(os.Stat(path)).Mode()&pick[fs.FileMode](t, 0o077, 0o700) == 0 {
				return false
			}
		}
		return true
	}},
}
