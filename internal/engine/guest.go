package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/trust"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// MaxProcesses bounds a guest's list of its commands.
const MaxProcesses = 8192

type quietKey struct{}

// Quietly returns a context whose requests to a guest neither wake it nor count as use.
func Quietly(ctx context.Context) context.Context { return context.WithValue(ctx, quietKey{}, true) }

type optionsKey struct{}

// WithOptions returns a context whose requests to a guest have these options, if its agent
// knows of any. See [Sandbox.TakesOptions].
func WithOptions(ctx context.Context, o protocol.Options) context.Context {
	return context.WithValue(ctx, optionsKey{}, o)
}

// TakesOptions reports whether the guest is alive, and its agent has [protocol.VersionOptions].
func (s *Sandbox) TakesOptions() bool {
	r, err := s.running("", alive...)
	return err == nil && r.AgentVersion() >= protocol.VersionOptions
}

// Open sends a request to the agent of a running sandbox, which is in use until the call is
// closed. It gives a command the sandbox's environment, folder and user.
func (s *Sandbox) Open(ctx context.Context, request *protocol.Request) (_ *machine.Call, err error) {
	done := func() {}
	if ctx.Value(quietKey{}) == nil {
		if done, err = s.Use(ctx); err != nil {
			return nil, err
		}
	}
	call, err := openCall(ctx, s.current(), *request)
	if err != nil {
		done()
		return nil, err
	}
	call.AfterClose(done)
	return call, nil
}

func openCall(ctx context.Context, now status, request protocol.Request) (_ *machine.Call, err error) {
	if err := now.allows("use", api.Running); err != nil {
		return nil, err
	}
	r := now.run
	if o, given := ctx.Value(optionsKey{}).(protocol.Options); given && r.AgentVersion() >= protocol.VersionOptions {
		request.Options = o
	}
	if request.Op == protocol.OpLog && r.AgentVersion() < protocol.VersionLog {
		return nil, fmt.Errorf("this sandbox's agent is from a release with no logs; attach to the command for its output: %w", errors.ErrUnsupported)
	}
	if request.Op == protocol.OpStart {
		if request.Command, err = now.complete(*request.Command); err != nil {
			return nil, err
		}
		if err := r.CheckRoot(); err != nil {
			return nil, err
		}
	}
	// A process is free to be slow over its input.
	return r.Open(ctx, &request, func() bool { return request.Op == protocol.OpInput || r.Held() })
}

// complete checks a command, and fills in the sandbox's defaults. Its image or its Spec may
// name another trust bundle, but nothing there replaces a secret's placeholder.
func (st status) complete(c protocol.Command) (*protocol.Command, error) {
	own, env := protocol.Convert[string](c.Env), protocol.Convert[string](st.settings.Env)
	if st.policy != nil {
		env = slices.Concat(trust.BundleEnv(), env, st.policy.rules.Env())
	}
	env = append(env, own...)
	for _, err := range []error{
		checkEnv(own), checkList("argument", slices.Concat(protocol.Convert[string](c.Args), env)),
		CheckText("working folder", string(c.Dir), MaxPath), CheckText("user", string(c.User), MaxPath), CheckText("label", string(c.Label), maxLabels),
	} {
		if err != nil {
			return nil, err
		}
	}
	c.Env, c.User = protocol.Convert[protocol.Text](env), cmp.Or(c.User, st.settings.User)
	c.MakeDir = c.MakeDir || c.Dir == "" && len(st.settings.Dir) > 1
	c.Dir = protocol.Text(st.settings.resolve(string(c.Dir)))
	return &c, nil
}

// Entrypoint returns the image's ENTRYPOINT, followed by args, or by its CMD if there are none.
func (s *Sandbox) Entrypoint(args []string) []string {
	saved := s.current().settings
	if len(args) == 0 {
		args = protocol.Convert[string](saved.Cmd)
	}
	return append(protocol.Convert[string](saved.Entrypoint), args...)
}

// User returns whom commands run as by default.
func (s *Sandbox) User() string { return string(s.current().settings.User) }

// OpenPack asks the guest for the tree at a path, and returns the path made absolute.
func (s *Sandbox) OpenPack(ctx context.Context, path string) (_ *machine.Call, source string, err error) {
	if err := CheckText("path", path, MaxPath); err != nil {
		return nil, "", err
	}
	source = s.current().settings.resolve(path)
	call, err := s.Open(ctx, &protocol.Request{Op: protocol.OpPack, Path: protocol.Text(source)})
	return call, source, err
}

// Unpack has the guest write the tree that send sends at path. A lone file that goes into a
// folder gets name.
func (s *Sandbox) Unpack(ctx context.Context, path, name string, send Sender) error {
	if err := errors.Join(CheckText("path", path, MaxPath), CheckText("name", name, MaxPath)); err != nil {
		return err
	}
	saved := s.current().settings
	return s.Upload(ctx, &protocol.Request{Op: protocol.OpUnpack, Path: protocol.Text(saved.resolve(path)), To: protocol.Text(name), User: saved.User}, send)
}

// Sender sends what follows a request. It tells a failure of its source from one of conn.
type Sender func(conn *protocol.Conn) (readErr, sendErr error)

// Upload makes a request, sends what follows it, and then waits for its reply.
func (s *Sandbox) Upload(ctx context.Context, request *protocol.Request, send Sender) error {
	call, err := s.Open(ctx, request)
	if err != nil {
		return err
	}
	defer call.Close()
	readErr, sendErr := send(call.Conn)
	if readErr != nil {
		return readErr
	}
	// A guest that refuses stops reading, and its reply says why.
	if sendErr != nil && !errors.Is(sendErr, syscall.EPIPE) && !errors.Is(sendErr, syscall.ECONNRESET) {
		return call.Explain(sendErr)
	}
	if _, refusal := call.Reply(); refusal != nil || sendErr == nil {
		return refusal
	}
	return ErrMalformed
}

// ErrMalformed means that a reply lacks what its request asked for.
var ErrMalformed = fmt.Errorf("the guest's agent sent a %w", protocol.ErrMalformed)

// BlameRoot gives the likely cause of a command's failure, if its root has been changed.
func (s *Sandbox) BlameRoot(failure error) error {
	if r, _ := s.running("", alive...); failure != nil && r != nil {
		if err := r.CheckRoot(); err != nil {
			return fmt.Errorf("the command failed (%s): %w", failure.Error(), err)
		}
	}
	return failure
}

// WhenRunning calls f once a paused sandbox has resumed, unless its run ends first.
func (s *Sandbox) WhenRunning(f func()) {
	for paused, _ := s.running("", alive...); paused != nil; {
		now, changed := s.watch()
		if now.run != paused || now.state == api.Ended {
			return
		}
		if now.state == api.Running {
			f()
			return
		}
		<-changed
	}
}
