package fake

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// memory is what a snapshot has of a guest, apart from its disk.
type memory struct {
	Hostname  string
	Seed      []byte
	Frozen    bool
	Value     string
	LastID    uint64
	Processes []protocol.Process
}

// await runs f under the lock, once the guest runs and ready accepts. It reports false if the
// VMM is killed first.
func (v *VMM) await(ready func() bool, f func()) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	for v.life.Err() == nil && (v.standsStillLocked() || !ready()) {
		v.changed.Wait()
	}
	if v.life.Err() != nil {
		return false
	}
	f()
	v.changed.Broadcast()
	return true
}

func always() bool { return true }

func (v *VMM) boot(conn *protocol.Conn, _ *os.File) {
	var setup protocol.Setup
	if conn.Receive(&setup) != nil {
		return
	}
	err := v.host.step("agent.boot", v)
	v.update(func() { v.memory = memory{Hostname: setup.Identity.Hostname, Seed: setup.Identity.Seed} })
	_ = conn.Send(protocol.Reply{Version: protocol.Version, Error: protocol.NewError(err)}) // the engine may have gone
}

// answer serves one request. A failure to send means that the engine has gone, and is ignored.
func (v *VMM) answer(conn *protocol.Conn, stream *os.File) {
	var request protocol.Request
	if conn.Receive(&request) != nil {
		return
	}
	err := v.host.step("agent."+string(request.Op), v)
	var replies []protocol.Reply
	switch {
	case err != nil && request.Op == protocol.OpThaw:
		v.await(always, func() { v.memory.Frozen = false })
	case err != nil:
	case request.Op == protocol.OpStart:
		v.start(conn, request.Command)
		return
	case request.Op == protocol.OpAttach:
		v.follow(conn, request.Process)
		return
	case request.Op == protocol.OpLog:
		_ = conn.Send(protocol.Reply{Process: &protocol.Process{ID: request.Process}})
		_ = conn.Send(protocol.Reply{Exit: &protocol.Exit{}})
		return
	case request.Op == protocol.OpDial:
		v.serveHTTP(conn, stream, request.Port)
		return
	case request.Op == protocol.OpWrite:
		_, err = io.Copy(io.Discard, conn.Body())
	default:
		v.await(always, func() { replies, err = v.actLocked(&request) })
	}
	if v.life.Err() != nil {
		return
	}
	for _, reply := range append(replies, protocol.Reply{Error: protocol.NewError(err)}) {
		_ = conn.Send(reply)
	}
}

func (v *VMM) actLocked(request *protocol.Request) (replies []protocol.Reply, err error) {
	m := &v.memory
	switch request.Op {
	case protocol.OpFreeze, protocol.OpThaw:
		m.Frozen = request.Op == protocol.OpFreeze
		if identity := request.Identity; identity != nil {
			m.Hostname, m.Seed = identity.Hostname, identity.Seed
		}
	case protocol.OpSync, protocol.OpFinish:
		err = v.disk.Flush()
	case protocol.OpProcesses:
		for _, p := range m.Processes {
			replies = append(replies, protocol.Reply{Process: &p})
		}
	case protocol.OpKill, protocol.OpSignal:
		p := v.processLocked(request.Process)
		if p == nil {
			return nil, unix.ESRCH
		}
		p.Exit = &protocol.Exit{Signal: cmp.Or(request.Signal, int(unix.SIGKILL))}
	case protocol.OpPrepare:
	case protocol.OpUsage:
		replies = append(replies, protocol.Reply{Usage: &protocol.Usage{}})
	default:
		err = unix.ENOSYS
	}
	return replies, err
}

func (v *VMM) processLocked(id uint64) *protocol.Process {
	if i := slices.IndexFunc(v.memory.Processes, func(p protocol.Process) bool { return p.ID == id }); i >= 0 {
		return &v.memory.Processes[i]
	}
	return nil
}

// serveHTTP answers one request on port 80 or the code interpreter's, with the guest's name and the request's head.
func (v *VMM) serveHTTP(conn *protocol.Conn, stream io.Writer, port uint16) {
	if port != 80 && port != 49999 {
		_ = conn.Send(protocol.Reply{Error: protocol.NewError(unix.ECONNREFUSED)})
		return
	}
	_ = conn.Send(protocol.Reply{})
	request, err := http.ReadRequest(bufio.NewReader(conn.Rest()))
	if err != nil {
		return
	}
	head, _ := httputil.DumpRequest(request, false) // it cannot fail without a body
	var hostname string
	if v.await(always, func() { hostname = v.memory.Hostname }) {
		_, _ = fmt.Fprintf(stream, "HTTP/1.0 200 OK\r\n\r\n%s\n%s", hostname, head)
	}
}
