package machine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/sysmon"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
)

// Why a VMM ends, beyond the causes in package vmm.
var (
	ErrClosed       = errors.New("the sandbox is closed")
	ErrFilter       = errors.New("the VMM was killed by its seccomp filter, for a forbidden system call")
	ErrMemory       = errors.New("the VMM was killed for want of memory on the host or in its cgroup")
	ErrUnresponsive = errors.New("no answer in time")
)

// process is a VMM that this engine started, or one that it adopted.
type process interface {
	Pid() int
	Kill() error
	Wait() (jailer.Exit, error)
}

// jail is a VMM's process and all that confines it.
type jail struct {
	host     *Host
	process  process
	group    *cgroups.Group // nil without limits
	limits   cgroups.Limits
	conn     *control.Conn
	stderr   *os.File // nil if adopted
	cleanup  undo.Stack
	prepared *guess // what a spare has mapped, if anything

	// version is the protocol that the VMM speaks, and each reply must state.
	version   int
	calmed    sync.Once
	calling   sync.Mutex
	lastWords *control.Message // under calling

	ending sync.Once
	cause  error // set by ending
	left   bool  // set by ending, if the process is to go on
	once   sync.Once
	done   chan struct{} // closed once the process is gone and cause is set
}

// spareLimits hold a VMM that has no guest yet.
var spareLimits = cgroups.Limits{Memory: vmmMemory, Pids: vmmThreads}

func (h *Host) newSpare() (*jail, error) {
	j, err := h.newJail(spareLimits)
	if err != nil {
		return nil, err
	}
	if err := h.prepare(j); err != nil {
		return nil, errors.Join(err, j.Close())
	}
	return j, nil
}

// takeJail returns a spare, or else a new jail.
func (h *Host) takeJail(limits cgroups.Limits) (*jail, error) {
	for {
		j, ok := h.spares.Take()
		if !ok {
			return h.newJail(limits)
		}
		if j.Err() != nil {
			_ = j.Close() // it never had a guest
			continue
		}
		if err := j.setLimits(limits); err != nil {
			return nil, errors.Join(err, j.Close())
		}
		return j, nil
	}
}

func (h *Host) newJail(limits cgroups.Limits) (_ *jail, err error) {
	j := &jail{host: h, version: control.Version, limits: limits, done: make(chan struct{})}
	defer j.cleanup.OnError(&err)
	id, err := jailer.AcquireID(h.IDs)
	if err != nil {
		return nil, err
	}
	j.cleanup.Close(id)
	config := jailer.Config{
		Program: h.VMM, UID: id.Value(), GID: id.Value(), Outlive: h.Durable,
		Env:    []string{"GOMAXPROCS=" + strconv.Itoa(control.Procs(1))},
		Limits: jailer.Limits{OpenFiles: vsock.MaxStreams + 256},
	}
	if config.OwnCores, err = h.wantsOwnCores(); err != nil {
		return nil, err
	}
	if h.Cgroups != nil {
		if j.group, err = h.Cgroups.Create(h.groupName(), limits); err != nil {
			return nil, err
		}
		j.cleanup.Push(j.removeGroup)
		config.Cgroup = j.group.File()
	}

	ours, theirs, err := socketPair(false)
	if err != nil {
		return nil, err
	}
	j.conn = &control.Conn{File: ours}
	j.cleanup.Close(ours)
	config.Files = []*os.File{os.NewFile(uintptr(theirs), "control"), h.kvm}
	defer config.Files[0].Close()
	// Nothing reads this until the end, so the pipe's size bounds the log.
	if j.stderr, config.Stderr, err = os.Pipe(); err != nil {
		return nil, err
	}
	j.cleanup.Close(j.stderr)
	defer config.Stderr.Close()

	started, err := jailer.Start(config)
	if err != nil {
		return nil, err
	}
	j.process = started
	go j.watch()
	// When the host runs out of memory, any guest goes before the engine.
	if err := os.WriteFile("/proc/"+strconv.Itoa(started.Pid())+"/oom_score_adj", []byte("1000"), 0); err != nil {
		j.kill(err)
		<-j.done
		return nil, err
	}
	return j, nil
}

// wantsOwnCores asks afresh for each jail, since SMT can be turned on at any time.
func (h *Host) wantsOwnCores() (bool, error) {
	if h.NoCoreScheduling {
		return false, nil
	}
	err := jailer.CheckCoreScheduling()
	if err != nil && !errors.Is(err, jailer.ErrNoSMT) && !errors.Is(err, jailer.ErrNoCoreScheduling) {
		return false, fmt.Errorf("ask whether this host has core scheduling: %w", err)
	}
	return err == nil, nil
}

// socketPair makes a stream whose first end has deadlines.
func socketPair(nonBlocking bool) (ours *os.File, theirs int, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, 0, os.NewSyscallError("socketpair", err)
	}
	if !nonBlocking {
		_, _ = unix.FcntlInt(uintptr(fds[1]), unix.F_SETFL, 0) // cannot fail on a new socket
	}
	return os.NewFile(uintptr(fds[0]), "sandbox"), fds[1], nil
}

