//go:build host

package tests

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// seededBytes is an endless stream that is the same for each seed.
func seededBytes(seed int) io.Reader { return rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}) }

func exitOf(t *testing.T, err error) *bulkhead.ExitError {
	t.Helper()
	exit, ok := errors.AsType[*bulkhead.ExitError](err)
	require.True(t, ok, "not an exit: %v", err)
	return exit
}

// startUntilReady starts a command, waits for it to print "ready", and returns the rest of its output.
func startUntilReady(t *testing.T, cmd interface {
	StdoutPipe() (io.ReadCloser, error)
	Start() error
}) io.Reader {
	t.Helper()
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	rest := bufio.NewReader(pipe)
	line, err := rest.ReadString('\n')
	require.NoError(t, err)
	require.Equal(t, "ready", strings.TrimSpace(line))
	return rest
}

func restOf(t *testing.T, r io.Reader) string {
	t.Helper()
	text, err := io.ReadAll(r)
	require.NoError(t, err)
	return string(text)
}

// awaitScript waits for something in the guest that raises no event.
func awaitScript(t *testing.T, box *bulkhead.Sandbox, script string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, box.Command(ctx, "sh", "-c", "until "+script+"; do sleep 0.05; done").Run(), script)
}

type countedReader struct {
	io.Reader
	count atomic.Int64
}

func (r *countedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count.Add(int64(n))
	return n, err
}

type failedWriter struct{ error }

func (w failedWriter) Write([]byte) (int, error) { return 0, w.error }

func TestCommandStreamsAreExact(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())

	t.Run("more random bytes than any buffer holds pass through cat", func(t *testing.T) {
		sent, received := sha256.New(), sha256.New()
		cmd := box.Command(t.Context(), "cat")
		cmd.Stdin, cmd.Stdout = io.TeeReader(io.LimitReader(seededBytes(0), sized[int64](8*mib, 64*mib)), sent), received
		require.NoError(t, cmd.Run())
		require.Equal(t, sent.Sum(nil), received.Sum(nil))
	})

	t.Run("a reader that stalls holds back the command and its input", func(t *testing.T) {
		const size = 6 * mib
		input := &countedReader{Reader: io.LimitReader(seededBytes(1), size)}
		cmd := box.Command(t.Context(), "cat")
		cmd.Stdin = input
		pipe, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		// Other commands get through meanwhile, and give the stream its turns.
		for before := int64(-1); before != input.count.Load(); {
			before = input.count.Load()
			require.Equal(t, "free", output(t, box, "echo", "free"))
		}
		require.Less(t, input.count.Load(), int64(size))
		require.True(t, restOf(t, io.LimitReader(seededBytes(1), size)) == restOf(t, pipe))
		require.NoError(t, cmd.Wait())
	})

	t.Run("many commands at once each get their own", func(t *testing.T) {
		var all sync.WaitGroup
		for i := range rounds(24, 200) {
			all.Go(func() {
				data, _ := io.ReadAll(io.LimitReader(seededBytes(i), int64(i%24*i%24*5000+i)))
				var stdout, stderr bytes.Buffer
				cmd := box.Command(t.Context(), "sh", "-c", `cat; echo "$0" >&2; exit "$0"`, strconv.Itoa(i+1))
				cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(data), &stdout, &stderr
				assert.EqualError(t, cmd.Run(), fmt.Sprint("exit status ", i+1))
				assert.True(t, bytes.Equal(data, stdout.Bytes()), "sent %d bytes, received %d", len(data), stdout.Len())
				assert.Equal(t, fmt.Sprintln(i+1), stderr.String())
			})
		}
		all.Wait()
	})

	t.Run("unread input costs neither output nor status", func(t *testing.T) {
		for range rounds(3, 50) {
			cmd := box.Command(t.Context(), "sh", "-c", "head -c 400000 /dev/zero; exit 3")
			cmd.Stdin = seededBytes(2)
			out, err := cmd.Output()
			require.Equal(t, 3, exitOf(t, err).Code)
			require.Equal(t, 400000, len(out))
		}
	})

	t.Run("output waits for a reader who comes long after the exit", func(t *testing.T) {
		cmd := box.Command(t.Context(), "sh", "-c", "head -c 200000 /dev/zero; (sleep 1; touch /tmp/late; exec sleep 1000) &")
		pipe, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		awaitScript(t, box, "test -e /tmp/late")
		require.Equal(t, 200000, len(restOf(t, pipe)))
		require.NoError(t, cmd.Wait())
	})

	t.Run("a child that keeps the output open outlives the command", func(t *testing.T) {
		sh(t, box, "mkfifo /tmp/go /tmp/done; (read x </tmp/go; head -c 200000 /dev/zero; echo $? >/tmp/done) &")
		require.Equal(t, "0", sh(t, box, "echo >/tmp/go; cat /tmp/done"))
	})

	t.Run("a failed write kills the command", func(t *testing.T) {
		full := errors.New("full")
		cmd := box.Command(t.Context(), "yes")
		cmd.Stdout = failedWriter{full}
		require.ErrorIs(t, cmd.Run(), full)
		awaitScript(t, box, fmt.Sprintf("test ! -e /proc/%d", cmd.Process.PID))
	})

	t.Run("a failed read is reported", func(t *testing.T) {
		torn := errors.New("torn")
		cmd := box.Command(t.Context(), "cat")
		cmd.Stdin = iotest.ErrReader(torn)
		require.ErrorIs(t, cmd.Run(), torn)
	})
}

