package helper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/egress/link"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// callsFD is the descriptor on which the helper's process hears its requests.
const callsFD = 3

// Client asks a helper. It is safe for concurrent use.
type Client struct {
	peer  calls.Peer
	gone  <-chan struct{}
	close func() error
}

// InProcess returns a helper that runs in the caller's process.
func InProcess(config Config) *Client {
	s := newServer(config)
	return &Client{peer: s.table(), close: s.close}
}

// Start runs a helper in a process of its own, which ends with this one. It needs root.
func Start(config Config) (*Client, error) {
	settings, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	ours, theirs, err := calls.Pair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	conn, err := calls.Open(ours, nil)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(filepath.Join(config.AssetsDir, assets.Helper), string(settings))
	cmd.Env = append(os.Environ(), "GOMAXPROCS="+strconv.Itoa(min(runtime.GOMAXPROCS(0), 16)))
	cmd.Stderr, cmd.ExtraFiles, cmd.SysProcAttr = os.Stderr, []*os.File{theirs}, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the root helper: %w", err), conn.Close())
	}
	return &Client{peer: conn, gone: conn.Done(), close: func() error { return errors.Join(conn.Close(), cmd.Wait()) }}, nil
}

// Run is the body of bulkhead-helper.
func Run(settings string) error {
	var config Config
	if err := json.Unmarshal([]byte(settings), &config); err != nil {
		return errors.New(`this program is started by "bulkhead serve", and is not meant to be run by hand`)
	}
	syscall.CloseOnExec(callsFD)
	// The daemon may need it to drain. Ignoring them would pass that on to its children.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGPIPE)
	turn, err := os.Open(config.LiveDir)
	if err != nil {
		return err
	}
	defer turn.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(turn.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return os.NewSyscallError("flock", err)
	}

	s := newServer(config)
	conn, err := calls.Open(os.NewFile(callsFD, "calls"), s.table())
	if err != nil {
		return err
	}
	<-conn.Done()
	return s.close()
}

// Gone is closed once a helper in another process has ended.
func (c *Client) Gone() <-chan struct{} { return c.gone }

// Close ends the helper. VMMs that can outlive their engine go on.
func (c *Client) Close() error { return c.close() }

func ask[In, Out any](c *Client, m calls.Method[In, Out], in In) (Out, error) {
	return m.Call(context.Background(), c.peer, in)
}

func tell[In any](c *Client, m calls.Method[In, calls.None], in In) error {
	_, err := ask(c, m, in)
	return err
}

// Prepare implements [Jails].
func (c *Client) Prepare() (string, error) { return ask(c, prepare, calls.None{}) }

// CPU implements [Jails].
func (c *Client) CPU(model vmm.Model) (string, error) { return ask(c, describeCPU, model) }

// Reclaim implements [Jails].
func (c *Client) Reclaim(keep []string) error { return tell(c, reclaim, keep) }

// MemoryShare implements [Jails].
func (c *Client) MemoryShare() float64 {
	share, _ := ask(c, memoryShare, calls.None{}) // with no helper, nothing can start anyway
	return share
}

// StartVMM implements [Jails].
func (c *Client) StartVMM(limits Limits) (_ Process, control, log *os.File, err error) {
	return start(c, startVMM, limits)
}

// StartGateway returns the gateway, with the socket to it and its standard error.
func (c *Client) StartGateway() (_ Process, socket, log *os.File, err error) {
	return start(c, startGateway, calls.None{})
}

func start[In any](c *Client, m calls.Method[In, started], in In) (_ Process, socket, log *os.File, err error) {
	jail, files, err := m.Exchange(context.Background(), c.peer, in, 2)
	if err != nil {
		if jail.Handle != 0 {
			_ = (&held{c, jail}).Close() // there was no room for its descriptors
		}
		return nil, nil, nil, err
	}
	return &held{c, jail}, files[0], files[1], nil
}

// AdoptVMM implements [Jails].
func (c *Client) AdoptVMM(pid int, group string) (Process, error) {
	jail, err := ask(c, adoptVMM, orphan{pid, group})
	if err != nil {
		return nil, err
	}
	return &held{c, jail}, nil
}

// NewLink is [link.New].
func (c *Client) NewLink() (link.Link, *os.File, error) { return link.New(c.peer) }

// AdoptLink is [link.Adopt].
func (c *Client) AdoptLink(tap *os.File) (link.Link, map[netip.Addr]string, error) {
	return link.Adopt(c.peer, tap)
}

// Login returns root's credentials for a repository.
func (c *Client) Login(ctx context.Context, repository string) (login.Credentials, error) {
	return findLogin.Call(ctx, c.peer, repository)
}

// HostIsGoingDown tells a service's stop at a shutdown from one at an upgrade, which come
// as the same signal.
func (c *Client) HostIsGoingDown() bool {
	down, _ := ask(c, goingDown, calls.None{}) // with no helper, nothing can be drained
	return down
}

// RemoteKey is [Config.RemoteKeyFile], as package keyfile has one.
type RemoteKey struct{ Client *Client }

// Read returns the key.
func (k RemoteKey) Read() ([]byte, error) { return ask(k.Client, remoteKey, false) }

// Make makes the key, unless there is one.
func (k RemoteKey) Make() ([]byte, error) { return ask(k.Client, remoteKey, true) }

// held is a process that the helper has.
type held struct {
	client *Client
	jail   started
}

func (h *held) PID() int                      { return h.jail.PID }
func (h *held) Group() string                 { return h.jail.Group }
func (h *held) Tune(t Tuning) error           { return tell(h.client, tune, tuning{h.jail.Handle, t}) }
func (h *held) Usage() (cgroups.Usage, error) { return ask(h.client, usage, h.jail.Handle) }
func (h *held) Kill() error                   { return tell(h.client, kill, h.jail.Handle) }
func (h *held) Wait() (jailer.Exit, error)    { return ask(h.client, wait, h.jail.Handle) }
func (h *held) Close() error                  { return tell(h.client, release, releasing{h.jail.Handle, false}) }
func (h *held) Leave() error                  { return tell(h.client, release, releasing{h.jail.Handle, true}) }

func (h *held) Pagemap() (*os.File, error) {
	_, files, err := pagemap.Exchange(context.Background(), h.client.peer, h.jail.Handle, 1)
	if err != nil {
		return nil, err
	}
	return files[0], nil
}

func (h *held) CPUTime() time.Duration {
	// This is the id of a process's CPU clock, as clock_getcpuclockid(3) makes it. Anyone may read one.
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^h.jail.PID<<3|2), &used) // it may just have ended
	return time.Duration(used.Nano())
}
