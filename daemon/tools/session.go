// Package tools gives a model sandboxes, as the tools of a Model Context Protocol server.
//
// It does not trust the model. Whoever starts a session fixes the root, the policy and the secrets; no
// tool takes any of those, or a path on the host, and each reaches only what its own session made.
package tools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

const (
	// DefaultGrace is how long sandboxes outlive a session whose process was killed.
	DefaultGrace = 2 * time.Minute

	maxSandboxes, maxSnapshots, maxPorts = 32, 32, 16
)

// Config sets up a [Session].
type Config struct {
	Client *client.Client
	// Spec describes every sandbox. Its Timeout is not used.
	Spec api.Spec
	// Prepare, if set, is given each new sandbox before the model is.
	Prepare func(ctx context.Context, id string) error
	// Expose makes a port reachable until life ends, and says how.
	Expose func(life context.Context, box *client.Sandbox, port uint16) (string, error)
	// ID, if set, names the session over HTTP.
	ID string
	// Grace is by default [DefaultGrace].
	Grace  time.Duration
	Logger *slog.Logger
}

// Session is one client's.
type Session struct {
	// Server has the tools.
	Server *mcp.Server

	config Config
	client *client.Client
	life   context.Context
	end    context.CancelFunc
	// calls is held to read by each call, so that Close misses nothing that one makes.
	calls sync.RWMutex
	// making keeps calls that make something within the limits.
	making sync.Mutex

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	snapshots []string
}

type sandbox struct {
	client.Sandbox
	life context.Context
	end  context.CancelFunc

	editing sync.Mutex

	mu sync.Mutex
	// told has the count of each denial when the model last heard of it.
	told  map[string]uint64
	ports map[uint16]string
}

// New starts a session, which needs Close.
func New(config Config) *Session {
	config.Grace, config.Logger = cmp.Or(config.Grace, DefaultGrace), cmp.Or(config.Logger, slog.Default())
	config.Spec.Timeout = config.Grace
	if config.Spec.Policy == nil && config.Spec.Snapshot == "" {
		config.Spec.Policy = &api.Policy{} // it allows nothing, and says why a connection failed
	}
	s := &Session{config: config, client: config.Client, sandboxes: map[string]*sandbox{}}
	s.life, s.end = context.WithCancel(context.Background())
	options := &mcp.ServerOptions{Instructions: "Each sandbox is a Linux virtual machine of its own. The user has set what it may reach on the " +
		"network, and no tool changes that. To try several things from one state, fork it. All are removed when this session ends."}
	if config.ID != "" {
		options.GetSessionID = func() string { return config.ID }
	}
	s.Server = mcp.NewServer(&mcp.Implementation{Name: "bulkhead", Version: "1"}, options)
	s.addLifecycle()
	s.addCommands()
	s.addFiles()
	go s.keepAlive()
	return s
}

func (s *Session) ids() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.sandboxes))
}

// keepAlive has the daemon itself remove the sandboxes, should this process die.
func (s *Session) keepAlive() {
	for {
		select {
		case <-s.life.Done():
			return
		case <-time.After(s.config.Grace / 4):
		}
		for _, id := range s.ids() {
			go func() {
				if err := s.client.SetTimeout(s.life, id, s.config.Grace); err != nil && s.life.Err() == nil && !errors.Is(err, api.ErrNotFound) {
					s.config.Logger.Warn("could not keep a sandbox alive", "sandbox", id, "error", err)
				}
			}()
		}
	}
}

// Close ends the calls, and removes the session's sandboxes and snapshots.
func (s *Session) Close() error {
	s.end()
	s.calls.Lock()
	defer s.calls.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), DefaultGrace)
	defer cancel()
	var removals errgroup.Group
	for _, id := range s.ids() {
		removals.Go(func() error { return unlessGone(s.client.Remove(ctx, id)) })
	}
	err := removals.Wait()
	for _, name := range s.snapshots {
		err = errors.Join(err, unlessGone(s.client.RemoveSnapshot(ctx, name)))
	}
	return err
}

func unlessGone(err error) error {
	if errors.Is(err, api.ErrNotFound) {
		return nil
	}
	return err
}

// add makes a tool of f. A failure goes to the model, after whatever f had to say.
func add[In any](s *Session, name, description string, f func(context.Context, *In, *answer) error) {
	mcp.AddTool(s.Server, &mcp.Tool{Name: name, Description: description}, func(ctx context.Context, _ *mcp.CallToolRequest, in In) (*mcp.CallToolResult, any, error) {
		s.calls.RLock()
		defer s.calls.RUnlock()
		if s.life.Err() != nil {
			return nil, nil, errors.New("the session has ended")
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.life, cancel)()
		var out answer
		err := f(ctx, &in, &out)
		return out.result(err), nil, nil
	})
}

// target is in the input of each tool that acts on a sandbox.
type target struct {
	Sandbox string `json:"sandbox" jsonschema:"an ID from create_sandbox or fork_sandbox"`
}

func (t target) id() string { return t.Sandbox }

// addFor makes a tool that acts on one of the session's sandboxes.
func addFor[In interface{ id() string }](s *Session, name, description string, f func(context.Context, *sandbox, *In, *answer) error) {
	add(s, name, description, func(ctx context.Context, in *In, out *answer) error {
		s.mu.Lock()
		box := s.sandboxes[(*in).id()]
		s.mu.Unlock()
		if box == nil {
			return fmt.Errorf("this session has no sandbox %.60q; it has %q", (*in).id(), s.ids())
		}
		return f(ctx, box, in, out)
	})
}
