package jailer

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// orders tell the child how to finish its jail. They arrive on its standard input.
//
// They are also the proof that the parent-death signal will come. The child arms
// it before exec, and the parent sends the orders only after that exec. So a
// child that has its orders was armed while its parent lived, and any other
// reads the end of the pipe and gives up.
type orders struct {
	off     layers
	outlive bool
	limits  Limits
	files   uint32 // descriptors below this are the program's
	stdin   uint32 // the descriptor to move to 0, if not 0
	program uint32 // the descriptor that the helper stage executes, if not 0
	filter  []unix.SockFilter
}

const (
	ordersVersion   = 1
	ordersSize      = 49 // without the filter
	instructionSize = 8
)

func (o *orders) send(fd int) error {
	le := binary.LittleEndian
	b := make([]byte, 0, ordersSize+instructionSize*len(o.filter))
	for _, v := range [...]uint32{ordersVersion, uint32(o.off), o.files, o.stdin, o.program, uint32(len(o.filter))} {
		b = le.AppendUint32(b, v)
	}
	for _, v := range [...]uint64{o.limits.OpenFiles, o.limits.Threads, o.limits.FileSize} {
		b = le.AppendUint64(b, v)
	}
	b = append(b, 0)
	if o.outlive {
		b[len(b)-1] = 1
	}
	for _, f := range o.filter {
		b = le.AppendUint32(append(le.AppendUint16(b, f.Code), f.Jt, f.Jf), f.K)
	}
	// The longest filter is half of what a pipe holds, so this does not wait.
	return transfer(unix.Write, fd, b)
}

func (o *orders) receive(fd int) error {
	le := binary.LittleEndian
	b := make([]byte, ordersSize)
	if err := transfer(unix.Read, fd, b); err != nil {
		return err
	}
	if v := le.Uint32(b); v != ordersVersion {
		return fmt.Errorf("the parent speaks version %d and this program version %d; build both from one release", v, ordersVersion)
	}
	o.off = layers(le.Uint32(b[4:]))
	o.files, o.stdin, o.program = le.Uint32(b[8:]), le.Uint32(b[12:]), le.Uint32(b[16:])
	o.limits = Limits{OpenFiles: le.Uint64(b[24:]), Threads: le.Uint64(b[32:]), FileSize: le.Uint64(b[40:])}
	if b[48] > 1 {
		return fmt.Errorf("the orders have a flag of %d", b[48])
	}
	o.outlive = b[48] == 1
	n := le.Uint32(b[20:])
	if n > unix.BPF_MAXINSNS {
		return fmt.Errorf("a filter of %d instructions is too long", n)
	}
	b = make([]byte, n*instructionSize)
	if err := transfer(unix.Read, fd, b); err != nil {
		return err
	}
	for ; len(b) > 0; b = b[instructionSize:] {
		o.filter = append(o.filter, unix.SockFilter{Code: le.Uint16(b), Jt: b[2], Jf: b[3], K: le.Uint32(b[4:])})
	}
	return nil
}

var errParentGone = errors.New("the parent has died")

// transfer reads or writes all of b.
func transfer(op func(int, []byte) (int, error), fd int, b []byte) error {
	for len(b) > 0 {
		n, err := op(fd, b)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return err
		case n == 0:
			return errParentGone
		default:
			b = b[n:]
		}
	}
	return nil
}
