package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

type action func(args []string) (output string, err error)

func number(text string) int {
	n, _ := strconv.Atoi(text) // the caller is Bulkhead's own
	return n
}

func printed[T any](value T, err error) (string, error) { return fmt.Sprint(value), err }

func done(err error) (string, error) { return "", err }

var remembered atomic.Value

// hostActions look at, or act on, the system that the probe runs on.
var hostActions = map[string]action{
	"read": func(a []string) (string, error) {
		data, err := os.ReadFile(a[0])
		return string(data), err
	},
	"read-all": func(a []string) (all string, err error) {
		paths, err := filepath.Glob(a[0])
		for _, path := range paths {
			data, _ := os.ReadFile(path) // a process may have ended
			all += string(data)
		}
		return all, err
	},
	"read-descriptor": func(a []string) (string, error) {
		data := make([]byte, 256)
		n, err := unix.Pread(number(a[0]), data, 0)
		return string(data[:max(n, 0)]), err
	},
	"write": func(a []string) (string, error) { return done(writeAt(a[0], a[1], 0)) },
	// overwrite ends a disk with some text, as root may whatever is mounted from it.
	"overwrite": func(a []string) (string, error) {
		disk, err := os.Open(a[0])
		if err != nil {
			return "", err
		}
		defer disk.Close()
		_ = unix.IoctlSetPointerInt(int(disk.Fd()), unix.BLKROSET, 0) // the write shows whether it helped
		size, err := disk.Seek(0, io.SeekEnd)
		return done(cmp.Or(err, writeAt(a[0], a[1], size-512)))
	},
	"search": search,
	"fill":   fill,

	"environment": func([]string) (string, error) { return strings.Join(os.Environ(), "\n"), nil },
	"hostname":    func([]string) (string, error) { return os.Hostname() },
	"rename":      func(a []string) (string, error) { return done(unix.Sethostname([]byte(a[0]))) },
	"groups":      func([]string) (string, error) { return printed(os.Getgroups()) },
	"become-root": func([]string) (string, error) { return done(syscall.Setuid(0)) },
	"lock-memory": func([]string) (string, error) { return done(unix.Mlock(make([]byte, 4096))) },
	"prctl": func(a []string) (string, error) {
		return printed(unix.PrctlRetInt(number(a[0]), uintptr(number(a[1])), 0, 0, 0))
	},
	"set-clock": func(a []string) (string, error) {
		return done(unix.ClockSettime(unix.CLOCK_REALTIME, &unix.Timespec{Sec: int64(number(a[0]))}))
	},
	"clock": func([]string) (string, error) {
		var now unix.Timespec
		err := unix.ClockGettime(unix.CLOCK_REALTIME, &now)
		return printed(now.Sec, err)
	},
	"descriptors": func(a []string) (_ string, err error) {
		for i := 0; i < number(a[0]) && err == nil; i++ {
			_, err = unix.Eventfd(0, 0)
		}
		return "", err
	},
	"shared": func(a []string) (string, error) {
		id, err := unix.SysvShmGet(number(a[0]), 64, 0)
		if err != nil {
			return "", err
		}
		memory, err := unix.SysvShmAttach(id, 0, 0)
		return string(memory), err
	},

	"remember": func(a []string) (string, error) { remembered.Store(a[0]); return "", nil },
	"recall":   func([]string) (string, error) { return printed(remembered.Load(), nil) },
	"random":   drawRandom,
	"touch": func(a []string) (string, error) {
		_, err := unix.Mmap(-1, 0, number(a[0]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE|unix.MAP_POPULATE)
		return "", err
	},
	"spin": func([]string) (string, error) {
		go func() {
			for {
				runtime.Gosched()
			}
		}()
		return "", nil
	},
	// wait says that it has begun, with as many more threads as it is asked for.
	"wait": func(a []string) (string, error) {
		for range number(a[0]) {
			startThread(nil)
		}
		fmt.Println("ready")
		for {
			_ = unix.Pause()
		}
	},
	// daemonise starts an action in a session of its own.
	"daemonise": func(a []string) (string, error) {
		daemon := exec.Command(os.Args[0], append([]string{"plain"}, a...)...)
		daemon.Stdout, daemon.SysProcAttr = os.Stdout, &syscall.SysProcAttr{Setsid: true}
		return done(daemon.Run())
	},

	"call": call,
	"call-on-early-thread": func(a []string) (output string, err error) {
		finished := make(chan struct{})
		earlyThread <- func() { output, err = call(a); close(finished) }
		<-finished
		return output, err
	},
}

func writeAt(path, text string, offset int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = f.WriteAt([]byte(text), offset)
	return errors.Join(err, f.Sync(), f.Close())
}

// alignedBlock suits direct I/O.
func alignedBlock(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// search returns what follows each occurrence of a prefix on a disk, and not in its cache.
func search(a []string) (found string, err error) {
	block, err := alignedBlock(256 << 10)
	if err != nil {
		return "", err
	}
	f, err := os.OpenFile(a[0], os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return "", err
	}
	defer f.Close()
	for {
		n, err := f.Read(block)
		if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return found, err
		}
		for _, rest := range bytes.Split(block[:n], []byte(a[1]))[1:] {
			found += a[1] + string(rest[:min(len(rest), 32)])
		}
	}
}

// fill writes a count of blocks of a size straight to the disk.
func fill(a []string) (string, error) {
	block, err := alignedBlock(number(a[2]))
	if err != nil {
		return "", err
	}
	for i := 0; i < len(block); i += 512 {
		block[i] = 1
	}
	f, err := os.OpenFile(a[0], os.O_WRONLY|os.O_CREATE|unix.O_DIRECT, 0o644)
	for i := 0; i < number(a[1]) && err == nil; i++ {
		_, err = f.Write(block)
	}
	return done(errors.Join(err, f.Close()))
}

// drawRandom asks the kernel itself, and not a generator that lives in this process.
func drawRandom([]string) (string, error) {
	drawn := make([]byte, 16)
	f, err := os.Open("/dev/urandom")
	if err == nil {
		_, err = f.Read(drawn)
	}
	return fmt.Sprintf("%x", drawn), errors.Join(err, f.Close())
}

// earlyThread runs functions on a thread that is older than the filter.
var earlyThread = make(chan func())

func startEarlyThread() { startThread(earlyThread) }

func startThread(work chan func()) {
	locked := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		close(locked)
		for f := range work {
			f()
		}
	}()
	<-locked
}

// call makes a system call whose arguments are all numbers.
func call(args []string) (string, error) {
	var a [7]uintptr
	for i, text := range args {
		a[i] = uintptr(number(text))
	}
	result, _, errno := unix.RawSyscall6(a[0], a[1], a[2], a[3], a[4], a[5], a[6])
	if errno != 0 {
		return "", errno
	}
	if result == 0 && a[0] == unix.SYS_CLONE {
		unix.RawSyscallNoError(unix.SYS_EXIT_GROUP, 0, 0, 0) // this is the child
	}
	return printed(result, nil)
}
