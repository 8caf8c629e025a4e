package fake

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/boottime"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// VMM is a VMM's process, with its guest.
type VMM struct {
	host *Host
	pid  int
	// life ends when it is killed. ended is closed once it has let go of all its files.
	life    context.Context
	die     context.CancelFunc
	ended   chan struct{}
	streams sync.WaitGroup
	held    atomic.Bool // by an engine
	cpuTime atomic.Int64
	door    *os.File

	mu sync.Mutex
	// changed is signalled when anything under mu has, and when it is killed.
	changed *sync.Cond
	machine control.Machine
	files   control.Files
	paused  bool
	until   time.Duration
	memory  memory
	disk    *layer.Disk
}

// Crash kills it, without waiting.
func (v *VMM) Crash() { v.die() }

// Dying reports whether it has been killed.
func (v *VMM) Dying() bool { return v.life.Err() != nil }

// Runs returns the name of its guest, if that could take a step now.
func (v *VMM) Runs() (hostname string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.Dying() || v.standsStillLocked() {
		return ""
	}
	return v.memory.Hostname
}

func (v *VMM) standsStillLocked() bool { return v.paused || v.until != 0 && boottime.Now() >= v.until }

// Compute adds to the processor time that it has used.
func (v *VMM) Compute(d time.Duration) { v.cpuTime.Add(int64(d)) }

func (v *VMM) end() {
	v.die()
	<-v.ended
}

// own has f closed when the VMM is killed, or by release.
func (v *VMM) own(f *os.File) (release func()) {
	stop := context.AfterFunc(v.life, func() { _ = f.Close() })
	return func() {
		stop()
		_ = f.Close() // it may be closed already
	}
}

func (v *VMM) run(socket *os.File) {
	for socket != nil {
		v.serve(socket)
		socket = v.awaitEngine()
	}
	v.die()
	v.update(func() {})
	v.streams.Wait()
	v.update(v.files.Close)
	_ = v.door.Close() // it may be nil

	v.host.mu.Lock()
	defer v.host.mu.Unlock()
	delete(v.host.vmms, v.pid)
	close(v.ended)
}

func (v *VMM) update(change func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	change()
	v.changed.Broadcast()
}

