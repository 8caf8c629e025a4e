package daemon

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net/http"
	"time"
	"unicode/utf8"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
)

const (
	// defaultTemplate is what the SDKs ask for when they are given no name.
	defaultTemplate = "base"
	maxSize         = 1 << 40
	// maxMounts is over the engine's limit, and spares the daemon looking up more.
	maxMounts = 16

	maxOnce    = 255
	headerOnce = "Idempotency-Key"
)

// order is a request for a sandbox, in either dialect.
type order struct {
	spec      api.Spec
	record    record
	retention time.Duration
	// asked is the name that the request has for its root, if any.
	asked string
	// filesOnTimeout has a timeout keep no memory.
	filesOnTimeout bool
	// noNetwork is set if the root is a snapshot that has no network device.
	noNetwork bool
	// shared is set if the root is one of the daemon's templates, which anyone may use.
	shared bool
	// template, if set, is the root.
	template *templates.Found
}

// useTemplate makes name the root, if it is the first of these: one of the caller's snapshots or
// templates, one of the daemon's flags, or one of the operator's public templates.
func (s *Server) useTemplate(who caller, o *order, name string) (found bool, err error) {
	if found, err = s.lookUpTemplate(who, o, name); !found && err == nil && s.syncCatalog(s.stopping) {
		return s.lookUpTemplate(who, o, name)
	}
	return found, err
}

func (s *Server) lookUpTemplate(who caller, o *order, name string) (found bool, err error) {
	o.record.Template = name
	snapshot, err := s.snapshot(who, name)
	if err == nil {
		o.useSnapshot(&snapshot)
	}
	if failure, ok := errors.AsType[*client.Error](err); !ok || failure.Status != http.StatusNotFound {
		return err == nil, err
	}

	flag, isFlag := s.config.Templates[name]
	o.template, err = s.catalog.Find(who.Name, name)
	if errors.Is(err, api.ErrNotFound) && !isFlag {
		o.template, err = s.publicTemplate(name)
	}
	switch {
	case err == nil:
		o.shared = !who.owns(o.template.Name.Owner)
		o.template.Size(&o.spec)
		return true, nil
	case !errors.Is(err, api.ErrNotFound):
		return false, err
	case !isFlag && name != defaultTemplate:
		return false, nil
	}
	err = s.useFlag(o, &flag)
	return err == nil, err
}

// useFlag takes one of [Config.Templates].
func (s *Server) useFlag(o *order, flag *api.Spec) error {
	spec := &o.spec
	o.shared = true
	spec.Image, spec.RootFS, spec.CPUModel = flag.Image, flag.RootFS, cmp.Or(spec.CPUModel, flag.CPUModel)
	spec.CPUs, spec.Memory, spec.Disk = cmp.Or(spec.CPUs, flag.CPUs), cmp.Or(spec.Memory, flag.Memory), cmp.Or(spec.Disk, flag.Disk)
	if flag.Snapshot == "" {
		return nil
	}
	snapshot, err := s.engine.Snapshot(flag.Snapshot)
	if err == nil {
		o.useSnapshot(&snapshot)
	}
	return err
}

func (o *order) useSnapshot(snapshot *api.Snapshot) {
	spec := &o.spec
	spec.Snapshot, o.noNetwork = snapshot.Name, !snapshot.Network
	spec.CPUs, spec.Memory, spec.Disk = cmp.Or(spec.CPUs, snapshot.CPUs), cmp.Or(spec.Memory, snapshot.Memory), cmp.Or(spec.Disk, snapshot.Disk)
}

func (s *Server) mount(who caller, o *order, name, path string, readOnly bool) error {
	if err := s.engine.CheckVolumes(); err != nil {
		return err
	}
	volume, err := s.volume(who, name)
	o.spec.Volumes = append(o.spec.Volumes, api.Mount{Volume: volume.Name, Path: path, ReadOnly: readOnly})
	o.record.Volumes = append(o.record.Volumes, e2bMount{name, path})
	return err
}

