package image

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
)

// StepsPrefix starts the names of builds' cached steps, which no store shares.
const StepsPrefix = InternalPrefix + "steps/"

// fetchWidth is how many layers of an image are fetched at a time.
const fetchWidth = 8

// Shared is where several stores keep their images. It decides what each name stands for, and a
// store then has only copies. Names are in their normal form.
type Shared interface {
	// Find returns nil if there is no such image.
	Find(name string) (*Published, error)
	List() ([]Info, error)
	// Publish takes the image's layers, both open and by path.
	Publish(ctx context.Context, p Published, disks []*os.File, paths []string) error
	Remove(name string) (found bool, err error)
	// Pin keeps the store's copy from [Store.Evict], until unpin.
	Pin(name string) (unpin func())
}

// Published is an image as other stores need it.
type Published struct {
	Info
	Usage []usage `json:"usage"`
	// Receive puts a layer at path, synced and checked.
	Receive func(layer int, path string) error `json:"-"`
}

func (s *Store) shares(name string) bool {
	return s.Shared != nil && !strings.HasPrefix(name, StepsPrefix)
}

func (s *Store) findShared(name string) (*Published, error) {
	p, err := s.Shared.Find(name)
	switch {
	case err != nil:
		return nil, err
	case p == nil:
		return nil, notStored(name)
	case !(&record{Info: p.Info}).hasLayers() || len(p.Usage) != len(p.Layers):
		return nil, fmt.Errorf("%w of %s; remove the image", errDamagedRecord, name)
	}
	return p, nil
}

// acquireShared fetches the layers that the store lacks.
func (s *Store) acquireShared(ref reference) (*Image, error) {
	name := ref.String()
	p, err := s.findShared(name)
	if err != nil {
		return nil, err
	}
	defer s.Shared.Pin(name)()
	defer s.fetching.Take(name)()
	if own, err := readRecord(s.recordPath(name)); err == nil && own.DiskID == p.DiskID {
		if img, err := s.openLayers(p.Info); err == nil {
			return img, nil
		}
	}
	j := s.newJob(ref, nil)
	defer j.release()
	if err := j.fetch(p); err != nil {
		return nil, fmt.Errorf("fetch %s from the remote store: %w", name, err)
	}
	return s.openLayers(p.Info)
}

func (j *job) fetch(p *Published) error {
	ctx := context.Background() // Receive ends with its engine
	for stored := true; stored && len(j.chain) < len(p.Layers); {
		var err error
		if stored, err = j.take(p.Layers[len(j.chain)].ID); err != nil {
			return err
		}
	}
	work, err := j.store.claimWork(ctx, rand.Text(), nil)
	if err != nil {
		return err
	}
	defer work.release()
	path := func(layer int) string { return filepath.Join(work.path, strconv.Itoa(layer)) }

	var group errgroup.Group
	group.SetLimit(fetchWidth)
	for layer := len(j.chain); layer < len(p.Layers); layer++ {
		group.Go(func() error { return p.Receive(layer, path(layer)) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for layer := len(j.chain); layer < len(p.Layers); layer++ {
		if err := j.publish(ctx, p.Layers[layer].ID, path(layer), p.Usage[layer]); err != nil {
			return err
		}
	}
	_, err = j.commitHere(ctx, p.Info)
	return err
}

// share publishes the job's image, unless its name stands for that already.
func (j *job) share(ctx context.Context, info Info) error {
	s := j.store
	if there, _ := s.Shared.Find(info.Name); there != nil && there.DiskID == info.DiskID && there.Digest == info.Digest {
		return nil
	}
	p := Published{Info: info}
	var disks []*os.File
	var paths []string
	for _, l := range j.chain {
		p.Usage, disks, paths = append(p.Usage, l.usage), append(disks, l.disk), append(paths, s.diskPath(l.id))
	}
	if err := s.Shared.Publish(ctx, p, disks, paths); err != nil {
		return fmt.Errorf("publish %s to the remote store: %w", info.Name, err)
	}
	return nil
}

// listShared replaces the copies among own with all that the fleet has.
func (s *Store) listShared(own []Info, wanted func(file string) bool) ([]Info, error) {
	all, err := s.Shared.List()
	all = slices.DeleteFunc(all, func(info Info) bool { return !wanted(filepath.Base(s.recordPath(info.Name))) })
	return append(all, slices.DeleteFunc(own, func(info Info) bool { return s.shares(info.Name) })...), err
}

func (s *Store) removeShared(name string) error {
	found, err := s.Shared.Remove(name)
	if err != nil {
		return err
	}
	_ = s.Evict(name) // this store may have no copy
	if !found {
		return fmt.Errorf("%w: %s", ErrNotFound, name)
	}
	return nil
}

// Copies lists the shared images that this store has.
func (s *Store) Copies() ([]Info, error) {
	own, err := s.listOwn(func(string) bool { return true })
	return slices.DeleteFunc(own, func(info Info) bool { return !s.shares(info.Name) }), err
}

// Evict removes the store's copy of a shared image, as [Store.Forget] does.
func (s *Store) Evict(name string) error { return s.removeOwn(name, func(Info) error { return nil }) }