// awaitEngine returns nil unless the VMM has been detached, and lives until the next knocks.
func (v *VMM) awaitEngine() (socket *os.File) {
	if v.door == nil || v.life.Err() != nil {
		return nil
	}
	defer context.AfterFunc(v.life, func() { _ = v.door.SetDeadline(time.Now()) })()
	raw, err := v.door.SyscallConn()
	if err != nil {
		return nil
	}
	_ = raw.Read(func(door uintptr) bool { // it fails only once killed
		fd, _, err := unix.Accept4(int(door), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if err == nil {
			socket = os.NewFile(uintptr(fd), "control")
		}
		return err == nil
	})
	return socket
}

// fallible lists the requests that a real VMM can refuse.
var fallible = []control.Op{control.OpPrepare, control.OpLoad, control.OpDraft, control.OpSnapshot, control.OpDevices}

func (v *VMM) serve(socket *os.File) {
	defer v.own(socket)()
	conn := &control.Conn{File: socket}
	for {
		request, err := conn.Receive()
		if err != nil {
			return
		}
		reply := &control.Message{Version: control.Version}
		err = v.host.step("vmm."+string(request.Op), v)
		if v.life.Err() != nil {
			request.Files.Close()
			return
		}
		if err == nil || !slices.Contains(fallible, request.Op) {
			v.update(func() { err = v.handleLocked(request, reply) })
		}
		request.Files.Close()
		reply.Error = control.NewError(err)
		if !request.Op.IsOneWay() {
			_ = conn.Send(reply) // if the engine has gone, Receive says so
		}
	}
}

func (v *VMM) handleLocked(request, reply *control.Message) (err error) {
	switch request.Op {
	case control.OpLoad:
		return v.loadLocked(request)
	case control.OpConnect:
		v.accept(request.Files, v.answer)
	case control.OpExtend:
		v.until = request.Until
	case control.OpPause, control.OpResume:
		v.paused = request.Op == control.OpPause
	case control.OpSnapshot:
		reply.Blob, err = []byte("state"), v.saveLocked(request.Files)
		v.paused = v.paused || request.Paused && err == nil
	case control.OpDetach:
		_ = v.door.Close() // it may be nil
		v.door = nil
		for _, fd := range request.Files.Take(control.Door) {
			err = unix.SetNonblock(fd, true)
			v.door = os.NewFile(uintptr(fd), "door")
		}
	case control.OpDescribe:
		reply.Files, reply.Paused = maps.Clone(v.files), v.paused
		delete(reply.Files, control.Marks)
	}
	return err
}

func (v *VMM) accept(files control.Files, serve func(*protocol.Conn, *os.File)) {
	for _, fd := range files.Take(control.Stream) {
		stream := os.NewFile(uintptr(fd), "stream")
		v.streams.Go(func() {
			defer v.own(stream)()
			serve(protocol.NewConn(stream), stream)
		})
	}
}

func (v *VMM) loadLocked(request *control.Message) error {
	v.machine, v.paused, v.until = *request.Machine, request.Paused, request.Until
	v.replaceFiles(request.Files, control.Disks, control.RootDeltas, control.MemoryLayers, control.DiskLayers, control.Top, control.Marks, control.Tap)
	below, err := layer.OpenChain(v.machine.Disk, v.files[control.DiskLayers])
	if err != nil {
		return err
	}
	v.disk = layer.NewDisk(below, v.files.One(control.Top))
	v.keepMarks()
	if len(request.Blob) == 0 {
		v.accept(request.Files, v.boot)
		return nil
	}
	saved, err := layer.OpenChain(v.machine.Memory, v.files[control.MemoryLayers])
	if err != nil {
		return err
	}
	return readBlock(saved, 0, &v.memory)
}

func (v *VMM) replaceFiles(given control.Files, roles ...control.Role) {
	for _, role := range roles {
		if given[role] != nil {
			control.CloseAll(v.files[role])
			v.files[role] = given.Take(role)
		}
	}
}

func (v *VMM) keepMarks() {
	if marks := v.files.One(control.Marks); marks >= 0 {
		v.disk.KeepMarks(marks)
	}
}

func (v *VMM) saveLocked(given control.Files) (err error) {
	out := given.One(control.MemoryOut)
	if err := layer.WriteSparse(out, encodeBlock(v.memory), 0); err != nil {
		return err
	}
	if err := layer.WriteTable(out, v.machine.Memory, []layer.Extent{{End: layer.BlockSize}}); err != nil {
		return err
	}
	if err := v.disk.Finish(); err != nil {
		return err
	}
	var below *layer.Chain
	if fds := given[control.DiskLayers]; fds != nil {
		if below, err = layer.OpenChain(v.machine.Disk, fds); err != nil {
			return err
		}
	}
	v.disk.Advance(below, given.One(control.NewDisk), given.One(control.Top))
	control.CloseAll(v.files.Take(control.Marks))
	v.replaceFiles(given, control.MemoryLayers, control.DiskLayers, control.Top, control.Marks)
	v.keepMarks()
	v.files[control.MemoryLayers] = append(v.files[control.MemoryLayers], given.Take(control.NewMemory)...)
	v.files[control.DiskLayers] = append(v.files[control.DiskLayers], given.Take(control.NewDisk)...)
	return nil
}

// All of a guest's memory, and all its files, are one block of JSON each.
func encodeBlock(value any) []byte {
	text, _ := json.Marshal(value) // it holds only text and numbers
	return append(text, make([]byte, layer.BlockSize-len(text))...)
}

func readBlock(from interface{ ReadAt([][]byte, int64) error }, offset int64, value any) error {
	block := make([]byte, layer.BlockSize)
	if err := from.ReadAt([][]byte{block}, offset); err != nil || layer.IsZero(block) {
		return err
	}
	return json.Unmarshal(bytes.TrimRight(block, "\x00"), value)
}
