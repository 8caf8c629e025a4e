package remote

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"time"

	"golang.org/x/sync/errgroup"
)

var errPlain = errors.New("some of it is not encrypted, and only the host that makes its key may trust that; " +
	"if it is the first release's, let that host finish, or start one that has no key file")

// trustsPlain reports whether this host may seal what is plain, and so vouch for it. A store's
// writer can make it look unsealed, so only the host that makes the key may. The file sealing
// remembers that until it has finished.
func (s *Shelf) trustsPlain(ctx context.Context, sealing string, found identity) (bool, error) {
	done := s.local.User().Act()
	_, err := os.Lstat(sealing)
	done()
	if err == nil {
		return true, nil
	}
	if found.Format >= storeFormat {
		return false, nil
	}
	if _, err := s.keyFile.Read(); !errors.Is(err, fs.ErrNotExist) {
		return false, cmp.Or(err, errPlain)
	}
	if _, err := s.readPlain(ctx, checkKey); !errors.Is(err, errAbsent) {
		return false, cmp.Or(err, errPlain)
	}
	return true, s.local.WriteFile(sealing, nil)
}

// migrate seals in place all that format 1 left plain. It can be cut off and run again, and
// by two hosts at once: a late one can only put back a manifest or a change whose claim is
// still in the log, or a layer, and Prune removes those.
func (s *Shelf) migrate(ctx context.Context, found identity, trusting bool) error {
	var done bool
	if err := s.read(ctx, sealedKey, &done); !errors.Is(err, errAbsent) {
		return err
	}
	// From here on, the first release refuses to add to the store.
	if found.Format < storeFormat {
		if err := s.writeIdentity(ctx, identity{storeFormat, found.ID}, false); err != nil {
			return err
		}
	}
	for _, dir := range []string{layersDir, condemnedDir, uploadsDir, logsDir, sandboxesDir} {
		var keys []string
		err := s.objects.list(ctx, dir, func(key string, _ time.Time) error {
			keys = append(keys, path.Join(dir, key))
			if len(keys) > maxListed {
				return errTooMany
			}
			return nil
		})
		if err != nil {
			return err
		}
		var group errgroup.Group
		group.SetLimit(4)
		for _, key := range keys {
			group.Go(func() error { return s.sealInPlace(ctx, key, trusting) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
	return s.write(ctx, sealedKey, true, false)
}

func (s *Shelf) sealInPlace(ctx context.Context, key string, trusting bool) error {
	body, err := s.objects.get(ctx, key, 0)
	if errors.Is(err, errAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	defer body.Close()
	plain := bufio.NewReader(body)
	if head, err := plain.Peek(len(sealMagic)); string(head) == sealMagic {
		return nil
	} else if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if !trusting {
		return errPlain
	}
	return s.writeLarge(ctx, key, func(w io.Writer) error {
		_, err := io.Copy(w, plain)
		return err
	})
}
