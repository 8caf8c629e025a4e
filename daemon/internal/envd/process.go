package envd

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// requestUser returns whom a request acts as, or "" for the sandbox's user.
func requestUser(r *http.Request) string {
	if r == nil {
		return ""
	}
	// Not BasicAuth, which would cut USER:GROUP short. There is never a password.
	encoded, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Basic ")
	user, _ := base64.StdEncoding.DecodeString(encoded)
	return cmp.Or(r.URL.Query().Get("username"), strings.TrimSuffix(string(user), ":"))
}

// Environment turns a map of variables into NAME=VALUE pairs.
func Environment(variables map[string]string) (env []string, err error) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		if name == "" || strings.Contains(name, "=") {
			return nil, rpc.Errorf(rpc.InvalidArgument, "%.100q cannot name an environment variable", name)
		}
		env = append(env, name+"="+variables[name])
	}
	return env, nil
}

func terminalSize(t *rpc.Terminal) bulkhead.TerminalSize {
	return bulkhead.TerminalSize{Rows: t.Size.Rows, Columns: t.Size.Columns}
}

func (g *Guest) start(ctx context.Context, r *http.Request, in *rpc.Start, send func(rpc.ProcessReply) error) (err error) {
	// The process outlives the request.
	lasting := engine.WithOptions(context.Background(), protocol.Options{Login: true, UntilClosed: true})
	cmd := g.box.Command(lasting, in.Command.Program, in.Command.Args...)
	own, err := Environment(in.Command.Env)
	if err != nil {
		return err
	}
	cmd.Env = append(g.Variables(), own...)
	paths := g.files(ctx, r)
	if cmd.Dir, err = paths.absolute(in.Command.Dir); err != nil {
		return err
	}
	if in.Command.Dir == "" && cmd.Dir == paths.dir {
		cmd.Dir = "" // so that it is made if it is missing
	}
	cmd.User, cmd.KeepStdin = requestUser(r), in.Stdin == nil || *in.Stdin || in.Terminal != nil
	deadline, _ := ctx.Deadline()
	note := process.Note{Tag: in.Tag, Dir: in.Command.Dir, Env: in.Command.Env, Deadline: deadline}
	if in.Terminal != nil {
		cmd.Terminal = new(terminalSize(in.Terminal))
	}
	f, err := g.commands.Start(cmd, note)
	if errors.Is(err, bulkhead.ErrCommandNotFound) && in.Command.Program == "/bin/bash" && !in.Exact {
		// The SDKs name bash for every command, and many images have none.
		cmd.Args[0] = "/bin/sh"
		if i := slices.Index(cmd.Args[:min(3, len(cmd.Args))], "-l"); i > 0 && cmd.Args[i-1] != "-c" {
			cmd.Args = slices.Delete(cmd.Args, i, i+1)
		}
		f, err = g.commands.Start(cmd, note)
	}
	fields := map[string]string{"command": strings.Join(cmd.Args, " ")}
	if err != nil {
		g.Log.Add(loggerProcess, "A process did not start", fields, err)
		return err
	}
	pid := strconv.Itoa(f.Process().PID)
	fields["pid"] = pid
	g.Log.Add(loggerProcess, "Process with pid "+pid+" started", fields, nil)
	return follow(ctx, f, func(reply rpc.ProcessReply) error {
		if exit := reply.Event.Exit; exit != nil {
			g.Log.Add(loggerProcess, "Process with pid "+pid+" ended", map[string]string{"pid": pid, "status": exit.Status}, nil)
		}
		return send(reply)
	})
}

func (g *Guest) connect(ctx context.Context, _ *http.Request, in *rpc.Target, send func(rpc.ProcessReply) error) error {
	f, err := g.commands.Join(ctx, process.Selector(in.Process))
	if err != nil {
		return err
	}
	return follow(ctx, f, send)
}

func (g *Guest) withProcess(ctx context.Context, target rpc.Target, use func(*bulkhead.Process) error) (rpc.Empty, error) {
	p, err := g.commands.Find(ctx, process.Selector(target.Process))
	if err == nil {
		err = use(p)
	}
	return rpc.Empty{}, err
}

func (g *Guest) listProcesses(ctx context.Context, _ *http.Request, _ *rpc.Empty) (out rpc.Processes, err error) {
	all, err := g.box.Processes(ctx)
	for _, p := range all {
		if n := process.ReadNote(p); !p.Exited && len(p.Args) > 0 {
			out.Processes = append(out.Processes, rpc.Process{
				Selector: rpc.Selector{PID: p.PID, Tag: n.Tag},
				Command:  rpc.Command{Program: p.Args[0], Args: p.Args[1:], Env: n.Env, Dir: n.Dir},
			})
		}
	}
	return out, err
}

func (g *Guest) resize(ctx context.Context, _ *http.Request, in *rpc.Resize) (rpc.Empty, error) {
	return g.withProcess(ctx, in.Target, func(p *bulkhead.Process) error { return p.Resize(ctx, terminalSize(&in.Terminal)) })
}

func input(ctx context.Context, p *bulkhead.Process, data rpc.Data) error {
	return p.Input(ctx, append(data.Stdin, data.Terminal...))
}

func (g *Guest) sendInput(ctx context.Context, _ *http.Request, in *rpc.Input) (rpc.Empty, error) {
	return g.withProcess(ctx, in.Target, func(p *bulkhead.Process) error { return input(ctx, p, in.Input) })
}

func (g *Guest) closeInput(ctx context.Context, _ *http.Request, in *rpc.Target) (rpc.Empty, error) {
	return g.withProcess(ctx, *in, func(p *bulkhead.Process) error { return p.CloseInput(ctx) })
}

func (g *Guest) streamInput(ctx context.Context, w http.ResponseWriter, r *http.Request) error {
	var p *bulkhead.Process
	for {
		var event rpc.InputEvent
		data, err := rpc.Read(r.Body)
		if errors.Is(err, io.EOF) {
			return rpc.Write(w, rpc.Empty{})
		} else if err == nil {
			err = rpc.Decode(data, &event)
		}
		switch {
		case err != nil:
		case event.Start != nil:
			p, err = g.commands.Find(ctx, process.Selector(event.Start.Process))
		case event.Data != nil && p == nil:
			err = rpc.Errorf(rpc.InvalidArgument, "input came before its process was named")
		case event.Data != nil:
			err = input(ctx, p, event.Data.Input)
		}
		if err != nil {
			return err
		}
	}
}

func (g *Guest) signal(ctx context.Context, _ *http.Request, in *rpc.Signal) (rpc.Empty, error) {
	signal := unix.SignalNum(strings.TrimPrefix(in.Signal, "SIGNAL_"))
	if signal == 0 {
		return rpc.Empty{}, rpc.Errorf(rpc.InvalidArgument, "the signal %.40q is not supported", in.Signal)
	}
	return g.withProcess(ctx, in.Target, func(p *bulkhead.Process) error {
		switch {
		case signal == syscall.SIGKILL:
			return p.Kill(ctx)
		case in.Group:
			return p.SignalGroup(ctx, signal)
		}
		return p.Signal(ctx, signal)
	})
}
