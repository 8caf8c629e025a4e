// Package remote keeps suspended sandboxes wherever they are: in the state folder,
// or in a folder or an S3 store that several hosts share. docs/remote.md gives the
// layout, and why no crash or race makes two owners or none.
//
// The remote store is trusted to keep objects and to honour a conditional put, but not
// to read or write them: each is sealed under a key that only the hosts have. All that is
// read from it is bounded and checked even so, and none of it names a local file.
package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keyfile"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/turns"
)

// The top of a remote store.
const (
	identityKey  = "store"
	probeKey     = "probe"
	checkKey     = "key-check"
	sealedKey    = "sealed"    // once nothing is left of format 1
	sharedDir    = "shared"    // NAME
	sandboxesDir = "sandboxes" // ID/GENERATION
	logsDir      = "logs"      // ID/GENERATION.N
	layersDir    = "layers"    // KEY/COPY
	condemnedDir = "condemned" // KEY/COPY
	uploadsDir   = "uploads"
	partialDir   = "partial"
	// Only a fleet has these.
	checkpointsDir = "checkpoints" // ID/GENERATION
	catalogDir     = "catalog"     // KIND/HASH/VERSION
)

const (
	// maxTries bounds each loop that only another host's progress can repeat.
	maxTries = 64
	parallel = 16
)

var (
	// ErrNoRemote means that the call needs a remote store, and none is set.
	ErrNoRemote = api.ErrNoRemote
	// ErrChanged means that a sandbox was changed or taken after it was read.
	ErrChanged = fmt.Errorf("%w: another host keeps changing it", store.ErrBusy)
)

// Config says where the remote store is.
type Config struct {
	// Location is a folder or an s3:// address, or empty for none.
	Location                           string
	AccessKey, SecretKey, SessionToken string
	// Ambient has the keys found as AWS's own tools find them, if there is no AccessKey.
	Ambient bool
	// Worker is this host's name in its fleet, if it has one.
	Worker string
	// KeyFile holds the key that the hosts share. The default is remote.key in the state folder.
	KeyFile string
	// Timeout is how long an S3 store may stay silent.
	Timeout time.Duration
	// Check refuses a manifest whose shape or settings are out of bounds.
	Check func(*store.Manifest) error
}

// KeyFile is as in package keyfile.
type KeyFile interface {
	Read() ([]byte, error)
	Make() ([]byte, error)
}

// Shelf holds suspended sandboxes. It is safe for concurrent use.
type Shelf struct {
	local   *store.Store
	objects objects // nil without a remote store
	check   func(*store.Manifest) error
	probed  atomic.Bool
	worker  string
	// width is how many files of one sandbox, snapshot or image move at a time.
	width     int
	uploading turns.Turns // by a layer's key

	location, keyName string
	keyFile           KeyFile
	meeting           chan struct{}          // held through a first use of the store
	sealer            atomic.Pointer[sealer] // once it has been identified
}

// Open checks c. It does not reach for the remote store.
func Open(local *store.Store, c Config) (_ *Shelf, err error) {
	s := &Shelf{local: local, check: c.Check, worker: c.Worker, width: 8, meeting: make(chan struct{}, 1)}
	file := keyfile.File{Path: c.KeyFile}
	if c.KeyFile == "" {
		file = keyfile.File{Path: local.Path("remote.key"), User: local.User()}
	}
	s.keyName, s.keyFile = file.Path, file

	if strings.Contains(c.Location, "://") || strings.HasPrefix(c.Location, "s3:") {
		s.objects, err = openBucket(&c)
	} else if c.Location != "" {
		c.Location, err = filepath.Abs(c.Location)
		s.objects = &folder{name: c.Location}
	}
	s.location = c.Location
	return s, err
}

// UseKey has the key read through key from now on. Call it before any use of the store.
func (s *Shelf) UseKey(key KeyFile) { s.keyFile = key }

