package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

const (
	// A gateway that keeps dying is started again after a wait, which doubles between these.
	firstRetry = 10 * time.Millisecond
	lastRetry  = 5 * time.Second
	// steadyTime is how long one must last for the next to get the shortest wait. It is
	// short, or one guest that could crash it now and then would keep the rest offline.
	steadyTime = 100 * time.Millisecond
	maxLog     = 2048
)

// process is one life of the gateway.
type process struct {
	conn  *calls.Conn
	jail  Process
	ended chan struct{} // closed once it is gone, and cause is set
	cause error
}

func (e *Egress) current() *process {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.process
}

func (e *Egress) setCurrent(p *process) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.process = p
}

// startOnce fails until a first gateway has run.
func (e *Egress) startOnce() error {
	e.starting.Lock()
	defer e.starting.Unlock()
	if e.supervised {
		return nil
	}
	p, err := e.launch()
	if err != nil {
		return fmt.Errorf("start the gateway: %w", err)
	}
	e.setCurrent(p)
	e.supervised = true
	e.supervisor.Go(func() { e.supervise(p) })
	return nil
}

func (e *Egress) launch() (*process, error) {
	jail, socket, log, err := e.config.Host.StartGateway()
	if err != nil {
		return nil, err
	}
	p := &process{jail: jail, ended: make(chan struct{})}
	if p.conn, err = calls.Open(socket, e.answers()); err != nil {
		return nil, errors.Join(err, log.Close(), jail.Close())
	}
	go p.watch(log)

	settings := gateway.Settings{Upstream: e.config.Upstream, AskEngine: e.config.Upstream.Resolver != nil, InCluster: e.config.IsCluster != nil}
	settings.Upstream.Resolver = nil
	stop := p.killIfSilent(e.config.Timeout, func() bool { return false })
	defer stop()
	if _, err := gateway.Configure.Call(context.Background(), p.conn, settings); err != nil {
		p.kill()
		return nil, errors.Join(err, p.cause)
	}
	return p, nil
}

func (p *process) watch(log *os.File) {
	defer close(p.ended)
	defer log.Close()
	go func() {
		<-p.conn.Done()
		_ = p.jail.Kill() // Close tries again
	}()
	// It writes only as it dies, and a panic can print more than the pipe holds.
	words, _ := io.ReadAll(io.LimitReader(log, maxLog))
	if len(words) == maxLog {
		_ = p.jail.Kill() // likewise
	}
	exit, err := p.jail.Wait()
	_ = p.conn.Close() // it cannot fail
	if err == nil {
		err = fmt.Errorf("the gateway: %v", exit)
	}
	if len(words) > 0 {
		err = fmt.Errorf("%w: %s", err, protocol.Printable(string(words)))
	}
	p.cause = errors.Join(err, p.jail.Close())
}

// kill returns once the process is gone, and with it every connection that it had.
func (p *process) kill() {
	_ = p.conn.Close() // it cannot fail
	<-p.ended
}

// killIfSilent bounds a call, until stop. The time starts afresh while excused says so.
func (p *process) killIfSilent(timeout time.Duration, excused func() bool) (stop func()) {
	var stopped atomic.Bool
	var check func()
	check = func() {
		switch {
		case stopped.Load():
		case excused():
			time.AfterFunc(timeout, check)
		default:
			p.kill()
		}
	}
	timer := time.AfterFunc(timeout, check)
	return func() {
		stopped.Store(true)
		timer.Stop()
	}
}

// supervise keeps a gateway running, until Close.
func (e *Egress) supervise(p *process) {
	log, delay := e.config.Logger, firstRetry
	for {
		began := time.Now()
		select {
		case <-e.closing.Done():
			p.kill()
			return
		case <-p.ended:
		}
		e.setCurrent(nil)
		log.Error("the gateway has ended, and guests have no network until it is started again", "error", p.cause)
		if time.Since(began) > steadyTime {
			delay = firstRetry
		}
		started := e.retry(&delay, "could not start the gateway again", func() (err error) {
			p, err = e.launch()
			return err
		})
		if !started {
			return
		}
		e.setCurrent(p)
		if e.rejoinAll() != nil {
			e.retry(&delay, "a guest still has no network", e.rejoinAll)
		}
		log.Info("the gateway has been started again")
	}
}

// retry waits and then tries step, until it works or Close is called.
func (e *Egress) retry(delay *time.Duration, complaint string, step func() error) (worked bool) {
	for {
		select {
		case <-e.closing.Done():
			return false
		case <-time.After(*delay):
		}
		*delay = min(*delay*2, cmp.Or(e.config.LastRetry, lastRetry))
		err := step()
		if err == nil {
			return true
		}
		e.config.Logger.Error(complaint, "error", err)
	}
}

func (e *Egress) rejoinAll() error {
	var group errgroup.Group
	group.SetLimit(16)
	for _, n := range e.networks.All() {
		group.Go(n.rejoin)
	}
	return group.Wait()
}
