package engine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// DiskCopy is a transient sandbox that has booted, with today's agent, on a copy of another's disk.
// It has no network and no volumes. The caller closes it, and its Image.
type DiskCopy struct {
	*Sandbox
	// Image is the root's, or nil if the store does not have that under its name any more.
	Image *image.Image
	// Config is the image's, with the other sandbox's variables, user and folder.
	Config image.Config
	// Volumes is where the other has volumes.
	Volumes []string
}

// BootCopy copies the sandbox's disk as of one moment, and leaves the sandbox as it was.
func (s *Sandbox) BootCopy(ctx context.Context) (*DiskCopy, error) {
	e := s.engine
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	if _, err := e.machines(); err != nil {
		return nil, err
	}
	shape := store.Shape{Platform: store.HostPlatform, CPUModel: e.config.CPUModel, CPUs: 1, Memory: api.DefaultMemory, Disk: s.shape.Disk}
	admitted, err := e.admit(1, shape.Memory)
	if err != nil {
		return nil, err
	}
	defer admitted.release()

	var from *store.Snapshot
	var saved settings
	err = s.transition(ctx, amend, func(ctx context.Context, now status) (err error) {
		saved = now.settings
		from, err = s.holdDisk(ctx, now)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("copy the disk of sandbox %s: %w", s.id, err)
	}
	defer from.Release()

	twin := &DiskCopy{Sandbox: e.newSandbox(store.NewID(), shape, time.Now().UTC())}
	twin.ledger.transient = true
	admitted.cover(twin.Sandbox)
	if err := twin.bootOn(ctx, from, status{settings: settings{Version: settingsVersion, Limits: saved.Limits}}); err != nil {
		return nil, fmt.Errorf("boot a copy of the disk of sandbox %s: %w", s.id, err)
	}
	if twin.Image = e.imageOf(saved.Image, from.RootDisk); twin.Image != nil {
		twin.Config = twin.Image.Config
	}
	twin.Config = saved.over(twin.Config)
	for _, v := range s.shape.Volumes {
		twin.Volumes = append(twin.Volumes, string(v.Path))
	}
	return twin, nil
}

// holdDisk returns the root and the disk, which the caller must release. The caller has the turn.
func (s *Sandbox) holdDisk(ctx context.Context, now status) (*store.Snapshot, error) {
	e := s.engine
	switch {
	case now.state == api.Suspended:
		from, _, err := e.loadSuspended(s.id)
		if errors.Is(err, api.ErrNotFound) && e.config.Remote != "" {
			err = fmt.Errorf("%w: it is in the remote store; resume it first", api.ErrState)
		}
		return from, err
	case now.state == api.Ended && s.ledger.keptDisk() == "":
		return nil, fmt.Errorf("%w: only a durable engine keeps the disk of one that has ended: %w", api.ErrState, now.cause)
	case now.state == api.Ended:
		return e.store.KeptDisk(s.ledger.keptDisk()).Salvage(s.shape.Disk, e.wayTo)
	}
	if err := now.run.CheckRoot(); err != nil {
		return nil, err
	}
	if !now.run.CanSync() {
		if err := syncByCommand(ctx, now); err != nil {
			return nil, fmt.Errorf("its agent is from the first release, and needs to run \"sync\": %w", err)
		}
	}
	defer s.countUse(0)
	return now.run.SnapshotSynced(ctx)
}

func syncByCommand(ctx context.Context, now status) error {
	call, err := openCall(ctx, now, protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{Args: []protocol.Text{"sync"}, Dir: "/"}})
	if err != nil {
		return err
	}
	defer call.Close()
	if _, err := call.Reply(); err != nil {
		return err
	}
	exit, err := call.ReceiveOutput(func(protocol.Kind, []byte) error { return nil })
	if err != nil {
		return call.Explain(err)
	}
	return exit.Err()
}

// bootOn gives a new sandbox its first run, on a used disk.
func (s *Sandbox) bootOn(ctx context.Context, from *store.Snapshot, next status) error {
	s.takeTurn()
	defer s.yield()
	if err := s.reboot(ctx, &next, from); err != nil {
		return err
	}
	s.enter(create, next, "")
	return nil
}

// imageOf returns the image of that name if root is its disk, and otherwise nil.
func (e *Engine) imageOf(name string, root *store.File) *image.Image {
	img, err := e.images.Acquire(name)
	if err != nil {
		return nil
	}
	if isSameFile(root, img.Disk) && slices.EqualFunc(root.Deltas, img.Deltas, isSameFile) {
		return img
	}
	_ = img.Close() // nothing was written
	return nil
}

func isSameFile(a *store.File, b *os.File) bool {
	var x, y unix.Stat_t
	return unix.Fstat(a.FD(), &x) == nil && unix.Fstat(int(b.Fd()), &y) == nil && x.Dev == y.Dev && x.Ino == y.Ino
}

// over returns c with what the settings say of commands. A variable that holds a secret's
// placeholder is left out.
func (s settings) over(c image.Config) image.Config {
	c.Env, c.User = nil, string(s.User)
	c.Entrypoint, c.Cmd = protocol.Convert[string](s.Entrypoint), protocol.Convert[string](s.Cmd)
	if s.resolve("") != (settings{Dir: protocol.Text(c.WorkingDir)}).resolve("") {
		c.WorkingDir = s.resolve("")
	}
	places := map[string]int{}
	for _, entry := range protocol.Convert[string](s.Env) {
		if slices.ContainsFunc(s.Secrets, func(secret secretName) bool { return strings.Contains(entry, gateway.Placeholder(secret.Name)) }) {
			continue
		}
		name, _, _ := strings.Cut(entry, "=")
		if i, ok := places[name]; ok {
			c.Env[i] = entry
			continue
		}
		places[name] = len(c.Env)
		c.Env = append(c.Env, entry)
	}
	return c
}
