// Package iov does vectored I/O without allocating, so that a busy VMM makes
// no garbage. It trusts its caller.
package iov

import (
	"io"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MaxParts is the most buffers passed to the kernel at once. Where each call is
// one message, the caller must keep within it.
const MaxParts = 128

// maxWrite is the most given to one write of a file. For each page that it fills, Linux
// may check up to 2 MiB of what is still to come.
const maxWrite = 128 << 10

// A Range is the Len bytes of Parts that follow the first Skip.
type Range struct {
	Parts     [][]byte
	Skip, Len int
}

// All returns the whole of parts.
func All(parts [][]byte) Range {
	r := Range{Parts: parts}
	for _, p := range parts {
		r.Len += len(p)
	}
	return r
}

// Cut splits r after n bytes.
func (r Range) Cut(n int) (head, tail Range) {
	return Range{r.Parts, r.Skip, n}, Range{r.Parts, r.Skip + n, r.Len - n}
}

// each calls f on r's pieces, in order, until it returns false.
func (r Range) each(f func([]byte) bool) {
	skip, left := r.Skip, r.Len
	for _, p := range r.Parts {
		skipped := min(skip, len(p))
		p = p[skipped:]
		p = p[:min(len(p), left)]
		skip, left = skip-skipped, left-len(p)
		if len(p) > 0 && (!f(p) || left == 0) {
			return
		}
	}
}

// Clear zeroes r.
func (r Range) Clear() { r.each(func(p []byte) bool { clear(p); return true }) }

func (r Range) vectors(vecs *[MaxParts]unix.Iovec) (n int) {
	r.each(func(p []byte) bool {
		vecs[n] = unix.Iovec{Base: &p[0], Len: uint64(len(p))}
		n++
		return n < MaxParts
	})
	return n
}

func (r Range) call(trap uintptr, fd int, offset int64) (int, error) {
	var vecs [MaxParts]unix.Iovec
	count := r.vectors(&vecs)
	for {
		n, _, errno := unix.Syscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&vecs)), uintptr(count), uintptr(offset), 0, 0)
		if errno == 0 {
			return int(n), nil
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}

func (r Range) whole(trap uintptr, fd int, offset int64, most int) error {
	for r.Len > 0 {
		piece, _ := r.Cut(min(r.Len, most))
		n, err := piece.call(trap, fd, offset)
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrUnexpectedEOF
		}
		_, r = r.Cut(n)
		offset += int64(n)
	}
	return nil
}

// ReadAt fills all of r from fd at offset.
func (r Range) ReadAt(fd int, offset int64) error { return r.whole(unix.SYS_PREADV, fd, offset, r.Len) }

// WriteAt writes all of r to fd at offset.
func (r Range) WriteAt(fd int, offset int64) error {
	return r.whole(unix.SYS_PWRITEV, fd, offset, maxWrite)
}

// Read is one readv into r.
func (r Range) Read(fd int) (int, error) { return r.call(unix.SYS_READV, fd, 0) }

// WritePacket is one pwritev of r, for a device such as a tap that ignores the
// offset. It spares a seccomp filter from allowing writev too.
func (r Range) WritePacket(fd int) (int, error) { return r.call(unix.SYS_PWRITEV, fd, 0) }

// Send is one sendmsg of r that neither blocks nor raises SIGPIPE.
func (r Range) Send(socket int) (int, error) {
	var vecs [MaxParts]unix.Iovec
	msg := unix.Msghdr{Iov: &vecs[0], Iovlen: uint64(r.vectors(&vecs))}
	n, _, errno := unix.Syscall(unix.SYS_SENDMSG, uintptr(socket), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