func TestCommandSeesAContainer(t *testing.T) {
	spec := debian()
	spec.Env, spec.Dir = []string{"A=sandbox", "B=sandbox"}, "/made/for/it"
	box := create(t, open(t, bulkhead.Config{}), spec)
	as := func(user, dir string, args ...string) (string, error) {
		cmd := box.Command(t.Context(), args[0], args[1:]...)
		cmd.User, cmd.Dir = user, dir
		out, err := cmd.CombinedOutput()
		return strings.TrimSpace(string(out)), err
	}

	t.Run("environment", func(t *testing.T) {
		cmd := box.Command(t.Context(), "env", "-0")
		cmd.Env = []string{"B=two\nlines \xff=$A", "EMPTY="}
		out, err := cmd.Output()
		require.NoError(t, err)
		require.Equal(t, []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOSTNAME=" + box.ID(),
			"HOME=/root", "A=sandbox", "B=two\nlines \xff=$A", "EMPTY=", ""}, strings.Split(string(out), "\x00"))
	})

	t.Run("arguments", func(t *testing.T) {
		longest := strings.Repeat("x", 128<<10-1)
		require.True(t, "|a b|$(id)|\xff\n|"+longest+"|" == output(t, box, "printf", "%s|", "", "a b", "$(id)", "\xff\n", longest))
		for _, bad := range []string{longest + "x", "a\x00b"} {
			require.ErrorIs(t, box.Command(t.Context(), "true", bad).Run(), bulkhead.ErrInvalid)
		}
	})

	t.Run("user and folder", func(t *testing.T) {
		for _, c := range []struct{ user, dir, want string }{
			{"", "", "uid=0(root) gid=0(root) groups=0(root) /root /made/for/it"},
			{"www-data", "..", "uid=33(www-data) gid=33(www-data) groups=33(www-data) /var/www /made/for"},
			{"4242:daemon", "/tmp", "uid=4242 gid=1(daemon) groups=1(daemon) / /tmp"},
			// As in Docker, the user need not be able to enter the folder.
			{"4242", "/root", "uid=4242 gid=0(root) groups=0(root) / /root"},
		} {
			out, err := as(c.user, c.dir, "sh", "-c", `echo $(id) $HOME $(readlink /proc/self/cwd) >/dev/stdout`)
			require.NoError(t, err, out)
			require.Equal(t, c.want, out)
		}
		out, err := as("postgres", "", "sh", "-c", "id -Gn; grep CapEff /proc/self/status; readlink /proc/self/cwd")
		require.NoError(t, err)
		require.Equal(t, "postgres ssl-cert\nCapEff:\t0000000000000000\n/made/for/it", out)
		require.Equal(t, "/", output(t, box, "readlink", "/proc/1/cwd"))
	})

	t.Run("refusals", func(t *testing.T) {
		sh(t, box, `printf '#!/missing\n' >orphan; echo text >garbage; chmod +x orphan garbage`)
		for _, c := range []struct {
			user, dir, program string
			want               error
			text               string
		}{
			{"", "", "missing", bulkhead.ErrCommandNotFound, `"missing" is not in PATH`},
			{"", "", "./missing", bulkhead.ErrCommandNotFound, "no such file"},
			{"", "", "./orphan", bulkhead.ErrCommandNotFound, "its interpreter"},
			{"", "", "./garbage", bulkhead.ErrCannotRun, "exec format error"},
			{"", "", "/etc/passwd", bulkhead.ErrCannotRun, "permission denied"},
			{"", "/missing", "true", bulkhead.ErrCannotRun, `working folder "/missing"`},
			{"", "/etc/passwd", "true", bulkhead.ErrCannotRun, "not a directory"},
			{"missing", "", "true", bulkhead.ErrCannotRun, `no user "missing"`},
		} {
			_, err := as(c.user, c.dir, c.program)
			assert.ErrorIs(t, err, c.want)
			assert.ErrorContains(t, err, c.text)
		}
	})

	t.Run("process", func(t *testing.T) {
		require.Equal(t, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000", output(t, box, "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"))
		require.Equal(t, "0\n1\n2\n0022\n1048576\n/dev/null", sh(t, box, "ls /proc/$$/fd; umask; ulimit -n; readlink /proc/$$/fd/0"))
	})

	t.Run("system", func(t *testing.T) {
		mounts := output(t, box, "cat", "/proc/mounts")
		for _, mount := range []string{" / overlay rw", " /proc proc ", " /sys sysfs ", " /dev/pts devpts ", " /dev/shm tmpfs ", " /dev/mqueue mqueue ", " /sys/fs/cgroup cgroup2 "} {
			assert.Contains(t, mounts, mount)
		}
		out, err := as("nobody", "", "sh", "-ec", `for d in null zero full random urandom tty ptmx; do test -c /dev/$d -a -r /dev/$d -a -w /dev/$d; done
			: >/dev/shm/a >/tmp/a; test -d /dev/fd/; uname -n; cat /etc/hostname; getent hosts $HOSTNAME; ls /sys/class/net; cat /sys/class/net/lo/carrier`)
		require.NoError(t, err, out)
		require.Equal(t, []string{box.ID(), box.ID(), "127.0.1.1", box.ID(), "lo", "1"}, strings.Fields(out))
		before := time.Now().Add(-time.Minute).Unix()
		now, err := strconv.ParseInt(output(t, box, "date", "+%s"), 10, 64)
		require.NoError(t, err)
		require.True(t, before <= now && now <= time.Now().Add(time.Minute).Unix(), "the guest's clock says %d", now)
	})

	t.Run("orphans are reaped", func(t *testing.T) {
		awaitScript(t, box, "test ! -e /proc/"+sh(t, box, "sleep 0.1 >/dev/null 2>&1 & echo $!"))
	})
}

