package guest

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	// grace is how long a command's children may go on writing after its end.
	grace = 500 * time.Millisecond
	// maxPipe is the most that a pipe holds, given the default pipe-max-size.
	maxPipe = 1 << 20
)

// process is one command and its streams.
type process struct {
	id                    uint64
	pid                   int
	args                  []protocol.Text
	label                 protocol.Text
	terminal              bool
	oomKills              uint64 // the workload's count when it started
	stdin, stdout, stderr *os.File
	pumps                 sync.WaitGroup
	ended, finished       chan struct{} // it has exited; and its exit is set
	output                output

	mu    sync.Mutex
	group *group // until it has ended
	exit  *protocol.Exit
	// patient is set while its exit is to wait for its pipes to close.
	patient bool
}

func newProcess(c *protocol.Command, l *launch) *process {
	p := &process{args: c.Args, label: c.Label, terminal: c.Terminal != nil, stdin: l.stdin, stdout: l.stdout, stderr: l.stderr}
	p.ended, p.finished = make(chan struct{}), make(chan struct{})
	p.output.keep = c.Detach
	p.pumps.Add(1)
	if p.stderr != nil {
		p.pumps.Add(1)
	}
	return p
}

func (p *process) describe() *protocol.Process {
	p.mu.Lock()
	defer p.mu.Unlock()
	return &protocol.Process{ID: p.id, PID: p.pid, Args: p.args, Label: p.label, Terminal: p.terminal, Exit: p.exit}
}

func (p *process) kill() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.group == nil {
		return nil
	}
	p.group.spent = true
	return kill(p.group.dir)
}

func (p *process) pump() {
	go p.copyOut(protocol.Data, p.stdout)
	if p.stderr != nil {
		go p.copyOut(protocol.Stderr, p.stderr)
	}
}

// drain returns once all that the ended command wrote has been passed on.
func (p *process) drain() {
	p.mu.Lock()
	close(p.ended)
	if !p.patient {
		p.startGrace()
	}
	p.mu.Unlock()
	if p.terminal {
		_ = p.stdin.SetWriteDeadline(time.Now())
	} else {
		_ = p.stdin.Close()
	}
	p.pumps.Wait()
}

func (p *process) startGrace() {
	deadline := time.Now().Add(grace)
	// These fail only for a stream that is absent or has ended.
	_, _ = p.stdout.SetReadDeadline(deadline), p.stderr.SetReadDeadline(deadline)
}

// stopWaiting gives up on the pipes. It reports whether they were all that was left to wait for.
func (p *process) stopWaiting() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.patient {
		return false
	}
	p.patient = false
	select {
	case <-p.ended:
		p.startGrace()
		return true
	default:
		return false
	}
}

func (p *process) copyOut(kind protocol.Kind, stream *os.File) {
	err := p.pass(kind, stream)
	for left := maxPipe; errors.Is(err, os.ErrDeadlineExceeded) && left > 0; {
		// A slow reader may have used up the grace. What is in the pipe is still owed.
		b := protocol.NewBuffer()
		var n int
		_ = control(stream, func(fd int) (err error) { n, err = unix.Read(fd, b.Data()); return err })
		left -= n
		if n > 0 {
			p.output.write(kind, b, n)
		} else {
			left = 0
		}
		b.Free()
	}
	p.pumps.Done()
	if errors.Is(err, os.ErrDeadlineExceeded) && stream.SetReadDeadline(time.Time{}) == nil {
		// Children that live on must not block, or die of SIGPIPE.
		_ = readEach(stream, func(*protocol.Buffer, int) {})
	}
	if p.terminal {
		<-p.ended // closing would hang up a command that has only closed its streams
	}
	_ = stream.Close()
}

func (p *process) pass(kind protocol.Kind, stream *os.File) error {
	return readEach(stream, func(b *protocol.Buffer, n int) { p.output.write(kind, b, n) })
}

// readEach reads stream to its end. It holds no buffer while it waits.
func readEach(stream *os.File, use func(*protocol.Buffer, int)) error {
	raw, err := stream.SyscallConn()
	for err == nil {
		var b *protocol.Buffer
		var n int
		err = raw.Read(func(fd uintptr) bool {
			b = protocol.NewBuffer()
			var err error
			if n, err = unix.Read(int(fd), b.Data()); n <= 0 {
				b.Free()
			}
			return !errors.Is(err, unix.EAGAIN)
		})
		if n <= 0 {
			break
		}
		use(b, n)
		b.Free()
	}
	return err
}

// feed passes the connection's data to the command until the connection ends.
func (p *process) feed(conn *protocol.Conn) {
	for {
		kind, n, err := conn.Next()
		if err != nil || kind == protocol.Message {
			return
		}
		// A command is free to stop reading.
		if kind == protocol.End {
			_ = p.input(nil, true)
		} else if conn.ReadData(n, func(data []byte) { _ = p.input(data, false) }) != nil {
			return
		}
	}
}

func (p *process) input(data []byte, last bool) error {
	if p.stdin == nil {
		return fmt.Errorf("process %d has no standard input: %w", p.id, unix.EPIPE)
	}
	if last && p.terminal {
		data, last = append(data, 'D'&0x1f), false
	}
	if _, err := p.stdin.Write(data); err != nil || !last {
		return err
	}
	return p.stdin.Close()
}
