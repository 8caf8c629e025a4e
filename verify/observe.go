package verify

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

func vmmOf(box *bulkhead.Sandbox) string { return fmt.Sprint("/proc/", box.Info().PID) }

// field returns the rest of the line that starts with name, in a file under /proc.
func field(path, name string) string {
	_, rest, found := strings.Cut("\n"+readFile(path), "\n"+name)
	if !found {
		ensure(fmt.Errorf("%s has no %s", path, name))
	}
	rest, _, _ = strings.Cut(rest, "\n")
	return strings.TrimSpace(rest)
}

func number(text string) (n int64) {
	must(fmt.Sscan(text, &n))
	return n
}

func sameUser(a, b string) bool { return field(a+"/status", "Uid:") == field(b+"/status", "Uid:") }

// memoryHolds searches all the writable memory of a VMM, and so its guest's too.
func memoryHolds(box *bulkhead.Sandbox, text string) bool {
	memory := must(os.Open(vmmOf(box) + "/mem"))
	defer memory.Close()
	pagemap := must(os.Open(vmmOf(box) + "/pagemap"))
	defer pagemap.Close()
	found := false
	search := func(start, end int64) { found = found || holds(memory, start, end, text) }
	for line := range strings.Lines(readFile(vmmOf(box) + "/maps")) {
		fields := strings.Fields(line)
		span, access, inode := fields[0], fields[1], fields[4]
		if access != "rw-p" {
			continue
		}
		var start, end int64
		must(fmt.Sscanf(span, "%x-%x", &start, &end))
		if inode == "0" {
			eachTouched(pagemap, start, end, search)
		} else {
			search(start, end)
		}
	}
	return found
}

// eachTouched calls use for the parts of an anonymous mapping that have pages. The rest
// holds only zeros, and would take a fault for each page to read.
func eachTouched(pagemap *os.File, start, end int64, use func(start, end int64)) {
	// From Documentation/admin-guide/mm/pagemap.rst.
	const entrySize, presentOrSwapped = 8, 3 << 62
	page := int64(os.Getpagesize())
	entries := make([]byte, (end-start)/page*entrySize)
	must(pagemap.ReadAt(entries, start/page*entrySize))
	from := start
	for at := start; at <= end; at += page {
		if at < end && le.Uint64(entries[(at-start)/page*entrySize:])&presentOrSwapped != 0 {
			continue
		}
		if from < at {
			use(from, at)
		}
		from = at + page
	}
}

// searchStep is small, since a search clears a buffer for each mapping or extent.
const searchStep = 64 << 10

// holds searches a part of a file.
func holds(f *os.File, start, end int64, text string) bool {
	buffer := make([]byte, min(int64(searchStep+len(text)), end-start))
	for ; start < end; start += searchStep {
		n, err := f.ReadAt(buffer[:min(int64(len(buffer)), end-start)], start)
		if bytes.Contains(buffer[:n], []byte(text)) {
			return true
		}
		ensure(ignoring(io.EOF, err))
	}
	return false
}

// treeHolds searches every file under root, and skips their holes.
func treeHolds(root, text string) (found bool) {
	var seen []fs.FileInfo
	ensure(filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil || found || !info.Mode().IsRegular() || slices.ContainsFunc(seen, func(other fs.FileInfo) bool { return os.SameFile(info, other) }) {
			return err
		}
		seen = append(seen, info)
		f := must(os.Open(path))
		defer f.Close()
		eachExtent(f, func(start, end int64) { found = found || holds(f, start, end, text) })
		return nil
	}))
	return found
}

// eachExtent calls use for the parts of a file that are not holes.
func eachExtent(f *os.File, use func(start, end int64)) {
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		ensure(ignoring(unix.ENXIO, err))
		if err != nil {
			return
		}
		end = must(f.Seek(start, unix.SEEK_HOLE))
		use(start, end)
	}
}
