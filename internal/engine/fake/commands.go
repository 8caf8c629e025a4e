package fake

import (
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// start runs one of a guest's programs:
//
//	set VALUE   keeps VALUE in memory and, synced, on the disk
//	get         prints those two, and its host name and seed, each on a line
//	exit CODE
//	cat
//	sleep       lasts until it is signalled, in copies too
//
// "/bin/sh -c" runs the one that its words name.
func (v *VMM) start(conn *protocol.Conn, c *protocol.Command) {
	args := protocol.Convert[string](c.Args)
	if len(args) == 3 && args[0] == "/bin/sh" && args[1] == "-c" {
		args = strings.Fields(args[2])
	}
	args = append(args, "")
	var started protocol.Process
	var output string
	var err error
	if !v.await(func() bool { return !v.memory.Frozen }, func() {
		v.memory.LastID++
		started = protocol.Process{ID: v.memory.LastID, PID: int(v.memory.LastID) + 1, Args: c.Args, Label: c.Label}
		output, err = v.runLocked(started, args)
	}) {
		return
	}
	if err != nil {
		_ = conn.Send(protocol.Reply{Error: protocol.NewError(err)})
		return
	}
	if args[0] == "sleep" && !c.Detach {
		v.follow(conn, started.ID)
		return
	}

	_ = conn.Send(protocol.Reply{Process: &started})
	if output != "" {
		_ = conn.SendData(protocol.Data, []byte(output))
	}
	if args[0] == "cat" && c.Stdin {
		input := conn.Body()
		for piece := make([]byte, protocol.MaxData); err == nil; {
			var n int
			if n, err = input.Read(piece); n > 0 {
				err = conn.SendData(protocol.Data, piece[:n])
			}
		}
	}
	exit := &protocol.Exit{}
	if args[0] == "exit" {
		exit.Code, _ = strconv.Atoi(args[1]) // anything else is 0
	}
	_ = conn.Send(protocol.Reply{Exit: exit})
}

func (v *VMM) runLocked(p protocol.Process, args []string) (output string, err error) {
	m, file := &v.memory, v.machine.Disk-layer.BlockSize
	switch args[0] {
	case "set":
		m.Value = args[1]
		if err = v.disk.WriteAt([][]byte{encodeBlock(m.Value)}, file); err == nil {
			err = v.disk.Flush()
		}
	case "get":
		var stored string
		err = readBlock(v.disk, file, &stored)
		output = fmt.Sprintf("%s\n%s\n%s\n%x", m.Value, stored, m.Hostname, m.Seed)
	case "sleep":
		m.Processes = append(m.Processes, p)
	case "cat", "exit":
	default:
		// The boot cache's rehearsal has a path.
		if !path.IsAbs(args[0]) {
			err = &protocol.Error{Message: "no such program", Errno: int(unix.ENOENT), NotFound: true}
		}
	}
	return output, err
}

// follow waits for a sleep to end, or for the engine to let go.
func (v *VMM) follow(conn *protocol.Conn, id uint64) {
	reply := protocol.Reply{Error: protocol.NewError(unix.ESRCH)}
	v.await(always, func() {
		if p := v.processLocked(id); p != nil {
			reply = protocol.Reply{Process: new(*p)}
		}
	})
	if conn.Send(reply) != nil || reply.Error != nil {
		return
	}
	detached := false
	go func() {
		_, _ = io.Copy(io.Discard, conn.Rest()) // until either end closes it
		v.update(func() { detached = true })
	}()
	var exit *protocol.Exit
	v.await(func() bool { return detached || v.processLocked(id) == nil || v.processLocked(id).Exit != nil }, func() {
		if p := v.processLocked(id); p != nil && !detached {
			exit = p.Exit
			v.memory.Processes = slices.DeleteFunc(v.memory.Processes, func(p protocol.Process) bool { return p.ID == id })
		}
	})
	if exit != nil {
		_ = conn.Send(protocol.Reply{Exit: exit})
	}
}

// Sleeping counts the guest's commands that are running.
func (v *VMM) Sleeping() (n int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, p := range v.memory.Processes {
		if p.Exit == nil {
			n++
		}
	}
	return n
}
