// Package vmmserver is the body of bulkhead-vmm: it enters its jail, and then
// runs one machine as the engine directs. It trusts the engine.
package vmmserver

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/vmmfilter"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

type server struct {
	kvm   *os.File
	conn  atomic.Pointer[control.Conn]
	door  int // -1 until detached
	alarm atomic.Pointer[os.File]

	loaded  bool
	machine *vmm.Machine
	mapped  int // how many layers it was made with
	config  control.Machine
	names   []string // of the devices
	vsock   *vsock.Device
	disk    *layer.Disk
	marks   []int // the top's, if it has any
	held    [vmm.MaxDevices]atomic.Bool
	draft   *vmm.Draft
	// settle does what the last snapshot left for later, or waits until that is done.
	settle func()
	// stayed is set if that snapshot left the machine paused, and settle has not been started.
	stayed bool

	// pausing is held to pause or resume the machine while settle may be under way.
	pausing sync.Mutex
	paused  bool

	// files holds what the machine runs on, and wrapped keeps some of it open.
	files   control.Files
	wrapped []*os.File
}

// Run serves the engine until it goes away. If the machine ends, so does the process.
func Run() error {
	// A huge page in the heap would cost milliseconds to clear, and most of the
	// VMM's memory. The build's settings keep one from coming before this.
	_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0)
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGPIPE)
	if err := jailer.Enter(vmmfilter.Rules()); err != nil {
		return err
	}
	debug.SetGCPercent(50) // the heap is collected at 2 MiB, which a start stays under

	s := &server{kvm: os.NewFile(control.KVMFD, "/dev/kvm"), door: -1, settle: func() {}}
	for fd := control.ControlFD; ; {
		conn := &control.Conn{File: os.NewFile(uintptr(fd), "control")}
		s.conn.Store(conn)
		serve(conn, s.handle)
		_ = conn.File.Close()
		if s.door < 0 {
			return nil
		}
		var err error = unix.EINTR
		for errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
			fd, _, err = unix.Accept4(s.door, 0)
		}
		if err != nil {
			return fmt.Errorf("wait for the next engine: %w", err)
		}
	}
}

// serve answers requests in order. A draft takes as long as there is memory to write, so
// streams are connected meanwhile.
func serve(conn *control.Conn, handle func(request, reply *control.Message) error) {
	answer := func(request *control.Message) {
		reply := &control.Message{Version: control.Version}
		reply.Error = control.NewError(handle(request, reply))
		request.Files.Close()
		// A stream that cannot be connected is closed, which says enough.
		if !request.Op.IsOneWay() {
			_ = conn.Send(reply) // if the engine has gone, Receive says so
		}
	}
	var drafting sync.WaitGroup
	defer drafting.Wait()
	for {
		request, err := conn.Receive()
		if err != nil {
			return
		}
		if !request.Op.IsOneWay() {
			drafting.Wait()
		}
		if request.Op == control.OpDraft {
			drafting.Go(func() { answer(request) })
		} else {
			answer(request)
		}
	}
}

func (s *server) handle(r, reply *control.Message) (err error) {
	s.takeAlarm(r.Files)
	switch {
	case r.Op == control.OpPing:
		return nil
	case r.Op == control.OpPrepare && !s.loaded && r.Machine != nil:
		if s.machine == nil && !r.Hurried {
			s.rehearse()
		}
		if err = s.prepare(r.Machine, r.Files[control.MemoryLayers]); err == nil && !r.Hurried {
			s.machine.PrefaultLayers()
		}
		return err
	case r.Op == control.OpLoad && !s.loaded && r.Machine != nil:
		if err := s.load(r); err != nil {
			return err
		}
		s.loaded = true
		go s.reportEnd()
		s.machine.RunUntil(r.Until)
		s.setPaused(r.Paused)
		return nil
	case !s.loaded:
		return fmt.Errorf("request %q needs a machine", r.Op)
	}
	switch r.Op {
	case control.OpConnect:
		for _, stream := range r.Files.Take(control.Stream) {
			err = s.vsock.Connect(protocol.AgentPort, stream)
		}
	case control.OpExtend:
		s.machine.RunUntil(r.Until)
	case control.OpPause:
		s.setPaused(true)
	case control.OpResume:
		s.resume()
	case control.OpDraft:
		err = s.copyMemory(r.Files)
	case control.OpSnapshot:
		reply.Blob, err = s.snapshot(r)
	case control.OpConsole:
		reply.Blob = s.machine.Console()
	case control.OpDevices:
		reply.Devices = s.describeDevices()
	case control.OpDetach:
		if s.door >= 0 {
			_ = unix.Close(s.door)
		}
		s.door = r.Files.One(control.Door)
		r.Files.Take(control.Door)
	case control.OpDescribe:
		reply.Files, reply.Paused = s.files, s.paused
	default:
		err = fmt.Errorf("unknown request %q", r.Op)
	}
	return err
}

func (s *server) setPaused(paused bool) {
	s.pausing.Lock()
	defer s.pausing.Unlock()
	s.paused = paused
	if paused {
		s.machine.Pause()
	} else {
		s.machine.Resume()
	}
}

func (s *server) reportEnd() { s.end(s.machine.Wait()) }

func (s *server) end(cause error) {
	// If this fails, no engine is listening.
	_ = s.conn.Load().Send(&control.Message{Op: control.OpEnded, Version: control.Version, Error: control.NewError(cause), Blob: s.machine.Console()})
	os.Exit(0)
}
