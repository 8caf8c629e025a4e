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
	"github.com/bulkhead-vm/bulkhead/internal/engine"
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
	// noNetwork is set if the root is a snapshot that has no network device.
	noNetwork bool
	// shared is set if the root is one of the daemon's templates, which anyone may use.
	shared bool
}

// useTemplate makes name the root, if it is one of the caller's snapshots or one of the
// daemon's templates.
func (s *Server) useTemplate(who caller, o *order, name string) (found bool, err error) {
	o.record.Template = name
	spec := &o.spec
	snapshot, err := s.snapshot(who, name)
	if failure, ok := errors.AsType[*client.Error](err); ok && failure.Status == http.StatusNotFound {
		shared, ok := s.config.Templates[name]
		if !ok && name != defaultTemplate {
			return false, nil
		}
		o.shared = true
		spec.Image, spec.RootFS, spec.CPUModel = shared.Image, shared.RootFS, cmp.Or(spec.CPUModel, shared.CPUModel)
		spec.CPUs, spec.Memory, spec.Disk = cmp.Or(spec.CPUs, shared.CPUs), cmp.Or(spec.Memory, shared.Memory), cmp.Or(spec.Disk, shared.Disk)
		if shared.Snapshot == "" {
			return true, nil
		}
		snapshot, err = s.engine.Snapshot(shared.Snapshot)
	}
	if err != nil {
		return false, err
	}
	spec.Snapshot, o.noNetwork = snapshot.Name, !snapshot.Network
	spec.CPUs, spec.Memory, spec.Disk = cmp.Or(spec.CPUs, snapshot.CPUs), cmp.Or(spec.Memory, snapshot.Memory), cmp.Or(spec.Disk, snapshot.Disk)
	return true, nil
}

func (s *Server) mount(who caller, o *order, name, path string, readOnly bool) error {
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
	switch {
	case len(r.Once) > maxOnce || !utf8.ValidString(r.Once):
		return nil, invalid("an idempotency key is up to %d bytes of UTF-8", maxOnce)
	case spec.CPUs < 0 || spec.CPUs > api.MaxCPUs || min(spec.Memory, spec.Disk) < 0 || max(spec.Memory, spec.Disk) > maxSize:
		return nil, invalid("a sandbox has 1 to %d vCPUs, and memory and a disk of at most 1 TiB", api.MaxCPUs)
	case r.Once != "":
		r.Request = fingerprint(r.Seed, request)
	}
	if err := checkMetadata(spec.Labels); err != nil {
		return nil, err
	}
	size := loadOf(1, cmp.Or(spec.CPUs, api.DefaultCPUs), cmp.Or(spec.Memory, api.DefaultMemory), cmp.Or(spec.Disk, api.DefaultDisk))
	room := &claim{quota: size, seed: r.Seed, once: r.Once}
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
	if spec.Image != "" && !o.shared {
		if err := s.admitImage(c, spec.Image); err != nil {
			return nil, err
		}
	}

	box, err := s.engine.Create(c.ctx, spec, engine.Extras{Tenant: r.encode(), Retention: o.retention})
	if err != nil {
		return nil, err
	}
	return s.wrap(box), nil
}

// fork makes n copies, or none. They belong to their parent's owner. A zero timeout is the parent's.
func (s *Server) fork(c *call, n int, timeout time.Duration) ([]*sandbox, error) {
	if n < 1 || n > api.MaxForks {
		return nil, invalid("the count of forks is from 1 to %d", api.MaxForks)
	}
	parent, r := c.box, c.box.first
	r.Seed, r.Once, r.Request = rand.Text(), "", ""
	room := &claim{quota: loadOf(n, int(parent.load.cpus), parent.load.memory, parent.load.disk), seed: r.Seed}
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return nil, err
	}
	defer s.release(room)
	boxes, err := parent.Fork(c.ctx, n, api.ForkOptions{Timeout: timeout}, engine.Extras{Tenant: r.encode()})
	return convert(boxes, s.wrap), err
}