// HandOver gives a store that is a folder to u, before this process becomes that user.
func (s *Shelf) HandOver(u account.User) error {
	f, isFolder := s.objects.(*folder)
	if !isFolder {
		return nil
	}
	if _, err := os.Stat(f.name); errors.Is(err, fs.ErrNotExist) && s.local.ReadRecord(s.notePath(), new(string)) == nil {
		return nil // it has yet to be mounted, and must not be made anew
	}
	return f.handOver(u)
}

// Close closes idle connections.
func (s *Shelf) Close() {
	if s.objects != nil {
		s.objects.close()
	}
}

// Ping returns why the remote store cannot be used, or nil.
func (s *Shelf) Ping(ctx context.Context) error {
	_, err := s.identify(ctx, true)
	return err
}

// Entry is a suspended sandbox, as it was when it was read.
type Entry struct {
	// Manifest has the latest settings.
	store.Manifest
	// Generation names this suspension. It is empty if only this host has it.
	Generation string
	// Local reports whether the state folder has a copy.
	Local bool
	// Secrets is what a worker has sealed along with it, or nil. It must reach no disk.
	Secrets json.RawMessage

	id      string
	offer   *store.Offer      // of a local copy that has a generation
	copies  map[string]string // as in published, if there is no local copy
	changes int               // the length of its log
	lock    *os.File          // on the local copy
}

// published is a suspended sandbox in the remote store. It never changes.
type published struct {
	Manifest store.Manifest `json:"manifest"`
	// Copies says which copy of each layer is meant, by the layer's key.
	Copies  map[string]string `json:"copies"`
	Secrets json.RawMessage   `json:"secrets,omitempty"`
}

// RecordFormat is for [store.EncodeRecord].
func (p published) RecordFormat() int { return p.Manifest.RecordFormat() }

func (e *Entry) key() string { return path.Join(sandboxesDir, e.id, e.Generation) }

// Release lets other processes have the local copy.
func (e *Entry) Release() {
	if e.lock != nil {
		_ = store.Unlock(e.lock) // nothing was written
		e.lock = nil
	}
}

// Find reads a suspended sandbox, or returns [store.ErrNotFound].
func (s *Shelf) Find(ctx context.Context, id string) (*Entry, error) {
	m, err := s.local.Stat(store.Suspended, id)
	if errors.Is(err, store.ErrNotFound) {
		return s.findRemote(ctx, id)
	} else if err != nil {
		return nil, err
	}
	if offer, _ := s.local.Offer(id); offer != nil {
		e, err := s.hold(ctx, id)
		if err == nil {
			e.Release()
		}
		if err == nil || errors.Is(err, store.ErrNotFound) {
			return e, err
		}
		// Whatever is done with it next meets the same error.
	}
	return &Entry{Manifest: *m, Local: true, id: id}, nil
}

// hold finds a sandbox, and locks the local copy if there is one. It settles any
// claim that a crash, or another host, has left that copy unaware of.
func (s *Shelf) hold(ctx context.Context, id string) (_ *Entry, err error) {
	lock, err := s.local.Claim(store.Suspended, id)
	if errors.Is(err, store.ErrNotFound) {
		return s.findRemote(ctx, id)
	} else if err != nil {
		return nil, err
	}
	e := &Entry{Local: true, id: id, lock: lock}
	defer func() {
		if err != nil {
			e.Release()
		}
	}()
	m, err := s.local.Stat(store.Suspended, id)
	if err != nil {
		return nil, err
	}
	e.Manifest = *m
	if e.offer, err = s.local.Offer(id); err == nil && e.offer == nil && m.Tenure != "" {
		err = s.makeOffer(ctx, e, m.Tenure)
	}
	if err != nil || e.offer == nil {
		return e, err
	}
	e.Generation = e.offer.Generation
	if err := s.checkOffer(ctx, e); err != nil {
		return nil, err
	}
	switch claim, err := s.follow(ctx, e); {
	case err != nil:
		return nil, err
	case claim.Owner == "":
		return e, s.checkRemembered(ctx, e)
	case claim.Owner == e.offer.Token:
		e.Settings = m.Settings // stored before the claim was made
		return e, s.keep(ctx, e)
	}
	if err := s.local.Remove(store.Suspended, id); err != nil {
		return nil, err
	}
	e.Release()
	return s.findRemote(ctx, id)
}

