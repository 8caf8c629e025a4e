//go:build host

package jailer_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

// passed is the descriptor of Config.Files[0].
const passed = 3

func number(s string) int { return must(strconv.Atoi(s)) }

func failure[T any](_ T, err error) error { return err }

func unless(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func echo([]string) error {
	// The wrappers keep io.Copy to read and write.
	return failure(io.Copy(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{os.Stdin}))
}

// actions are what the test binary can do as another process. Each returns nil if
// it got what it tried for.
var actions = map[string]func(args []string) error{
	"echo": echo,
	"load": load,
	"exit": func(a []string) error { os.Exit(number(a[0])); return nil },

	"open":   func(a []string) error { return failure(unix.Open(a[0], unix.O_RDONLY, 0)) },
	"openat": func(a []string) error { return failure(unix.Openat(passed, a[0], unix.O_RDONLY, 0)) },
	"mkdir":  func(a []string) error { return unix.Mkdir(a[0], 0o700) },
	"list": func(a []string) error {
		entries, err := os.ReadDir(a[0])
		return errors.Join(err, unless(len(entries) > 0, "it is empty"))
	},
	"find-process": func(a []string) error { return failure(unix.Getpgid(number(a[0]))) },
	"connect": func(a []string) error {
		fd := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
		return unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: number(a[0])})
	},
	"connect-passed": func(a []string) error { return unix.Connect(passed, &unix.SockaddrUnix{Name: a[0]}) },
	"attach":         func(a []string) error { return failure(unix.SysvShmAttach(number(a[0]), 0, 0)) },
	"hostname": func(a []string) error {
		name := must(os.Hostname())
		return unless(name == a[0], "the name is %s", name)
	},
	"cgroup": func(a []string) error {
		fd := must(unix.Openat(passed, "self/cgroup", unix.O_RDONLY, 0))
		path := must(io.ReadAll(os.NewFile(uintptr(fd), "cgroup")))
		return unless(bytes.Contains(path, []byte(a[0])), "the path is %s", path)
	},
	"rename-host": func([]string) error { return unix.Sethostname([]byte("example")) },
	"bounding": func([]string) error {
		return unless(must(unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_ADMIN, 0, 0, 0)) == 1, "not in the set")
	},
	"execute":  func(a []string) error { return unix.Exec(a[0], a, nil) },
	"is-user":  func(a []string) error { return unless(os.Geteuid() == number(a[0]), "still the same user") },
	"variable": func([]string) error { return unless(len(os.Environ()) > 0, "no environment") },
	"session": func([]string) error {
		return unless(must(unix.Getsid(0)) != os.Getpid(), "a session of its own")
	},
	"add-key": func(a []string) error {
		return failure(unix.AddKey("user", a[0], []byte("example"), unix.KEY_SPEC_SESSION_KEYRING))
	},
	"find-key": func(a []string) error {
		return failure(unix.KeyctlSearch(unix.KEY_SPEC_SESSION_KEYRING, "user", a[0], 0))
	},
	"descriptor": func(a []string) error { return failure(unix.Seek(number(a[0]), 0, io.SeekCurrent)) },
	"descriptors": func(a []string) (err error) {
		for i := 0; i < number(a[0]) && err == nil; i++ {
			_, err = unix.Eventfd(0, 0)
		}
		return err
	},
	"threads":     func(a []string) error { holdThreads(number(a[0])); return nil },
	"write-at":    func(a []string) error { return failure(unix.Pwritev(passed, [][]byte{{1}}, int64(number(a[0])))) },
	"lock-memory": func([]string) error { return unix.Mlock(make([]byte, 4096)) },
	"raise-limit": func([]string) error {
		return unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{Cur: 1, Max: 1})
	},

	"syscall": rawCall,
	"syscall-on-early-thread": func(a []string) error {
		done := make(chan error)
		earlyThread <- func() { done <- rawCall(a) }
		return <-done
	},
	"syscall-on-late-thread": func(a []string) error {
		// Once the older threads are all taken, the runtime makes new ones.
		holdThreads(16)
		done := make(chan error)
		go func() {
			runtime.LockOSThread()
			done <- rawCall(a)
		}()
		return <-done
	},
	"protect": func([]string) error {
		page := must(unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
		return unix.Mprotect(page, unix.PROT_READ|unix.PROT_EXEC)
	},
	"panic": func([]string) error {
		var nothing *peer
		return nothing.in.Close()
	},

	"start": func([]string) error { return failure(jailer.Start(jailer.Config{Program: os.Args[0], UID: 7, GID: 7})) },
	// parent starts a jail that echoes, with the given layers off, and says its id.
	"parent": func(a []string) error {
		id := must(jailer.AcquireID(jailer.IDRange{}))
		c := jailer.Config{Program: os.Args[0], Args: []string{"jailed", "echo"}, UID: id.Value(), GID: id.Value(), Stdin: os.Stdin, Stdout: os.Stdout}
		start := jailer.Start
		if a[0] == "unmodified" {
			c.Args[0], start = "plain", startUnmodified(mostCalls())
		}
		p := must(start(c.Without(jailer.Layers(number(a[1])))))
		fmt.Println(p.Pid())
		defer id.Close()
		return failure(p.Wait())
	},
	// reserve takes ids until none is left, prints them and holds them.
	"reserve": func(a []string) error {
		fmt.Println("ready")
		must(os.Stdin.Read(make([]byte, 1)))
		var got []string
		for {
			id, err := jailer.AcquireID(jailer.IDRange{First: uint32(number(a[0])), Count: uint32(number(a[1]))})
			if errors.Is(err, jailer.ErrNoFreeID) {
				break
			}
			defer must(id, err).Close()
			got = append(got, fmt.Sprint(id.Value()))
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		}
		fmt.Println(strings.Join(got, " "))
		return echo(nil)
	},
}

func holdThreads(n int) {
	for range n {
		locked := make(chan struct{})
		go func() {
			runtime.LockOSThread()
			close(locked)
			select {}
		}()
		<-locked
	}
}

func rawCall(args []string) error {
	var a [7]uintptr
	for i, s := range args {
		a[i] = uintptr(number(s))
	}
	result, _, errno := unix.RawSyscall6(a[0], a[1], a[2], a[3], a[4], a[5], a[6])
	if errno != 0 {
		return errno
	}
	if result == 0 && (a[0] == unix.SYS_FORK || a[0] == unix.SYS_CLONE) {
		unix.RawSyscallNoError(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return nil
}

func words(values ...any) []string {
	all := make([]string, len(values))
	for i, v := range values {
		all[i] = fmt.Sprint(v)
	}
	return all
}
