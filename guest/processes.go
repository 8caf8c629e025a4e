package guest

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	maxRunning = 4096
	// maxUnclaimed is how many ended processes wait for someone to attach.
	maxUnclaimed = 256
)

// processes is the table of what the agent has started. It reaps orphans too.
type processes struct {
	workload *workload
	null     *os.File // held open, since the workload can remove it
	systemd  systemd

	mu        sync.Mutex
	lastID    uint64
	byID      map[uint64]*process
	byPID     map[int]*process // until reaped
	unclaimed []uint64
}

func newProcesses(w *workload) (*processes, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	t := &processes{workload: w, null: null, byID: map[uint64]*process{}, byPID: map[int]*process{}}
	err = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20})
	err = errors.Join(err, unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}))
	// No signal from the workload may end the agent.
	err = errors.Join(err, surviveSignals())
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD, unix.SIGSEGV)
	go func() {
		for range children {
			for t.reap() {
			}
		}
	}()
	return t, err
}

func (t *processes) reap() (again bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
	if p := t.byPID[pid]; p != nil {
		delete(t.byPID, pid)
		go t.finish(p, status)
	}
	return pid > 0 || errors.Is(err, unix.EINTR)
}

// run serves OpStart and OpAttach. It fails only before it has replied.
func (t *processes) run(conn *protocol.Conn, r *protocol.Request) (err error) {
	var p *process
	if r.Op == protocol.OpAttach {
		p, err = t.find(r.Process)
	} else if err = t.systemd.join(); err == nil {
		p, err = t.start(r.Command, r.Options)
	}
	if err != nil {
		return err
	}
	// A failed send shows again as the output is sent.
	_ = conn.Send(protocol.Reply{Process: &protocol.Process{ID: p.id, PID: p.pid}})
	attach := r.Op == protocol.OpAttach || !r.Command.Detach
	if attach && p.output.attach(conn) {
		t.forget(p)
		return nil
	}
	if r.Op == protocol.OpStart {
		p.pump()
	}
	if attach {
		p.feed(conn)
		p.output.detach(conn)
	}
	return nil
}

func (t *processes) start(c *protocol.Command, o protocol.Options) (*process, error) {
	l, err := prepare(c, o.Login, t.null)
	if err != nil {
		return nil, err
	}
	defer func() { _ = l.theirs.Run() }()
	started, err := t.systemd.claim(l)
	if err != nil {
		return nil, errors.Join(err, l.ours.Run())
	} else if started != nil {
		defer started()
	}
	p := newProcess(c, l)
	p.patient = o.UntilClosed && !p.terminal
	p.oomKills = t.workload.oomKills()
	// p is locked until it has its group, which its end needs.
	p.mu.Lock()
	defer p.mu.Unlock()
	p.group, err = t.workload.start(l.group, func(cgroup int) (err error) {
		// Held across the fork, so that the child is known before it is reaped.
		t.mu.Lock()
		defer t.mu.Unlock()
		if len(t.byPID) >= maxRunning {
			return fmt.Errorf("%d commands are running already: %w", maxRunning, unix.EAGAIN)
		}
		if p.pid, err = l.exec(cgroup); err == nil {
			t.lastID++
			p.id, t.byID[t.lastID], t.byPID[p.pid] = t.lastID, p, p
		}
		return err
	})
	if err != nil {
		_ = l.ours.Run()
		return nil, err
	}
	return p, nil
}

func (t *processes) finish(p *process, status unix.WaitStatus) {
	exit := &protocol.Exit{Code: status.ExitStatus()}
	if status.Signaled() {
		exit = &protocol.Exit{Signal: int(status.Signal())}
	}
	exit.OOM = status != 0 && t.workload.oomKills() != p.oomKills
	p.drain()

	p.mu.Lock()
	group := p.group
	p.group, p.exit = nil, exit
	p.mu.Unlock()
	t.workload.release(group)
	if group.name == systemdGroup {
		t.systemd.ended()
	}
	defer close(p.finished)

	if p.output.finish(exit) {
		t.forget(p)
		return
	}
	t.mu.Lock()
	t.unclaimed = slices.DeleteFunc(append(t.unclaimed, p.id), func(id uint64) bool { return t.byID[id] == nil })
	var oldest *process
	if len(t.unclaimed) > maxUnclaimed {
		oldest = t.byID[t.unclaimed[0]]
	}
	t.mu.Unlock()
	if oldest != nil {
		t.forget(oldest)
	}
}

func (t *processes) forget(p *process) {
	t.mu.Lock()
	delete(t.byID, p.id)
	t.mu.Unlock()
	p.output.release()
}

func (t *processes) find(id uint64) (*process, error) {
	t.mu.Lock()
	p := t.byID[id]
	t.mu.Unlock()
	if p != nil && !p.output.wasSeen() {
		return p, nil
	}
	return nil, fmt.Errorf("process %d: %w", id, unix.ESRCH)
}

func (t *processes) control(r *protocol.Request) error {
	p, err := t.find(r.Process)
	if err != nil {
		return err
	}
	switch r.Op {
	case protocol.OpInput:
		return p.input(r.Input, r.All)
	case protocol.OpResize:
		if !p.terminal || r.Terminal == nil {
			return fmt.Errorf("process %d: %w", p.id, unix.ENOTTY)
		}
		return control(p.stdout, func(fd int) error { return resize(fd, r.Terminal) })
	case protocol.OpKill:
		p.stopWaiting()
		return p.kill()
	}
	if signal := unix.Signal(r.Signal); (signal == unix.SIGTERM || signal == unix.SIGKILL) && p.stopWaiting() {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byPID[p.pid] != p {
		return fmt.Errorf("process %d: %w", p.id, unix.ESRCH)
	}
	if r.All {
		return unix.Kill(-p.pid, unix.Signal(r.Signal))
	}
	return unix.Kill(p.pid, unix.Signal(r.Signal))
}

func (t *processes) list(conn *protocol.Conn) error {
	t.mu.Lock()
	all := maps.Clone(t.byID)
	t.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(all)) {
		if all[id].output.wasSeen() {
			continue
		}
		if err := conn.Send(protocol.Reply{Process: all[id].describe()}); err != nil {
			return err
		}
	}
	return nil
}
