package remote

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// A state folder remembers each remote store that it has used. So a folder that is not
// mounted is never taken for an empty store, and an encrypted store never for a plain one.

const (
	storeFormat = 2
	// fleetFormat is that of a store that a fleet has joined. It has layers that only checkpoints
	// and the catalog use, so a release that knows neither must not prune it.
	fleetFormat = 3
	knownDir    = "remotes"
)

var (
	// ErrKey means that this host lacks the key of the remote store.
	ErrKey = api.ErrRemoteKey

	errUnmade  = errors.New("no host has used the remote store yet")
	errStrange = errors.New("is not the store that this host used there before")
)

// identity is the object identityKey. Format 1 has its ID in a record's body.
type identity struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
}

func (s *Shelf) readIdentity(ctx context.Context) (found identity, err error) {
	data, err := s.readPlain(ctx, identityKey)
	if err != nil {
		return found, err
	}
	err = json.Unmarshal(data, &found)
	if found.Format > fleetFormat {
		return found, fmt.Errorf("it has format %d: %w", found.Format, store.ErrVersion)
	}
	if found.Format == 1 {
		err = store.DecodeRecord(data, &found)
	}
	if err != nil || store.CheckName(found.ID) != nil {
		return found, fmt.Errorf("its identity is %w", store.ErrCorrupt)
	}
	return found, nil
}

func (s *Shelf) writeIdentity(ctx context.Context, id identity, ifAbsent bool) error {
	data, _ := json.Marshal(id) // these types cannot fail
	return s.writePlain(ctx, identityKey, data, ifAbsent)
}

// identify checks that the store is there, and returns its identity. Nothing else can be read
// or written before it. With create it makes a store that no host has used, and otherwise
// returns errUnmade.
func (s *Shelf) identify(ctx context.Context, create bool) (string, error) {
	if s.objects == nil {
		return "", ErrNoRemote
	}
	id, err := s.recognise(ctx, create)
	if err != nil {
		return "", fmt.Errorf("the remote store: %w", err)
	}
	return id, nil
}

// Join readies the store for a fleet.
func (s *Shelf) Join(ctx context.Context) error {
	id, err := s.identify(ctx, true)
	if err != nil {
		return err
	}
	found, err := s.readIdentity(ctx)
	if err != nil || found.Format == fleetFormat {
		return err
	}
	return s.writeIdentity(ctx, identity{fleetFormat, id}, false)
}

func (s *Shelf) notePath() string {
	return s.local.Path(knownDir, fmt.Sprintf("%.16x", sha256.Sum256([]byte(s.location))))
}

func (s *Shelf) recognise(ctx context.Context, create bool) (string, error) {
	note := s.notePath()
	var known string
	if err := s.local.ReadRecord(note, &known); errors.Is(err, fs.ErrNotExist) {
		return s.meet(ctx, note, create)
	} else if err != nil {
		return "", err
	}
	found, err := s.readIdentity(ctx)
	if errors.Is(err, errAbsent) || err == nil && (found.Format < storeFormat || found.ID != known) {
		return "", fmt.Errorf("%s %w; mount that, or remove %s to start afresh", s.location, errStrange, note)
	}
	if err == nil && s.sealer.Load() == nil {
		err = s.unlock(ctx, known, false)
	}
	return known, err
}

// meet is this host's first use of the store.
func (s *Shelf) meet(ctx context.Context, note string, create bool) (string, error) {
	select {
	case s.meeting <- struct{}{}:
		defer func() { <-s.meeting }()
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
	if create {
		if err := s.objects.prepare(); err != nil {
			return "", err
		}
		if err := s.probe(ctx); err != nil {
			return "", err
		}
	}
	found, err := s.readIdentity(ctx)
	if errors.Is(err, errAbsent) {
		if !create {
			return "", errUnmade
		}
		if err = s.writeIdentity(ctx, identity{storeFormat, store.NewID()}, true); err == nil || errors.Is(err, errPresent) {
			found, err = s.readIdentity(ctx)
		}
	}
	if err != nil {
		return "", err
	}
	sealing := note + ".sealing"
	trusting, err := s.trustsPlain(ctx, sealing, found)
	if err != nil {
		return "", err
	}
	if err := s.unlock(ctx, found.ID, true); err != nil {
		return "", err
	}
	if err := s.migrate(ctx, found, trusting); err != nil {
		return "", fmt.Errorf("encrypt what it holds: %w", err)
	}
	if err := s.local.RemoveFile(sealing); err != nil {
		return "", err
	}
	return found.ID, s.local.WriteRecord(note, found.ID)
}

// unlock checks this host's key against the store's. With first, a store that has no key
// gets this host's, which is made if need be.
func (s *Shelf) unlock(ctx context.Context, id string, first bool) error {
	check, err := s.readPlain(ctx, checkKey)
	keyless := first && errors.Is(err, errAbsent)
	if err != nil && !keyless {
		return fmt.Errorf("read its %s: %w", checkKey, err)
	}
	lacking := fmt.Errorf("%w; copy remote.key from the state folder of a host that has it to %s", ErrKey, s.keyName)
	key, err := s.keyFile.Read()
	if errors.Is(err, fs.ErrNotExist) {
		if !keyless {
			return lacking
		}
		key, err = s.keyFile.Make()
	}
	if err != nil {
		return err
	}
	own := &sealer{key, id}
	proof := hex.AppendEncode(nil, own.derive(nil, checkKey))
	if keyless {
		// Of two hosts with different keys, one is first.
		if err = s.writePlain(ctx, checkKey, proof, true); err == nil || errors.Is(err, errPresent) {
			check, err = s.readPlain(ctx, checkKey)
		}
		if err != nil {
			return err
		}
	}
	if !bytes.Equal(check, proof) {
		return lacking
	}
	s.sealer.Store(own)
	return nil
}

// probe tries the store's conditional put, once.
func (s *Shelf) probe(ctx context.Context) error {
	if s.probed.Load() {
		return nil
	}
	for range 2 {
		if err := s.writePlain(ctx, probeKey, []byte(store.NewID()), true); errors.Is(err, errPresent) {
			s.probed.Store(true)
			return nil
		} else if err != nil {
			return err
		}
	}
	return fmt.Errorf("it ignores If-None-Match on a PUT, so two hosts could run one sandbox: %w", errors.ErrUnsupported)
}