func (s *Shelf) makeOffer(ctx context.Context, e *Entry, generation string) error {
	identity, err := s.identify(ctx, true)
	if err != nil {
		return err
	}
	offer := &store.Offer{Store: identity, Generation: generation, Token: store.NewID(), Made: time.Now().UTC()}
	if err := s.local.SetOffer(e.id, offer); err != nil {
		return err
	}
	e.offer, e.Generation = offer, generation
	return nil
}

func (s *Shelf) checkOffer(ctx context.Context, e *Entry) error {
	identity, err := s.identify(ctx, false)
	if errors.Is(err, ErrNoRemote) || errors.Is(err, errUnmade) || errors.Is(err, errStrange) || err == nil && identity != e.offer.Store {
		return fmt.Errorf("%q: %w: it was offered to other hosts through a remote store that is not set here", e.id, store.ErrBusy)
	}
	return err
}

func (s *Shelf) findRemote(ctx context.Context, id string) (*Entry, error) {
	generations, err := s.listSandboxes(ctx, path.Join(sandboxesDir, id), 1)
	// All but one have been claimed, and are yet to be removed.
	for _, g := range generations {
		e, claim, failure := s.readPublished(ctx, sandboxesDir, id, g.names[0])
		if failure == nil && claim.Owner == "" {
			return e, nil
		}
		if !errors.Is(failure, errAbsent) {
			err = cmp.Or(err, failure)
		}
	}
	return nil, fmt.Errorf("%q: %w", id, cmp.Or(err, store.ErrNotFound))
}

// listSandboxes is list, and finds none where there is no store.
func (s *Shelf) listSandboxes(ctx context.Context, folder string, depth int) ([]listed, error) {
	if _, err := s.identify(ctx, false); errors.Is(err, ErrNoRemote) || errors.Is(err, errUnmade) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return s.list(ctx, folder, depth)
}

// readPublished reads one generation from a folder of manifests, and its claim.
func (s *Shelf) readPublished(ctx context.Context, dir, id, generation string) (e *Entry, claim logRecord, err error) {
	e = &Entry{id: id, Generation: generation}
	var p published
	if err := s.read(ctx, path.Join(dir, id, generation), &p); err != nil {
		return nil, claim, err
	}
	e.Manifest, e.copies, e.Secrets = p.Manifest, p.Copies, p.Secrets
	if claim, err = s.follow(ctx, e); err != nil {
		return nil, claim, err
	}
	parts, err := e.Parts()
	if err != nil {
		return nil, claim, err
	}
	for _, part := range parts {
		if store.CheckName(e.copies[part.Key]) != nil {
			return nil, claim, fmt.Errorf("%s is %w: it does not say where a layer is", e.key(), store.ErrCorrupt)
		}
	}
	if e.Sandbox != id || len(e.Shape.Volumes) > 0 {
		return nil, claim, fmt.Errorf("%s is %w: it is of another sandbox, or names a volume", e.key(), store.ErrCorrupt)
	}
	return e, claim, nil
}

// List returns the generations of each sandbox that may be suspended, where the
// empty one is a local copy. If one place fails, it returns the other's too.
func (s *Shelf) List(ctx context.Context) (map[string][]string, error) {
	all := map[string][]string{}
	ids, err := s.local.List(store.Suspended)
	for _, id := range ids {
		all[id] = []string{""}
	}
	found, failure := s.listSandboxes(ctx, sandboxesDir, 2)
	for _, o := range found {
		all[o.names[0]] = append(all[o.names[0]], o.names[1])
	}
	return all, errors.Join(err, failure)
}

// retry runs step on a held sandbox, afresh for as long as it returns ErrChanged.
func (s *Shelf) retry(ctx context.Context, id string, step func(*Entry) error) error {
	for range maxTries {
		e, err := s.hold(ctx, id)
		if err != nil {
			return err
		}
		err = step(e)
		e.Release()
		if !errors.Is(err, ErrChanged) {
			return err
		}
	}
	return fmt.Errorf("%q: %w", id, ErrChanged)
}