func TestCommandEndsAsItIsTold(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())

	t.Run("status", func(t *testing.T) {
		_, err := box.Command(t.Context(), "sh", "-c", "echo why >&2; exit 255").Output()
		require.Equal(t, &bulkhead.ExitError{Code: 255, Stderr: []byte("why\n")}, exitOf(t, err))
		require.Equal(t, &bulkhead.ExitError{Code: 137}, exitOf(t, box.Command(t.Context(), "sh", "-c", "exit 137").Run()))
		for _, s := range []syscall.Signal{syscall.SIGHUP, syscall.SIGKILL, syscall.SIGSEGV, syscall.SIGPIPE, 64} {
			err := box.Command(t.Context(), "sh", "-c", fmt.Sprintf("kill -%d $$", s)).Run()
			require.Equal(t, &bulkhead.ExitError{Code: 128 + int(s), Signal: s}, exitOf(t, err))
		}
	})

	t.Run("a signal reaches the process, or its group", func(t *testing.T) {
		cmd := box.Command(t.Context(), "sh", "-c", `trap 'echo parent' USR1; trap : TERM
			(trap 'echo wrong' USR1; trap 'echo child; exit' TERM; echo ready; while :; do sleep 0.1; done) &
			wait; wait; wait; exit 7`)
		rest := startUntilReady(t, cmd)
		require.NoError(t, cmd.Process.Signal(t.Context(), syscall.SIGUSR1))
		require.NoError(t, cmd.Process.SignalGroup(t.Context(), syscall.SIGTERM))
		require.ElementsMatch(t, []string{"parent", "child"}, strings.Fields(restOf(t, rest)))
		require.Equal(t, 7, exitOf(t, cmd.Wait()).Code)
		require.ErrorIs(t, cmd.Process.Signal(t.Context(), syscall.SIGTERM), bulkhead.ErrNotFound)
		require.ErrorIs(t, cmd.Process.Signal(t.Context(), 65), bulkhead.ErrInvalid)
	})

	t.Run("the context ends the whole tree, and no other", func(t *testing.T) {
		bystander, err := box.Command(t.Context(), "sleep", "2000").Background()
		require.NoError(t, err)
		ctx, cancel := context.WithCancelCause(t.Context())
		cmd := box.Command(ctx, "sh", "-c", `trap '' TERM HUP INT
			sleep 1000 & (setsid sleep 1000 >/dev/null 2>&1 &); sleep 1000 &
			until [ $(pgrep -cfx 'sleep 1000') = 3 ]; do :; done; kill -STOP $!; echo ready; wait`)
		startUntilReady(t, cmd)
		late := errors.New("too late")
		cancel(late)
		require.Equal(t, late, cmd.Wait())
		awaitScript(t, box, "[ $(pgrep -cx sleep) = 1 ]")
		require.NoError(t, bystander.Signal(t.Context(), syscall.SIGTERM))
		require.Equal(t, syscall.SIGTERM, exitOf(t, bystander.Wait(t.Context())).Signal)
	})

	t.Run("a deadline passes while nobody reads", func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		cmd := box.Command(ctx, "yes")
		_, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.ErrorIs(t, cmd.Run(), context.DeadlineExceeded)
		awaitScript(t, box, "! pgrep -x yes")
	})

	t.Run("commands leave nothing with the agent", func(t *testing.T) {
		const held = "ls -l /proc/1/fd | grep -c -e pipe: -e socket:"
		before := sh(t, box, held)
		for range rounds(3, 300) {
			output(t, box, "true")
			require.Error(t, box.Command(t.Context(), "/etc/passwd").Run())
		}
		awaitScript(t, box, "[ $("+held+") -le "+before+" ] && [ $(ls -d /sys/fs/cgroup/command-* | wc -l) -le 9 ]")
	})
}

