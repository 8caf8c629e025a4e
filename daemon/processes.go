package daemon

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// maxInput is for one request.
const maxInput = 1 << 20

func (s *Server) listCommands(c *call, _ *none) ([]client.ProcessInfo, error) {
	all, err := c.box.library.Processes(c.ctx)
	return convert(all, func(p *bulkhead.Process) client.ProcessInfo {
		note := process.ReadNote(p)
		info := client.ProcessInfo{PID: p.PID, Args: append([]string{}, p.Args...), Terminal: p.Terminal, Stdin: note.Stdin, Started: note.Started, Deadline: note.Deadline}
		if p.Exited {
			info.ExitCode = &p.ExitCode
		}
		return info
	}), c.box.blameGuest(err)
}

// startInBackground answers as a command does that has been started and has ended at once.
func (s *Server) startInBackground(c *call, cmd *bulkhead.Cmd, note process.Note) error {
	p, err := c.box.commands.Background(cmd, note)
	if err != nil {
		return c.box.blameGuest(err)
	}
	c.w.Header().Set("Content-Type", wire.StreamType)
	return wire.Frames(nil, c.w).Send(wire.Progress{PID: p.PID})
}

type framed struct {
	frames *protocol.Conn
	kind   protocol.Kind
	begin  func() error
}

func (f framed) Write(data []byte) (int, error) {
	if err := f.begin(); err != nil {
		return 0, err
	}
	return len(data), f.frames.SendData(f.kind, data)
}

// readLog takes nothing from the guest's record of the output, and holds up no command.
func (s *Server) readLog(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	p, err := c.box.commands.FindAny(r.Context(), selectorOf(c))
	if err != nil {
		return c.box.blameGuest(err)
	}
	frames := wire.Frames(nil, flushing{c.w})
	begin := sync.OnceValue(func() error {
		c.w.Header().Set("Content-Type", wire.StreamType)
		return frames.Send(wire.Progress{PID: p.PID})
	})
	cmd := p.Log(r.Context(), r.URL.Query().Get("follow") == "true")
	cmd.Stdout, cmd.Stderr = framed{frames, protocol.Data, begin}, framed{frames, protocol.Stderr, begin}
	if err := cmd.Start(); err != nil {
		return c.box.blameGuest(err)
	}
	if err := errors.Join(begin(), cmd.Wait()); err != nil {
		_ = frames.Send(wire.Progress{Failure: &s.tell(c, c.box.blameGuest(err)).Failure}) // the client may have gone
		return err
	}
	return frames.Send(wire.Progress{Exit: &wire.Exit{}})
}

func (s *Server) writeInput(c *call) error {
	data, err := io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, maxInput))
	if err != nil {
		return err
	}
	_, err = s.withCommand(c, func(p *bulkhead.Process) error {
		if err := p.Input(c.ctx, data); err != nil || c.r.URL.Query().Get("close") != "true" {
			return err
		}
		return p.CloseInput(c.ctx)
	})
	return noContent(c, err)
}

func (s *Server) readStats(c *call, _ *none) (stats client.Stats, err error) {
	if stats.Devices, err = c.box.Devices(); err != nil {
		return stats, err
	}
	stats.Usage, _ = c.box.Usage() // there is none without cgroups
	if c.box.State() == api.Running {
		// A guest that has hung is when these are most wanted.
		ctx, cancel := context.WithTimeout(engine.Quietly(c.ctx), guestStatsTime)
		defer cancel()
		if guest, err := c.box.library.GuestUsage(ctx); err == nil {
			stats.Guest = &guest
		}
	}
	traffic := c.box.Totals().Traffic
	stats.BytesSent, stats.BytesReceived = traffic.BytesSent, traffic.BytesReceived
	return stats, nil
}

const guestStatsTime = 5 * time.Second