func (j *jail) removeGroup() error {
	if j.left {
		j.host.leaked.Store(true)
		return j.group.Close()
	}
	err := j.group.Remove()
	if err != nil {
		j.host.leaked.Store(true)
	}
	return err
}

func (j *jail) setLimits(limits cgroups.Limits) error {
	if j.group == nil || limits == j.limits {
		return nil
	}
	if err := j.group.Set(limits); err != nil {
		return err
	}
	j.limits = limits
	return nil
}

// call makes a request. A VMM that does not answer properly in time is killed.
func (j *jail) call(request *control.Message, timeout time.Duration) (*control.Message, error) {
	reply, err := j.exchange(request, timeout)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		j.kill(fmt.Errorf("the VMM was killed: %w", ErrUnresponsive))
	case errors.Is(err, control.ErrMalformed):
		j.kill(fmt.Errorf("the VMM was killed for a %w", err))
	case err != nil:
		// It is on its way out, and its own cause says more.
		select {
		case <-j.done:
		case <-time.After(timeout):
			j.kill(fmt.Errorf("the VMM was killed: %w", err))
		}
	case reply.Version != j.version:
		reply.Files.Close()
		j.kill(fmt.Errorf("the VMM speaks control protocol %d, not %d; install %s from the same release as this program",
			reply.Version, j.version, j.host.VMM))
	case reply.Error != nil:
		reply.Files.Close()
		return nil, reply.Error
	default:
		// The VMM has a processor for each thread that blocks, so nothing waits for its monitor.
		j.calmed.Do(func() { sysmon.Calm(j.process.Pid(), 10*time.Millisecond) })
		if request.Op != control.OpDescribe {
			reply.Files.Close()
		}
		return reply, nil
	}
	<-j.done
	return nil, j.cause
}

func (j *jail) exchange(request *control.Message, timeout time.Duration) (*control.Message, error) {
	j.calling.Lock()
	defer j.calling.Unlock()
	if err := errors.Join(j.conn.File.SetReadDeadline(time.Now().Add(timeout)), j.send(request, timeout)); err != nil {
		return nil, err
	}
	reply, err := j.conn.Receive()
	if err == nil && reply.Op == control.OpEnded {
		reply.Files.Close()
		j.lastWords = reply
		return nil, io.EOF
	}
	return reply, err
}

func (j *jail) send(request *control.Message, timeout time.Duration) error {
	if err := j.conn.File.SetWriteDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	return j.conn.Send(request)
}

func (j *jail) kill(cause error) {
	j.ending.Do(func() { j.cause = cause })
	if !j.left {
		_ = j.process.Kill() // removing the cgroup tries again
	}
}

func (j *jail) watch() {
	exit, err := j.process.Wait()
	j.ending.Do(func() {
		if j.cause = err; err == nil {
			j.cause = j.explain(exit)
		}
	})
	j.finish()
}

func (j *jail) finish() { j.once.Do(func() { close(j.done) }) }

// explain finds out why the process has ended by itself.
func (j *jail) explain(exit jailer.Exit) error {
	if exit.FilterKill() {
		return ErrFilter
	}
	// A VMM could have left its end of the socket open, in flight to itself.
	_ = j.conn.File.SetReadDeadline(time.Now().Add(time.Second))
	j.calling.Lock()
	defer j.calling.Unlock()
	if j.lastWords == nil {
		if last, err := j.conn.Receive(); err == nil {
			last.Files.Close()
			j.lastWords = last
		}
	}
	if last := j.lastWords; last != nil && last.Op == control.OpEnded && last.Error != nil {
		return withLog(last.Error, "the guest's console", last.Blob)
	}
	if j.group != nil {
		if usage, err := j.group.Usage(); err == nil && usage.OOMKills > 0 {
			return ErrMemory
		}
	}
	if j.stderr == nil {
		return errors.New("the VMM has ended")
	}
	_ = j.stderr.SetReadDeadline(time.Now().Add(time.Second))
	log, _ := io.ReadAll(io.LimitReader(j.stderr, 2048))
	return withLog(fmt.Errorf("the VMM %v", exit), "its own output", log)
}

// withLog adds the last lines of an untrusted log to err.
func withLog(err error, name string, log []byte) error {
	lines := strings.FieldsFunc(string(log[max(len(log)-4096, 0):]), func(r rune) bool { return r == '\n' || r == '\r' })
	if len(lines) == 0 {
		return err
	}
	var b strings.Builder
	for _, line := range lines[max(len(lines)-30, 0):] {
		b.WriteString("\n  | " + protocol.Printable(line))
	}
	return fmt.Errorf("%w; %s ends:%s", err, name, &b)
}

// Done is closed once the VMM has ended.
func (j *jail) Done() <-chan struct{} { return j.done }

// Err returns why the VMM has ended, or nil if it has not.
func (j *jail) Err() error {
	select {
	case <-j.done:
		return j.cause
	default:
		return nil
	}
}

// Close kills the VMM and removes the jail.
func (j *jail) Close() error {
	j.kill(ErrClosed)
	<-j.done
	j.prepared.release()
	j.prepared = nil
	return j.cleanup.Run()
}