// Amend replaces a sandbox's settings with what change makes of the latest. It may
// call change again. Secrets that are not nil replace those in the remote store.
func (s *Shelf) Amend(ctx context.Context, id string, secrets json.RawMessage, change func(*store.Manifest) ([]byte, error)) error {
	return s.retry(ctx, id, func(e *Entry) error {
		settings, err := change(&e.Manifest)
		switch {
		case err != nil:
			return err
		case e.Generation == "":
			return s.local.Amend(store.Suspended, id, settings)
		case e.changes >= maxChanges:
			return fmt.Errorf("%q has been changed %d times since it was suspended, which is the limit; resume it first", id, maxChanges)
		}
		return s.append(ctx, e, logRecord{Settings: settings, Secrets: secrets})
	})
}

// Remove removes a suspended sandbox, and leaves its remote layers to Prune.
func (s *Shelf) Remove(ctx context.Context, id string, ending json.RawMessage) error {
	err := s.retry(ctx, id, func(e *Entry) error {
		if e.Generation != "" {
			claim := logRecord{Owner: store.NewID(), Claim: Claim{Ending: ending}}
			if err := s.append(ctx, e, claim); err != nil {
				return err
			}
			_ = s.withdraw(ctx, e, claim) // or else Prune does
		}
		if !e.Local {
			return nil
		}
		return s.local.Remove(store.Suspended, id)
	})
	if errors.Is(err, store.ErrCorrupt) && s.local.Remove(store.Suspended, id) == nil {
		return nil
	}
	return err
}

// Take brings a sandbox to the state folder, with its latest settings, and calls
// use with that copy locked. The copy is this host's alone once use has called
// claim with success. If claim returns ErrChanged and use passes that on, Take
// starts again.
func (s *Shelf) Take(ctx context.Context, id string, use func(e *Entry, claim func() error) error) error {
	return s.retry(ctx, id, func(e *Entry) error {
		fetched := !e.Local
		if fetched {
			if err := s.fetch(ctx, e); err != nil {
				return fmt.Errorf("%q: fetch it from the remote store: %w", id, err)
			}
		} else if e.offer != nil {
			if err := errors.Join(s.local.Amend(store.Suspended, id, e.Settings), s.readSecrets(ctx, e)); err != nil {
				return err
			}
		}
		err := use(e, func() error {
			if e.offer == nil {
				return nil
			}
			// Even a claim that fails may land, and then this copy is the only one.
			fetched = false
			if err := s.checkOffer(ctx, e); err != nil {
				return err
			}
			if err := s.append(ctx, e, s.claimOf(e)); err != nil {
				return err
			}
			return s.keep(ctx, e)
		})
		if fetched {
			err = errors.Join(err, s.local.Remove(store.Suspended, id))
		}
		return err
	})
}

// readSecrets is for a local copy, which has none.
func (s *Shelf) readSecrets(ctx context.Context, e *Entry) error {
	if s.worker == "" || e.Secrets != nil {
		return nil
	}
	var p published
	if err := s.read(ctx, e.key(), &p); err != nil && !errors.Is(err, errAbsent) {
		return err
	}
	e.Secrets = p.Secrets
	return nil
}

func (s *Shelf) claimOf(e *Entry) logRecord {
	return logRecord{Owner: e.offer.Token, Claim: Claim{Worker: s.worker}}
}

// keep makes an ordinary local copy of one whose claim has won.
func (s *Shelf) keep(ctx context.Context, e *Entry) error {
	_ = s.withdraw(ctx, e, s.claimOf(e)) // or else Prune does
	if e.Tenure != "" {
		e.Tenure = ""
		if err := s.local.Rewrite(store.Suspended, e.id, func(m *store.Manifest) { m.Tenure = "" }); err != nil {
			return err
		}
	}
	e.offer, e.Generation = nil, ""
	return s.local.SetOffer(e.id, nil)
}
