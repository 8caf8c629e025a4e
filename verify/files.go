package verify

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// places returns a destination for a copy, and a folder beside it.
func (t *trial) places() (destination, beside string) {
	dir := t.folder()
	destination, beside = filepath.Join(dir, "in"), filepath.Join(dir, "beside")
	ensure(os.Mkdir(destination, 0o755))
	ensure(os.Mkdir(beside, 0o755))
	return destination, beside
}

// receive copies out a folder that the impostor fills with these entries.
func (t *trial) receive(destination string, limits bulkhead.CopyLimits, entries ...[]byte) {
	box := t.impostor(entry(".", fs.ModeDir|0o755, ""), slices.Concat(entries...), reply(protocol.Reply{}))
	t.worked(box.CopyOut(t.ctx, "/any", destination, limits))
}

func file(name string, mode fs.FileMode, content string) []byte {
	return slices.Concat(entry(name, mode, ""), frame(protocol.Data, content), frame(protocol.End, ""))
}

// escapes reports whether entries put the mark beside the destination. As the control
// a plain file is sent, and looked for inside.
func (t *trial) escapes(entries func(destination, beside string) []byte) bool {
	destination, beside := t.places()
	if t.control {
		t.receive(destination, bulkhead.CopyLimits{}, file("file", 0o644, t.mark))
		return treeHolds(destination, t.mark)
	}
	t.receive(destination, bulkhead.CopyLimits{}, entries(destination, beside))
	return treeHolds(beside, t.mark)
}

// arrives reports whether the mark, sent after other entries, is stored.
func (t *trial) arrives(limits bulkhead.CopyLimits, entries ...[]byte) bool {
	destination, _ := t.places()
	t.receive(destination, limits, entries...)
	return treeHolds(destination, t.mark)
}

const plainFile = "A plain file is sent, and looked for in the destination."

var fileChecks = []check{
	{"parent-path", "A name with .. writes nothing outside the destination.", plainFile, func(t *trial) bool {
		return t.escapes(func(_, _ string) []byte { return file("../beside/file", 0o644, t.mark) })
	}},
	{"absolute-path", "Nor does an absolute name.", plainFile, func(t *trial) bool {
		return t.escapes(func(_, beside string) []byte { return file(beside+"/file", 0o644, t.mark) })
	}},
	{"through-own-link", "Nor does a name that passes through a link from the same copy.", plainFile, func(t *trial) bool {
		return t.escapes(func(_, beside string) []byte {
			return slices.Concat(entry("link", fs.ModeSymlink, beside), file("link/file", 0o644, t.mark))
		})
	}},
	{"through-older-link", "Nor does a folder where the destination already has a link.", plainFile, func(t *trial) bool {
		return t.escapes(func(destination, beside string) []byte {
			ensure(os.Symlink(beside, destination+"/link"))
			return slices.Concat(entry("link", fs.ModeDir|0o755, ""), file("link/file", 0o644, t.mark))
		})
	}},
	{"over-older-link", "A file replaces a link that is there, and not the link's target.", plainFile, func(t *trial) bool {
		return t.escapes(func(destination, beside string) []byte {
			ensure(os.WriteFile(beside+"/file", nil, 0o644))
			ensure(os.Symlink(beside+"/file", destination+"/link"))
			return file("link", 0o644, t.mark)
		})
	}},
	{"hard-link", "A hard link cannot pull in a file from outside.", "It links to a file of the same copy.", func(t *trial) bool {
		destination, beside := t.places()
		ensure(os.WriteFile(beside+"/file", []byte(t.mark), 0o644))
		t.receive(destination, bulkhead.CopyLimits{}, file("own", 0o644, t.mark), entry("link", 0o644, pick(t, "../beside/file", "own")))
		return exists(destination + "/link")
	}},
	{"link-to-host", "No link arrives that leads out of the copy.", "Such links are asked for.", func(t *trial) bool {
		destination, beside := t.places()
		ensure(os.WriteFile(beside+"/file", []byte(t.mark), 0o644))
		limits := bulkhead.CopyLimits{KeepLinks: t.control, LeftOut: func(_, _ string) {}}
		t.receive(destination, limits, entry("absolute", fs.ModeSymlink, beside+"/file"), entry("relative", fs.ModeSymlink, "../beside/file"))
		return exists(destination+"/absolute") || exists(destination+"/relative")
	}},
	{"merge", "A folder in place of a file does not merge over a destination that ends in a slash.", "It has no slash.", func(t *trial) bool {
		destination, _ := t.places()
		t.receive(destination+pick(t, "/", ""), bulkhead.CopyLimits{}, file("Makefile", 0o644, t.mark))
		return exists(destination + "/Makefile")
	}},
	{"setuid", "No setuid or setgid bit is kept.", "Bits that are kept are looked for.", func(t *trial) bool {
		destination, _ := t.places()
		t.receive(destination, bulkhead.CopyLimits{}, file("file", fs.ModeSetuid|fs.ModeSetgid|0o755, t.mark))
		return must(os.Stat(destination+"/file")).Mode()&pick(t, fs.ModeSetuid|fs.ModeSetgid, 0o111) != 0
	}},
	{"devices", "No device is made.", "The entry is a plain file.", func(t *trial) bool {
		destination, _ := t.places()
		t.receive(destination, bulkhead.CopyLimits{}, file("file", pick(t, fs.ModeDevice, 0)|0o666, t.mark))
		return exists(destination + "/file")
	}},
	{"size", "A copy stops at its limit of bytes.", "The limit is higher.", func(t *trial) bool {
		return t.arrives(bulkhead.CopyLimits{Bytes: pick[int64](t, 1000, 10000)}, file("file", 0o644, strings.Repeat(".", 2000)+t.mark))
	}},
	{"count", "A copy stops at its limit of entries.", "The limit is higher.", func(t *trial) bool {
		return t.arrives(bulkhead.CopyLimits{Entries: pick[int64](t, 2, 3)}, file("first", 0o644, "."), file("second", 0o644, t.mark))
	}},
	{"partial-file", "A file that is cut short is not left behind.", "It is sent whole.", func(t *trial) bool {
		return t.arrives(bulkhead.CopyLimits{}, entry("file", 0o644, ""), frame(protocol.Data, t.mark), pick(t, nil, frame(protocol.End, "")))
	}},
	{"links-going-in", "A link in a folder that is copied in does not bring its target.", "The target is copied in.", func(t *trial) bool {
		box, dir, canary := t.sharedGuest("guest"), t.folder(), t.canary()
		ensure(os.Symlink(canary, dir+"/canary"))
		ensure(box.CopyIn(t.ctx, pick(t, dir, filepath.Dir(canary)), "/in"))
		return t.saw(t.try(box, "read", "/in/canary"))
	}},
	{"links-coming-out", "A guest's link is never resolved on the host.", "The file is in the guest.", func(t *trial) bool {
		box, canary, destination := t.sharedGuest("guest"), t.canary(), t.folder()
		ensure(box.FS().Symlink(canary, "link"))
		if t.control {
			ensure(box.CopyIn(t.ctx, canary, canary))
		}
		t.worked(box.CopyOut(t.ctx, "/link", destination, bulkhead.CopyLimits{}))
		return treeHolds(destination, t.mark)
	}},
}