// fingerprint tells a repeated request from another. It is keyed, since a request may
// hold secrets.
func fingerprint(seed string, request any) string {
	mac := hmac.New(sha256.New, []byte(seed))
	_ = json.NewEncoder(mac).Encode(request) // it was decoded from JSON
	return hex.EncodeToString(mac.Sum(nil))
}

// create carries out an order that was made from request.
func (s *Server) create(c *call, o *order, request any) (*sandbox, error) {
	spec, r := o.spec, o.record
	r.Owner, r.Seed, r.Once = c.Name, rand.Text(), c.r.Header.Get(headerOnce)
	r.Name, spec.Name, spec.Recover, c.creates = spec.Name, "", 0, true
	switch {
	case len(r.Once) > maxOnce || !utf8.ValidString(r.Once):
		return nil, invalid("an idempotency key is up to %d bytes of UTF-8", maxOnce)
	case spec.CPUs < 0 || spec.CPUs > api.MaxCPUs || min(spec.Memory, spec.Disk) < 0 || max(spec.Memory, spec.Disk) > maxSize:
		return nil, invalid("a sandbox has 1 to %d vCPUs, and memory and a disk of at most 1 TiB", api.MaxCPUs)
	case r.Once != "":
		r.Request = fingerprint(r.Seed, request)
	}
	if err := errors.Join(checkMetadata(spec.Labels), checkName(r.Name)); err != nil {
		return nil, err
	}
	size := loadOf(1, cmp.Or(spec.CPUs, api.DefaultCPUs), cmp.Or(spec.Memory, api.DefaultMemory), cmp.Or(spec.Disk, api.DefaultDisk))
	room := &claim{quota: size, seed: r.Seed, once: r.Once, name: r.Name}
	if routingOf(c.ctx).role == fleet.RoleFind {
		return nil, s.findOnce(c, r.Once)
	}
	existing, err := s.reserve(c.ctx, c.caller, room)
	switch {
	case err != nil:
		return nil, err
	case existing != nil && existing.first.Request != fingerprint(existing.seed(), request):
		return nil, because(reasonMismatch, refuse(http.StatusConflict, "the idempotency key was used for a different request"))
	case existing != nil:
		return existing, nil
	}
	defer s.release(room)
	if spec.Image != "" {
		who := c.caller
		if o.shared {
			who = theOperator
		}
		if spec.Image, err = s.resolveImage(c.ctx, who, spec.Image, nil); err != nil {
			return nil, err
		}
	}

	var box *engine.Sandbox
	if extras := (engine.Extras{Tenant: r.encode(), Retention: o.retention, Recover: o.spec.Recover, FilesOnTimeout: o.filesOnTimeout}); o.template != nil {
		box, err = s.catalog.Start(c.ctx, o.template, spec, extras)
	} else {
		extras.NoPull = true
		box, err = s.engine.Create(c.ctx, spec, extras)
	}
	if err != nil {
		return nil, err
	}
	s.worker.noteRoot(c.Name, o.asked)
	return s.wrap(box), nil
}

// findOnce tells a router whether an idempotency key has made a sandbox here, or is making one.
func (s *Server) findOnce(c *call, once string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	made := false
	for other := range s.claims {
		made = made || other.owner == c.Name && other.once == once
	}
	for _, b := range s.sandboxes {
		made = made || b.owner == c.Name && b.first.Once == once
	}
	if !made {
		return errAskAnother
	}
	return c.found(s.worker.Name)
}

// fork makes n copies, or none. They belong to their parent's owner. A zero timeout is the parent's.
func (s *Server) fork(c *call, n int, timeout time.Duration) ([]*sandbox, error) {
	if n < 1 || n > api.MaxForks {
		return nil, invalid("the count of forks is from 1 to %d", api.MaxForks)
	}
	parent, r := c.box, c.box.first
	r.Seed, r.Name, r.Once, r.Request = rand.Text(), "", "", ""
	room := &claim{quota: loadOf(n, int(parent.load.cpus), parent.load.memory, parent.load.disk), seed: r.Seed}
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return nil, err
	}
	defer s.release(room)
	boxes, err := parent.Fork(c.ctx, n, api.ForkOptions{Timeout: timeout}, engine.Extras{Tenant: r.encode()})
	return convert(boxes, s.wrap), err
}
