package vmm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// ErrKernel means that a file cannot be booted.
var ErrKernel = api.ErrKernel

// From linux/elf.h.
const (
	elfIdent       = "\x7fELF\x02\x01\x01" // 64 bits, little-endian, version 1
	elfHeaderSize  = 64
	elfSegmentSize = 56
	etExec         = 2
	emX8664        = 62
	ptLoad         = 1
	pfW            = 2

	maxSegments = 32
)

type segment struct {
	offset, addr, fileSize, memorySize uint64
	writable                           bool
}

// loadKernel puts an ELF kernel in memory and returns its entry point. Whole
// pages are mapped, not copied, so that all guests share those they only read.
func (m *memory) loadKernel(kernel int) (entry uint64, segments []segment, err error) {
	entry, segments, err = parseKernel(kernel, uint64(len(m.low())))
	if err != nil {
		return 0, nil, err
	}
	for _, s := range segments {
		var mapped uint64
		if (s.addr|s.offset)%pageSize == 0 {
			mapped = s.fileSize &^ (pageSize - 1)
		}
		// The last byte is read first: touching a mapping past the file's end would be fatal.
		if err := readKernel(kernel, m.data[s.addr+s.fileSize-1:][:1], s.offset+s.fileSize-1); err != nil {
			return 0, nil, err
		}
		if err := readKernel(kernel, m.data[s.addr+mapped:s.addr+s.fileSize], s.offset+mapped); err != nil {
			return 0, nil, err
		}
		if mapped > 0 {
			if err := mapOver(m.data[s.addr:][:mapped], kernel, int64(s.offset)); err != nil {
				return 0, nil, err
			}
			m.noteUnsaved(layer.Extent{Start: int64(s.addr), End: int64(s.addr + mapped)})
		}
	}
	return entry, segments, nil
}

// prefaultBoot spares the guest an exit for each page that Linux is sure to write.
func (m *Machine) prefaultBoot(segments []segment) {
	for _, s := range segments {
		if start, end := int64(s.addr), int64(s.addr+s.memorySize); s.writable && s.memorySize <= 4<<20 {
			m.Prefault(start, end)
		}
	}
	// It fills in 64 bytes for each page, in whole 2 MiB just below the last two of RAM.
	const huge = 2 << 20
	if size := m.memory.size(); size >= 64*huge {
		end := size&^(huge-1) - huge
		m.Prefault(end-size/pageSize*64, end)
	}
}

// parseKernel returns the segments that have content, all within ram bytes.
func parseKernel(kernel int, ram uint64) (entry uint64, segments []segment, err error) {
	le := binary.LittleEndian
	header := make([]byte, elfHeaderSize)
	if err := readKernel(kernel, header, 0); err != nil {
		return 0, nil, err
	}
	count := int(le.Uint16(header[56:]))
	switch {
	case string(header[:len(elfIdent)]) != elfIdent:
		return 0, nil, fmt.Errorf("%w: it is not a 64-bit ELF file; use a vmlinux, not a bzImage", ErrKernel)
	case le.Uint16(header[16:]) != etExec || le.Uint16(header[18:]) != emX8664:
		return 0, nil, fmt.Errorf("%w: it is not an x86-64 executable", ErrKernel)
	case le.Uint16(header[54:]) != elfSegmentSize || count > maxSegments:
		return 0, nil, fmt.Errorf("%w: its table of segments is corrupt", ErrKernel)
	}
	table := make([]byte, count*elfSegmentSize)
	if err := readKernel(kernel, table, le.Uint64(header[32:])); err != nil {
		return 0, nil, err
	}
	entry, entered := le.Uint64(header[24:]), false
	for ; len(table) > 0; table = table[elfSegmentSize:] {
		s := segment{offset: le.Uint64(table[8:]), addr: le.Uint64(table[24:]), fileSize: le.Uint64(table[32:]), memorySize: le.Uint64(table[40:])}
		s.writable = le.Uint32(table[4:])&pfW != 0
		switch {
		case le.Uint32(table) != ptLoad || s.fileSize == 0:
			continue
		case s.fileSize > s.memorySize || s.addr < kernelFloor || s.offset > maxKernelFile || s.addr > identityMapped || s.memorySize > identityMapped-s.addr:
			return 0, nil, fmt.Errorf("%w: it has a segment out of place at %#x", ErrKernel, s.addr)
		case s.addr+s.memorySize > ram:
			return 0, nil, fmt.Errorf("%w: it needs more than %d MiB of memory", ErrKernel, ram>>20)
		}
		entered = entered || entry-s.addr < s.fileSize
		segments = append(segments, s)
	}
	if !entered {
		return 0, nil, fmt.Errorf("%w: its entry point is in none of its segments", ErrKernel)
	}
	return entry, segments, nil
}

const maxKernelFile = 4 << 30

func readKernel(kernel int, p []byte, offset uint64) error {
	err := iov.All([][]byte{p}).ReadAt(kernel, int64(min(offset, 2*maxKernelFile)))
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: the file is truncated", ErrKernel)
	}
	if err != nil {
		return fmt.Errorf("read the kernel: %w", err)
	}
	return nil
}
