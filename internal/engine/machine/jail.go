package machine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// jail is a VMM's process and all that confines it.
type jail struct {
	host     *Host
	process  helper.Process
	limits   helper.Limits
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
var spareLimits = helper.Limits{Memory: vmmMemory, Pids: vmmThreads}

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

// takeJail returns a spare that may serve o, or else a new jail that has those limits.
func (h *Host) takeJail(limits helper.Limits, o *Options) (*jail, error) {
	for {
		j, ok := h.spares.TakeBest(func(j *jail) int { return j.prepared.rank(o) })
		if !ok {
			return h.newJail(limits)
		}
		if j.Err() == nil {
			return j, nil
		}
		_ = j.Close() // it never had a guest
	}
}

func (h *Host) newJail(limits helper.Limits) (*jail, error) {
	process, socket, log, err := h.Jails.StartVMM(limits)
	if err != nil {
		return nil, err
	}
	// Nothing reads the log until the end.
	j := &jail{host: h, process: process, conn: &control.Conn{File: socket}, stderr: log, version: control.Version, limits: limits, done: make(chan struct{})}
	j.cleanup.Push(j.release)
	j.cleanup.Close(socket)
	j.cleanup.Close(log)
	go j.watch()
	return j, nil
}

// socketPair makes a stream whose first end has deadlines.
func socketPair() (ours *os.File, theirs int, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, 0, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "sandbox"), fds[1], nil
}

func (j *jail) release() error {
	if j.left {
		j.host.leaked.Store(true)
		return j.process.Leave()
	}
	err := j.process.Close()
	if err != nil {
		j.host.leaked.Store(true)
	}
	return err
}

// setLimits also bounds the size of the VMM's files, unless fileSize is 0.
func (j *jail) setLimits(limits helper.Limits, fileSize uint64) error {
	tuning := helper.Tuning{FileSize: fileSize}
	if limits != j.limits {
		tuning.Limits = &limits
	}
	if tuning == (helper.Tuning{}) {
		return nil
	}
	if err := j.process.Tune(tuning); err != nil {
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
		j.kill(fmt.Errorf("the VMM was killed: %w", api.ErrUnresponsive))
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
			reply.Version, j.version, assets.VMM))
	case reply.Error != nil:
		reply.Files.Close()
		return nil, reply.Error
	default:
		// The VMM has a processor for each thread that blocks, so nothing waits for its monitor.
		j.calmed.Do(func() { _ = j.process.Tune(helper.Tuning{Calm: true}) }) // it only saves time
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
		// Nothing is known of the process, so it is left for the next engine to adopt.
		if err != nil {
			j.cause, j.left = fmt.Errorf("%w: %w", api.ErrClosed, err), true
			return
		}
		j.cause = j.explain(exit)
	})
	j.finish()
}

func (j *jail) finish() { j.once.Do(func() { close(j.done) }) }

// explain finds out why the process has ended by itself.
func (j *jail) explain(exit jailer.Exit) error {
	if exit.FilterKill() {
		return api.ErrFilterKill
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
	if usage, err := j.process.Usage(); err == nil && usage.OOMKills > 0 {
		return api.ErrHostMemory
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
	j.kill(api.ErrClosed)
	<-j.done
	j.prepared.release()
	j.prepared = nil
	return j.cleanup.Run()
}