func TestAgentOutlivesItsWorkload(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())
	t.Run("every signal", func(t *testing.T) {
		sh(t, box, "for s in $(seq 64); do kill -$s 1; done; kill -9 -1; true")
		require.Equal(t, "alive", output(t, box, "echo", "alive"))
		// A signal that terminates needs a handler: being PID 1 spares the agent only most of the time.
		caught, err := strconv.ParseUint(sh(t, box, "sed -n 's/^SigCgt:.//p' /proc/1/status"), 16, 64)
		require.NoError(t, err)
		for signal := 1; signal <= 64; signal++ {
			if !slices.Contains([]int{3, 4, 5, 6, 7, 8, 9, 18, 19, 20, 21, 22, 31}, signal) {
				require.NotZero(t, caught&(1<<(signal-1)), "signal %d", signal)
			}
		}
	})
	t.Run("a wrecked root", func(t *testing.T) {
		sh(t, box, "rm /etc/passwd /etc/group; mkfifo /etc/passwd; ln -s /dev/zero /etc/group; rm /dev/null; umount -l /sys /proc")
		require.Equal(t, "alive", output(t, box, "echo", "alive"))
	})
}

func TestGuestThatDiesNamesTheCause(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	for _, c := range []struct {
		name, script string
		want         error
		text         string
	}{
		{"panic", "echo c >/proc/sysrq-trigger", bulkhead.ErrGuestPanic, "sysrq triggered crash"},
		{"reboot", "busybox reboot -nf", bulkhead.ErrGuestReset, "rebooted"},
		{"power off", "busybox poweroff -nf", bulkhead.ErrGuestReset, "shut down"},
	} {
		t.Run(c.name, func(t *testing.T) {
			box := create(t, engine, debian())
			err := box.Command(t.Context(), "sh", "-c", c.script).Run()
			require.ErrorIs(t, err, c.want)
			require.ErrorContains(t, err, c.text)
			require.ErrorIs(t, box.Wait(t.Context()), c.want)
			require.Equal(t, bulkhead.Ended, box.State())
			require.ErrorIs(t, box.Command(t.Context(), "true").Run(), c.want)
			require.NoError(t, box.Close())
		})
	}
}
