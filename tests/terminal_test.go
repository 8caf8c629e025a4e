//go:build host

package tests

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// userTerminal plays a user at a terminal, who has typed "bulkhead run -t".
type userTerminal struct {
	t              *testing.T
	screen, device *os.File
	cmd            *exec.Cmd
	before         *unix.Termios
	unread         []byte
}

func runOnTerminal(t *testing.T, args ...string) *userTerminal {
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	u := &userTerminal{t: t, screen: os.NewFile(uintptr(fd), "screen")}
	require.NoError(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	require.NoError(t, err)
	u.device, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = u.screen.Close(), u.device.Close() })
	u.resize(31, 97)
	u.before = u.settings()

	u.cmd = command(t, append([]string{"run", "-t", "--memory=256M", "--rootfs", fixture("debian.img")}, args...)...)
	u.cmd.Stdin, u.cmd.Stdout, u.cmd.Stderr = u.device, u.device, u.device
	u.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, u.cmd.Start())
	return u
}

func (u *userTerminal) settings() *unix.Termios {
	settings, err := unix.IoctlGetTermios(int(u.device.Fd()), unix.TCGETS)
	require.NoError(u.t, err)
	return settings
}

func (u *userTerminal) resize(rows, columns uint16) {
	require.NoError(u.t, unix.IoctlSetWinsize(int(u.device.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: columns}))
}

func (u *userTerminal) press(keys string) {
	_, err := u.screen.WriteString(keys)
	require.NoError(u.t, err)
}

// see waits until text has been shown.
func (u *userTerminal) see(text string) {
	u.t.Helper()
	require.NoError(u.t, u.screen.SetReadDeadline(time.Now().Add(patience)))
	for buf := make([]byte, 4096); ; {
		if _, rest, found := bytes.Cut(u.unread, []byte(text)); found {
			u.unread = rest
			return
		}
		n, err := u.screen.Read(buf)
		require.NoError(u.t, err, "waiting for %q after %q", text, u.unread)
		u.unread = append(u.unread, buf[:n]...)
	}
}

func (u *userTerminal) endsRestored(status int) {
	u.t.Helper()
	_ = u.cmd.Wait()
	assert.Equal(u.t, status, u.cmd.ProcessState.ExitCode())
	assert.Equal(u.t, u.before, u.settings())
}

// The terminal echoes what is typed, so the words to wait for are typed in two parts.
func TestTerminalHasSizeAndJobControl(t *testing.T) {
	u := runOnTerminal(t, "-u", "nobody", "-e", "PS1=prompt> ", "--", "dash")
	u.see("prompt> ")
	assert.Zero(t, u.settings().Lflag&(unix.ICANON|unix.ECHO|unix.ISIG), "the user's terminal is raw")
	u.press("stty size </dev/tty; echo $TERM >$(tty)\r")
	u.see("31 97\r\nxterm\r\n")

	u.press(`sh -c 'trap "stty size; exit" WINCH; sleep 1000 & echo wait""ing; wait'` + "\r")
	u.see("waiting")
	u.resize(50, 132)
	u.see("50 132\r\nprompt> ")

	u.press(`sh -c 'echo start""ed; exec tr a-z A-Z'` + "\r")
	u.see("started")
	u.press("\x1a")
	u.see("Stopped")
	u.see("prompt> ")
	u.press("fg\rresumed\r")
	u.see("RESUMED")
	u.press("\x03")
	u.see("prompt> ")
	u.press("exit $?\r")
	u.endsRestored(128 + int(syscall.SIGINT))
}

func TestTerminalIsRestoredOnEveryExit(t *testing.T) {
	t.Run("no such command", func(t *testing.T) {
		u := runOnTerminal(t, "--", "absent")
		u.endsRestored(127)
		u.see("not in PATH\r\n")
	})
	t.Run("timeout", func(t *testing.T) {
		runOnTerminal(t, "--timeout=1s", "--", "cat").endsRestored(124)
	})
	t.Run("the guest dies", func(t *testing.T) {
		u := runOnTerminal(t, "--", "sh", "-c", "echo c >/proc/sysrq-trigger")
		u.endsRestored(125)
		u.see(bulkhead.ErrGuestPanic.Error())
	})
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		t.Run(signal.String(), func(t *testing.T) {
			u := runOnTerminal(t, "--", "sh", "-c", "echo ready; exec cat")
			u.see("ready")
			require.NoError(t, u.cmd.Process.Signal(signal))
			u.endsRestored(128 + int(signal))
		})
	}
}
