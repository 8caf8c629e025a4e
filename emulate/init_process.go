package emulate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// process is the command, as init sees it. What a failed start opened is not
// closed, since the host ends next.
type process struct {
	pid      int
	streams  [3]*os.File // init's ends; standard error is nil if it shares the pty
	terminal *os.File    // the pty's master, if there is one
}

// startProcess returns the status to exit with if it fails.
func startProcess(j job) (*process, int, error) {
	if err := os.Chdir(j.Dir); err != nil {
		return nil, StatusFailed, fmt.Errorf("the emulated host does not see the current folder; pass it to --share: %w", err)
	}
	p := &process{}
	theirs, err := p.openStreams(j)
	if err != nil {
		return nil, StatusFailed, err
	}
	path, err := lookPath(j)
	if err == nil {
		p.pid, err = syscall.ForkExec(path, j.Args, &syscall.ProcAttr{
			Env:   j.Env,
			Files: []uintptr{theirs[0].Fd(), theirs[1].Fd(), theirs[2].Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: j.Terminal},
		})
	}
	switch {
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, fs.ErrNotExist):
		return nil, StatusNotFound, fmt.Errorf("%q: command not found", j.Args[0])
	case err != nil:
		return nil, StatusCannotRun, fmt.Errorf("cannot run %q: %w", j.Args[0], err)
	}
	for _, f := range theirs {
		f.Close()
	}
	return p, 0, nil
}

func lookPath(j job) (string, error) {
	if strings.Contains(j.Args[0], "/") {
		return j.Args[0], nil
	}
	search := "/usr/local/bin:/usr/bin:/bin"
	for _, entry := range j.Env {
		if value, ok := strings.CutPrefix(entry, "PATH="); ok {
			search = value
		}
	}
	if err := os.Setenv("PATH", search); err != nil {
		return "", err
	}
	path, err := exec.LookPath(j.Args[0])
	if errors.Is(err, exec.ErrDot) {
		err = nil // the caller's PATH asked for it, and a shell would agree
	}
	return path, err
}

// openStreams returns the command's ends.
func (p *process) openStreams(j job) (theirs [3]*os.File, err error) {
	if j.Terminal {
		var slave *os.File
		if p.terminal, slave, err = openPty(); err != nil {
			return theirs, err
		}
		p.resize(j.Window)
		p.streams[portStdin], p.streams[portStdout] = p.terminal, p.terminal
		theirs = [3]*os.File{slave, slave, slave}
	} else {
		if theirs[portStdin], p.streams[portStdin], err = os.Pipe(); err != nil {
			return theirs, err
		}
		if p.streams[portStdout], theirs[portStdout], err = os.Pipe(); err != nil {
			return theirs, err
		}
	}
	if !j.TerminalStderr {
		p.streams[portStderr], theirs[portStderr], err = os.Pipe()
	}
	return theirs, err
}

func openPty() (master, slave *os.File, err error) {
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("open a pty: %w", err)
	}
	master = os.NewFile(uintptr(fd), "/dev/ptmx")
	number, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	if err == nil {
		err = unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0)
	}
	if err == nil {
		slave, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	}
	if err != nil {
		master.Close()
		return nil, nil, fmt.Errorf("open a pty: %w", err)
	}
	return master, slave, nil
}

func (p *process) resize(w window) {
	if conn, err := p.terminal.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: w.Rows, Col: w.Cols})
		})
	}
}

// run serves the command until it ends and its output has been sent.
func (p *process) run(l *link) int {
	l.report(report{Event: eventStarted})
	go p.obey(l)
	go func() {
		// A command need not read its input.
		_ = receiveStream(p.streams[portStdin], l.ports[portStdin], func(error) {})
		if p.terminal == nil {
			p.streams[portStdin].Close()
		}
	}()
	var output sync.WaitGroup
	for _, port := range []int{portStdout, portStderr} {
		if p.streams[port] == nil {
			_ = endStream(l.ports[port])
			continue
		}
		output.Go(func() { _ = sendStream(l.ports[port], p.streams[port]) })
	}
	status := p.wait()
	// Whatever the command left running would keep the streams open.
	_ = unix.Kill(-1, unix.SIGKILL)
	output.Wait()
	return status
}

func (p *process) obey(l *link) {
	for {
		var r request
		if l.requests.Decode(&r) != nil {
			return
		}
		switch {
		case r.Signal != 0:
			// A terminal signals the whole group, and kill(1) one process.
			target := -p.pid
			if r.Signal == unix.SIGTERM {
				target = p.pid
			}
			_ = unix.Kill(target, r.Signal)
			l.report(report{Event: eventSignalled})
		case r.Resize != nil:
			p.resize(*r.Resize)
		case r.Broken != 0:
			p.streams[r.Broken].Close()
		}
	}
}

// wait reaps orphans too, as PID 1 must.
func (p *process) wait() int {
	for {
		var status unix.WaitStatus
		switch pid, _ := unix.Wait4(-1, &status, 0, nil); {
		case pid != p.pid:
		case status.Signaled():
			return statusSignal + int(status.Signal())
		default:
			return status.ExitStatus()
		}
	}
}
