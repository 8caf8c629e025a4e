package vmm

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// mapOver replaces whole pages with a private view of fd.
func mapOver(pages []byte, fd int, offset int64) error { return mapFixed(pages, fd, offset, 0) }

func mapZeros(pages []byte) error { return mapFixed(pages, -1, 0, unix.MAP_ANONYMOUS) }

func mapFixed(pages []byte, fd int, offset int64, flags int) error {
	_, err := unix.MmapPtr(fd, offset, unsafe.Pointer(&pages[0]), uintptr(len(pages)),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_NORESERVE|flags)
	if err != nil {
		return fmt.Errorf("map over guest memory: %w", err)
	}
	return nil
}

// From linux/fs.h.
const (
	pagemapScan = 0xc0606610

	pageIsFile    = 1 << 2
	pageIsPresent = 1 << 3
	pageIsSwapped = 1 << 4
	pageIsPFNZero = 1 << 5
)

type pmScanArg struct {
	size, flags, start, end, walkEnd, vec, vecLen, maxPages       uint64
	categoryInverted, categoryMask, categoryAnyOfMask, returnMask uint64
}

type pageRegion struct{ start, end, categories uint64 }

// writtenPages returns the parts of data that are anonymous. It fails with
// ENOTTY before Linux 6.7.
func writtenPages(pagemap int, data []byte) (written []layer.Extent, err error) {
	regions := make([]pageRegion, min(len(data)/pageSize, 512))
	var pinner runtime.Pinner // the kernel gets the address as a number
	pinner.Pin(&regions[0])
	defer pinner.Unpin()

	base := addressOf(data)
	arg := pmScanArg{
		size: uint64(unsafe.Sizeof(pmScanArg{})), start: base, end: base + uint64(len(data)),
		vec: uint64(uintptr(unsafe.Pointer(&regions[0]))), vecLen: uint64(len(regions)),
		categoryInverted: pageIsFile | pageIsPFNZero, categoryMask: pageIsFile | pageIsPFNZero,
		categoryAnyOfMask: pageIsPresent | pageIsSwapped,
	}
	for arg.start < arg.end {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(pagemap), pagemapScan, uintptr(unsafe.Pointer(&arg)))
		if errno != 0 {
			return nil, errno
		}
		for _, r := range regions[:n] {
			written = layer.Append(written, layer.Extent{Start: int64(r.start - base), End: int64(r.end - base)})
		}
		arg.start = arg.walkEnd
	}
	return written, nil
}

// writtenPagesSlowly reads an entry for each page, as described in Linux's
// Documentation/admin-guide/mm/pagemap.rst. It also counts the shared zero page.
func writtenPagesSlowly(pagemap int, data []byte) (written []layer.Extent, err error) {
	const file, swapped, present = 1 << 61, 1 << 62, 1 << 63
	buf := make([]byte, min(len(data)/pageSize*8, 32<<10))
	for at, size := int64(0), int64(len(data)); at < size; {
		entries := buf[:min(int64(len(buf)), (size-at)/pageSize*8)]
		if err := iov.All([][]byte{entries}).ReadAt(pagemap, (int64(addressOf(data))+at)/pageSize*8); err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, at = entries[8:], at+pageSize {
			if e := binary.NativeEndian.Uint64(entries); e&(present|swapped) != 0 && e&file == 0 {
				written = layer.Append(written, layer.Extent{Start: at, End: at + pageSize})
			}
		}
	}
	return written, nil
}
