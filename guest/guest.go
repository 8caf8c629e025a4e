// Package guest is a sandbox's PID 1 and agent. It builds a container-like root,
// and then runs commands and moves files for the engine.
//
// It trusts the host. It keeps itself alive through an unruly workload, but is no
// security boundary: the workload is root, and the host trusts neither.
package guest

import (
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/e2b"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/sysmon"
)

type agent struct {
	workload  *workload
	processes *processes
	identity  *identity
	volumes   volumes
}

// Main does the job that the program's name asks for. As the agent it returns only if it fails.
func Main() error {
	name, args := filepath.Base(os.Args[0]), os.Args[1:]
	switch {
	case name == systemdStage:
		return becomeSystemd(args)
	case len(args) == 1 && args[0] == e2b.Job:
		return e2b.Own().PrepareTemplate()
	case os.Getpid() != 1:
		return containerFiles.Main(args)
	}
	return run()
}

func run() error {
	began := time.Now()
	if mount("proc", "/proc", "proc", hardened, "") == nil {
		sysmon.Calm(1, time.Millisecond) // how long one request that blocks can hold up the rest
	}
	host, err := dialHost(protocol.SetupPort)
	if err != nil {
		return err
	}
	conn := protocol.NewConn(host)
	a, listener, err := boot(conn)
	if err := conn.Send(protocol.Reply{Version: protocol.Version, Took: time.Since(began), Error: protocol.NewError(err)}); err != nil {
		return err
	}
	if err != nil {
		// The engine ends the machine once it has read why.
		_, _, _ = conn.Next()
		return err
	}
	_ = conn.Close()
	for order := uint64(1); ; order++ {
		stream, err := accept(listener)
		if err != nil {
			return err
		}
		go a.serve(stream, order)
	}
}

func boot(conn *protocol.Conn) (a *agent, listener *os.File, err error) {
	var setup protocol.Setup
	if err := conn.Receive(&setup); err != nil {
		return nil, nil, err
	}
	a = &agent{}
	if err := enterRoot(&setup); err != nil {
		return nil, nil, err
	}
	if a.workload, err = newWorkload(); err != nil {
		return nil, nil, err
	}
	if err := a.volumes.mount(setup.Volumes); err != nil {
		return nil, nil, err
	}
	if err := setUpNetwork(setup.Network); err != nil {
		return nil, nil, err
	}
	if a.identity, err = newIdentity(&setup); err != nil {
		return nil, nil, err
	}
	if a.processes, err = newProcesses(a.workload); err != nil {
		return nil, nil, err
	}
	listener, err = listen(protocol.AgentPort)
	return a, listener, err
}

func (a *agent) serve(stream *os.File, order uint64) {
	conn := protocol.NewConn(stream)
	defer conn.Close()
	var r protocol.Request
	if conn.Receive(&r) != nil {
		return
	}
	var reply protocol.Reply
	var err error
	switch r.Op {
	case protocol.OpFreeze, protocol.OpThaw:
		if err = a.freezeOrThaw(&r, order); err == nil && r.Identity != nil {
			err = a.processes.runHooks()
		}
	case protocol.OpSync:
		unix.Sync()
	case protocol.OpFinish:
		err = a.finish()
	case protocol.OpUsage:
		reply.Usage, err = usage()
	case protocol.OpStart, protocol.OpAttach:
		if err = a.processes.run(conn, &r); err == nil {
			return
		}
	case protocol.OpLog:
		if err = a.processes.log(conn, &r); err == nil {
			return
		}
	case protocol.OpInput, protocol.OpSignal, protocol.OpKill, protocol.OpResize:
		err = a.processes.control(&r)
	case protocol.OpProcesses:
		err = a.processes.list(conn)
	case protocol.OpDial:
		if err = forward(conn, stream, &r); err == nil {
			return
		}
	default:
		if err = a.processes.systemd.join(); err == nil {
			reply.Entry, err = serveFiles(conn, &r)
		}
	}
	reply.Error = protocol.NewError(err)
	_ = conn.Send(reply) // there is nobody else to tell
}

func (a *agent) finish() error {
	if err := a.workload.killAll(); err != nil {
		return err
	}
	return a.volumes.freeze()
}

func usage() (*protocol.Usage, error) {
	total, available, err := memoryInfo()
	if err != nil {
		return nil, err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return nil, err
	}
	return &protocol.Usage{
		MemoryUsed: total - available, MemoryTotal: total,
		DiskUsed: (disk.Blocks - disk.Bfree) * uint64(disk.Bsize), DiskTotal: disk.Blocks * uint64(disk.Bsize),
	}, nil
}
