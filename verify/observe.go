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
	for line := range strings.Lines(readFile(vmmOf(box) + "/maps")) {
		var start, end int64
		var access string
		must(fmt.Sscanf(line[:strings.IndexByte(line, ' ')+5], "%x-%x %s", &start, &end, &access))
		if access == "rw-p" && holds(memory, start, end, text) {
			return true
		}
	}
	return false
}

// holds searches a part of a file.
func holds(f *os.File, start, end int64, text string) bool {
	buffer := make([]byte, mib+len(text))
	for ; start < end; start += mib {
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
		if ensure(ignoring(unix.ENXIO, err)); err != nil {
			return
		}
		end = must(f.Seek(start, unix.SEEK_HOLE))
		use(start, end)
	}
}
