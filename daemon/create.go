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

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
)

const (
	// defaultTemplate is what the SDKs ask for when they are given no name.
	defaultTemplate = "base"
	// These are the engine's, but a claim needs them first.
	defaultMemory = 512 << 20
	defaultDisk   = 4 << 30
	maxSize       = 1 << 40
	maxCPUs       = 32
	maxForks      = 1024
	// maxMounts is over the engine's limit, and spares the daemon looking up more.
	maxMounts = 16

	maxOnce    = 255
	maxTimeout = 100 * 366 * 24 * time.Hour
	headerOnce = "Idempotency-Key"
)

// order is a request for a sandbox, in either dialect.
type order struct {
	spec   bulkhead.Spec
	record record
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
	o.spec.Volumes = append(o.spec.Volumes, bulkhead.Mount{Volume: volume.Name, Path: path, ReadOnly: readOnly})
	o.record.Volumes = append(o.record.Volumes, e2bMount{name, path})
	return err
}

func checkTimeout(timeout time.Duration) error {
	if timeout < 0 || timeout > maxTimeout {
		return invalid("a timeout is from 0 to 100 years")
	}
	return nil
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
	case spec.CPUs < 0 || spec.CPUs > maxCPUs || min(spec.Memory, spec.Disk) < 0 || max(spec.Memory, spec.Disk) > maxSize:
		return nil, invalid("a sandbox has 1 to %d vCPUs, and memory and a disk of at most 1 TiB", maxCPUs)
	case r.Once != "":
		r.Request = fingerprint(r.Seed, request)
	}
	if err := cmp.Or(checkMetadata(r.Metadata), checkTimeout(r.Timeout)); err != nil {
		return nil, err
	}
	size := loadOf(1, cmp.Or(spec.CPUs, 1), cmp.Or(spec.Memory, defaultMemory), cmp.Or(spec.Disk, defaultDisk))
	room := &claim{quota: size, host: size, once: r.Once}
	existing, err := s.reserve(c.ctx, c.caller, room)
	switch {
	case err != nil:
		return nil, err
	case existing != nil && existing.record().Request != fingerprint(existing.record().Seed, request):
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

	r.run(r.Timeout)
	spec.Labels = r.labels()
	box, err := s.engine.Create(c.ctx, spec)
	if err != nil {
		return nil, err
	}
	return s.welcome(c, box, "")
}

// lateStart is how much of a timeout may go on making the sandbox before it is given back.
const lateStart = 100 * time.Millisecond

func (s *Server) welcome(c *call, box *bulkhead.Sandbox, detail string) (*sandbox, error) {
	// The deadline was stored with the sandbox, before any pull or boot.
	r, err := readRecord(box.Info().Labels)
	if err == nil && r.Timeout != 0 && time.Until(r.Deadline) < r.Timeout-lateStart {
		r.run(r.Timeout)
		err = box.SetLabels(c.ctx, r.labels())
	}
	var b *sandbox
	if err == nil {
		b, err = s.adopt(box)
	}
	if err != nil {
		return nil, errors.Join(err, box.Remove())
	}
	if detail != "" || box.Info().Snapshot != "" {
		b.guest.EnforceTimeouts() // it is a copy, with commands running
	}
	b.announce("created", detail)
	return b, nil
}

// fork makes n copies, or none. They belong to their parent's owner.
func (s *Server) fork(c *call, n int, timeout time.Duration) (forks []*sandbox, err error) {
	if n < 1 || n > maxForks {
		return nil, invalid("the count of forks is from 1 to %d", maxForks)
	}
	parent := c.box
	size := loadOf(n, int(parent.load.cpus), parent.load.memory, parent.load.disk)
	room := &claim{quota: size, host: size}
	end, err := parent.use(c.ctx, false)
	if err != nil {
		return nil, err
	}
	defer end()
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return nil, err
	}
	defer s.release(room)

	r := *parent.record()
	r.Seed, r.Once, r.Request = rand.Text(), "", ""
	r.run(timeout)
	boxes, err := parent.Fork(c.ctx, n, bulkhead.ForkOptions{Labels: r.labels()})
	for _, box := range boxes {
		b, failure := s.welcome(c, box, "a fork of "+parent.ID())
		if err = errors.Join(err, failure); failure == nil {
			forks = append(forks, b)
		}
	}
	if err != nil {
		for _, b := range forks {
			err = errors.Join(err, b.remove("the fork failed"))
		}
		return nil, err
	}
	return forks, nil
}
