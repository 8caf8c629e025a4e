package jailer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// ErrNotStatic is the cause when a program needs an interpreter or a dynamic
// loader, which an empty root does not have.
var ErrNotStatic = errors.New("it is not a statically linked executable for this processor; link it statically (for Go, with CGO_ENABLED=0)")

// helperName is the argument zero by which the helper stage knows itself.
const helperName = "bulkhead-jailer-helper"

// helperFailed is the helper stage's exit status when it cannot finish the jail.
const helperFailed = 125

var helperHooked atomic.Bool

// StartUnmodified is [Start] for a program that does not call [Enter]. It runs
// the calling executable again as a helper stage, which finishes the jail and
// executes the program under rules. So the caller must be statically linked too,
// and must call [RunHelper]. If the helper stage fails, it says why on Stderr
// and exits with status 125.
//
// The program must be executable by everyone. Exec makes a process dumpable
// again unless it cannot read its own file, so give the file mode 0711.
func StartUnmodified(c Config, rules []Rule) (*Process, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	if !helperHooked.Load() {
		return nil, &StepError{"check the configuration", errors.New("main has not called RunHelper")}
	}
	// The helper's exec is the one call that it needs under the filter. It is
	// pinned to a descriptor at the limit on open files, which the program can
	// never fill again, and the root has nothing for a path to name.
	filter, err := compile(append(slices.Clip(rules), Rule{
		Name: "execveat", Number: unix.SYS_EXECVEAT,
		Args: []Arg{{Index: 0, Values: []uint64{c.Limits.OpenFiles}}, {Index: 4, Values: []uint64{unix.AT_EMPTY_PATH}}},
	}))
	if err != nil {
		return nil, &StepError{"compile the seccomp filter", err}
	}
	program, err := openStatic(c.Program)
	if err != nil {
		return nil, &StepError{"check " + c.Program, err}
	}
	defer program.Close()
	// Unlike its path, this name holds when an upgrade replaces the executable.
	proc, err := unix.Open("/proc", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &StepError{"open /proc", err}
	}
	defer unix.Close(proc)
	self := location{proc, "self/exe", "this executable as the helper stage"}
	return c.start(self, append([]string{helperName, c.Program}, c.Args...), program, filter)
}

// RunHelper is the hook for [StartUnmodified]. Call it first thing in main. In
// the helper stage it never returns, and otherwise it returns at once.
func RunHelper() {
	if len(os.Args) < 2 || os.Args[0] != helperName {
		helperHooked.Store(true)
		return
	}
	fmt.Fprintln(os.Stderr, helper(os.Args[1:]))
	os.Exit(helperFailed)
}

func helper(args []string) error {
	runtime.LockOSThread()
	o, err := confine()
	if err != nil {
		return err
	}
	if o.program == 0 || len(o.filter) == 0 {
		return &StepError{"check who started this program", ErrNotStarted}
	}
	err = runSteps([]step{
		{"check that the program can run", 0, func() error {
			return unix.Faccessat2(int(o.program), "", unix.X_OK, unix.AT_EMPTY_PATH)
		}},
		{"move the program's descriptor to the limit on open files", 0, func() error {
			unix.CloseOnExec(int(o.program))
			return unix.Dup3(int(o.program), int(o.limits.OpenFiles), unix.O_CLOEXEC)
		}},
		{"set the resource limits", layerLimits, o.limits.apply},
	}, o.off)
	if err != nil {
		return err
	}
	return execFiltered(o.filter, uintptr(o.limits.OpenFiles), args)
}

// openStatic refuses beforehand what exec would refuse under the filter, where
// the helper may be unable to say why.
func openStatic(name string) (*os.File, error) {
	f, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if !isStaticELF(f) {
		_ = f.Close()
		return nil, ErrNotStatic
	}
	return f, nil
}

// isStaticELF reads Elf64_Ehdr and Elf64_Phdr of elf(5) by hand, since debug/elf
// would bring decompressors into every program that imports this package.
func isStaticELF(f io.ReaderAt) bool {
	const etExec, etDyn, ptInterp = 2, 3, 3
	le := binary.LittleEndian
	var header [64]byte
	if _, err := f.ReadAt(header[:], 0); err != nil || string(header[:6]) != "\x7fELF\x02\x01" {
		return false
	}
	if kind := le.Uint16(header[16:]); kind != etExec && kind != etDyn || le.Uint16(header[18:]) != elfMachine {
		return false
	}
	table, size, count := int64(le.Uint64(header[32:])), int64(le.Uint16(header[54:])), int64(le.Uint16(header[56:]))
	for i := range count {
		var kind [4]byte
		if _, err := f.ReadAt(kind[:], table+i*size); err != nil || le.Uint32(kind[:]) == ptInterp {
			return false
		}
	}
	return count > 0
}
