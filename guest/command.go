package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/e2b"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/sysmon"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// launch is a command made ready for exec.
type launch struct {
	program string
	args    []string
	attr    syscall.ProcAttr
	group   string // the name of its cgroup, if that matters

	// The agent's ends. With a terminal, stdin is stdout and there is no stderr.
	stdin, stdout, stderr *os.File
	ours, theirs          undo.Stack
}

func prepare(c *protocol.Command, login bool, null *os.File) (_ *launch, err error) {
	if c == nil || len(c.Args) == 0 {
		return nil, errors.New("no command")
	}
	u, err := lookUpUser(string(c.User))
	if err != nil {
		return nil, err
	}
	l := &launch{args: protocol.Convert[string](c.Args)}
	l.attr.Sys = &syscall.SysProcAttr{Setsid: true, Credential: &u.Credential, UseCgroupFD: true}
	l.attr.Dir = filepath.Join("/", string(c.Dir))
	if c.MakeDir {
		_ = os.MkdirAll(l.attr.Dir, 0o755) // the check below says what is wrong
	}
	if err := unix.Access(l.attr.Dir+"/.", unix.F_OK); err != nil {
		return nil, fmt.Errorf("working folder %q: %w", l.attr.Dir, err)
	}
	l.attr.Env = environment(c, u)
	if login {
		l.attr.Env = withLogin(l.attr.Env, u)
	}
	if l.program, err = findProgram(l.args[0], l.attr.Dir, getenv(l.attr.Env, "PATH")); err != nil {
		return nil, err
	}

	defer l.ours.OnError(&err)
	defer l.theirs.OnError(&err)
	if c.Terminal != nil {
		return l, l.openTerminal(c.Terminal, u)
	}
	if c.Stdin {
		l.stdin, err = l.pipe(0, u)
	} else {
		l.attr.Files = append(l.attr.Files, null.Fd())
	}
	if err == nil {
		l.stdout, err = l.pipe(1, u)
	}
	if err == nil {
		l.stderr, err = l.pipe(1, u)
	}
	return l, err
}

// environment adds what a container has by default. The last of a name wins.
func environment(c *protocol.Command, u user) (env []string) {
	var system unix.Utsname
	_ = unix.Uname(&system) // cannot fail
	all := []string{"PATH=" + defaultPath, "HOSTNAME=" + unix.ByteSliceToString(system.Nodename[:]), "HOME=" + u.home}
	if c.Terminal != nil {
		all = append(all, "TERM=xterm")
	}
	all = append(all, trustEnv()...)
	seen := map[string]bool{}
	for _, entry := range slices.Backward(append(all, protocol.Convert[string](c.Env)...)) {
		if name, _, _ := strings.Cut(entry, "="); !seen[name] {
			seen[name], env = true, append(env, entry)
		}
	}
	slices.Reverse(env)
	return env
}

// withLogin adds what a login would, unless env has it.
func withLogin(env []string, u user) []string {
	for _, added := range [][2]string{{"USER", u.name}, {"LOGNAME", u.name}, {e2b.PathVariable, getenv(env, "PATH")}} {
		prefix := added[0] + "="
		if !slices.ContainsFunc(env, func(entry string) bool { return strings.HasPrefix(entry, prefix) }) {
			env = append(env, prefix+added[1])
		}
	}
	return env
}

func getenv(env []string, name string) string {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// findProgram searches as execvp does, from dir.
func findProgram(name, dir, path string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	denied := ""
	for _, folder := range filepath.SplitList(path) {
		var stat unix.Stat_t
		candidate := inFolder(dir, folder) + "/" + name
		if unix.Stat(candidate, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
			continue
		}
		if stat.Mode&0o111 != 0 {
			return candidate, nil
		}
		denied = candidate
	}
	if denied != "" {
		return denied, nil
	}
	return "", &protocol.Error{Message: protocol.Text(fmt.Sprintf("%q is not in PATH", name)), Errno: int(unix.ENOENT), NotFound: true}
}

// inFolder does not clean the path, since ".." may follow a link.
func inFolder(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return dir + "/" + path
}

func (l *launch) give(fd, times int) {
	l.theirs.Push(func() error { return unix.Close(fd) })
	for range times {
		l.attr.Files = append(l.attr.Files, uintptr(fd))
	}
}

func (l *launch) keep(fd int) (*os.File, error) {
	err := unix.SetNonblock(fd, true)
	f := os.NewFile(uintptr(fd), "stream")
	l.ours.Close(f)
	return f, err
}

// pipe gives the command one end as its next descriptor. The user owns the pipe,
// so that it can open /dev/stdout.
func (l *launch) pipe(theirs int, u user) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("pipe", err)
	}
	l.give(ends[theirs], 1)
	f, err := l.keep(ends[1-theirs])
	if err == nil && u.Uid != 0 {
		err = unix.Fchown(ends[theirs], int(u.Uid), int(u.Gid))
	}
	return f, err
}

func (l *launch) openTerminal(size *protocol.Terminal, u user) (err error) {
	var master, slave int
	if err := openAt(&master, unix.AT_FDCWD, "/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY); err != nil {
		return err
	}
	if l.stdout, err = l.keep(master); err != nil {
		return err
	}
	l.stdin = l.stdout
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err := errors.Join(err, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0), resize(master, size)); err != nil {
		return fmt.Errorf("set up the terminal: %w", err)
	}
	if err := openAt(&slave, unix.AT_FDCWD, "/dev/pts/"+strconv.Itoa(int(number)), unix.O_RDWR|unix.O_NOCTTY); err != nil {
		return err
	}
	l.give(slave, 3)
	l.attr.Sys.Setctty = true
	return unix.Fchown(slave, int(u.Uid), -1)
}

func resize(terminal int, size *protocol.Terminal) error {
	return unix.IoctlSetWinsize(terminal, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
}

// exec starts the command. Call it for one command at a time.
func (l *launch) exec(cgroup int) (pid int, err error) {
	attr := l.attr
	attr.Sys.CgroupFD = cgroup
	if attr.Sys.Credential.Uid != 0 {
		// ForkExec would enter the folder as the user, and Docker does so as root.
		// The agent itself uses no relative path.
		if err := unix.Chdir(attr.Dir); err != nil {
			return 0, fmt.Errorf("working folder %q: %w", attr.Dir, err)
		}
		defer func() { _ = unix.Chdir("/") }()
		attr.Dir = ""
	}
	sysmon.Punctually(func() { pid, err = syscall.ForkExec(l.program, l.args, &attr) })
	if err == nil {
		return pid, nil
	}
	missing := errors.Is(err, unix.ENOENT)
	if missing && unix.Access(inFolder(l.attr.Dir, l.program), unix.F_OK) == nil {
		err = fmt.Errorf("its interpreter or dynamic loader: %w", err)
	}
	failure := protocol.NewError(fmt.Errorf("%q: %w", l.args[0], err))
	failure.NotFound = missing
	return 0, failure
}
