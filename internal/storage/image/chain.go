package image

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// heldLayer is one of the chain of layers that a job gathers for its image.
type heldLayer struct {
	id    string
	disk  *os.File
	usage usage
}

// top returns the ID of the job's last layer, or nothing.
func (j *job) top() string {
	if len(j.chain) == 0 {
		return ""
	}
	return j.chain[len(j.chain)-1].id
}

// next returns the ID that l has on the job's layers. The converter never names one itself.
func (j *job) next(l layerID) (string, error) {
	wellFormed := (l.Kind == ociLayer || l.Kind == plainTar) && (l.Origin == "" || validID(l.Origin)) &&
		!slices.ContainsFunc(l.DiffIDs, func(id string) bool { return !validDigest(id) })
	if !wellFormed || len(j.chain) == MaxLayers || j.output != nil {
		return "", errOutOfTurn
	}
	return l.over(j.top()), nil
}

// take adds a stored layer to the job's. It reports false if the store lacks any of it.
func (j *job) take(id string) (bool, error) {
	disk, err := hold(j.store.diskPath(id))
	var note layerNote
	if err == nil {
		if note, err = j.store.readNote(id); err != nil {
			_ = unlock(disk)
		}
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errDamagedRecord) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	parent := j.top()
	j.chain = append(j.chain, heldLayer{id, disk, note.Usage})
	// A parent that was lost and has been made again knows nothing of its children.
	if _, unmarked := os.Lstat(j.store.layerPath(parent, childMark+id)); parent != "" && unmarked != nil {
		err = j.store.markDurably(parent, childMark+id)
	}
	return true, err
}

// standOn starts the job with img's layers.
func (j *job) standOn(ctx context.Context, img *Image) error {
	s := j.store
	defer s.user.Act()()
	for _, l := range img.Layers {
		stored, err := j.take(l.ID)
		if err == nil && !stored {
			disk := s.diskPath(l.ID) // which has lost its note
			if img.flat {
				disk = s.flatPath(l.ID)
			}
			err = j.publish(ctx, l.ID, disk, usage{Stream: l.Size, Content: l.Size})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (j *job) find(r *calls.Request, l layerID) (found foundLayer, err error) {
	s := j.store
	defer s.user.Act()()
	j.releaseWork() // an archive's copy lasts as long as the converter has it open
	id, err := j.next(l)
	if err != nil {
		return found, err
	}
	look := func() (err error) {
		if !found.Stored {
			found.Stored, err = j.take(id)
		}
		if found.Stored {
			_, unknown := os.Lstat(s.layerPath(id, originMark+l.Origin))
			found.Vouched, found.Usage = unknown == nil, j.chain[len(j.chain)-1].usage
		}
		return err
	}
	if err := look(); err != nil || found.Vouched || found.Stored && l.Origin == "" {
		return found, err
	}
	// With the origin in its name, a registry that stalls holds up no pull from another.
	j.work, err = s.claimWork(r.Context, hashID(id+l.Origin), func() {
		defer account.Root.Act()()
		j.progress(Progress{Waiting: true})
	})
	if err == nil {
		err = look()
	}
	if found.Vouched {
		j.releaseWork()
	}
	return found, err
}

func (j *job) vouch(_ *calls.Request, origin string) (none calls.None, err error) {
	if len(j.chain) == 0 || origin != "" && !validID(origin) {
		return none, errOutOfTurn
	}
	defer j.store.user.Act()()
	defer j.releaseWork()
	if origin == "" {
		return none, nil
	}
	return none, j.store.mark(j.top(), originMark+origin) // if it is lost, the layer is read again
}

func (j *job) create(r *calls.Request, _ calls.None) (none calls.None, err error) {
	defer j.store.user.Act()()
	if err := j.needWork(r.Context); err != nil {
		return none, err
	}
	disk, err := j.work.createDisk()
	if err == nil {
		r.Give(disk)
	}
	return none, err
}

func (j *job) keep(r *calls.Request, l newLayer) (none calls.None, err error) {
	id, err := j.next(l.layerID)
	if err != nil || j.work == nil {
		return none, errOutOfTurn
	}
	defer j.store.user.Act()()
	if err := j.publish(r.Context, id, j.work.diskPath(), l.Usage); err != nil {
		return none, err
	}
	return j.vouch(r, l.Origin)
}

func (j *job) publish(ctx context.Context, id, path string, u usage) error {
	if j.work == nil {
		if err := j.needWork(ctx); err != nil {
			return err
		}
		defer j.releaseWork()
	}
	disk, err := j.store.publish(j.work, id, path, layerNote{Parent: j.top(), Usage: u})
	if err == nil {
		j.chain = append(j.chain, heldLayer{id, disk, u})
	}
	return err
}

func (j *job) openLayer(r *calls.Request, i int) (length int64, err error) {
	files := slices.Clone(j.lent)
	for _, l := range j.chain {
		files = append(files, l.disk)
	}
	if i < 0 || i >= len(files) {
		return 0, errOutOfTurn
	}
	stat, err := files[i].Stat()
	if err != nil {
		return 0, err
	}
	fd, err := unix.FcntlInt(files[i].Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("fcntl", err)
	}
	r.Give(os.NewFile(uintptr(fd), files[i].Name()))
	return stat.Size(), nil
}

// commit stores the job's layers as the image that info describes.
func (j *job) commit(ctx context.Context, described Info) (Info, error) {
	if !j.store.shares(j.ref.String()) {
		return j.commitHere(ctx, described)
	}
	defer j.store.Shared.Pin(j.ref.String())()
	info, err := j.commitHere(ctx, described)
	if err != nil {
		return Info{}, err
	}
	return info, j.share(ctx, info)
}

func (j *job) commitHere(ctx context.Context, described Info) (Info, error) {
	defer j.store.user.Act()()
	info := Info{
		Name: j.ref.String(), Digest: described.Digest, DiskID: j.top(), Added: time.Now().UTC(),
		Author: described.Author, Config: described.Config, History: fitHistory(described.History, len(j.chain)),
	}
	for _, l := range j.chain {
		stat, err := l.disk.Stat()
		if err != nil {
			return Info{}, err
		}
		size := stat.Sys().(*syscall.Stat_t).Blocks * 512
		info.Layers = append(info.Layers, Layer{l.id, size})
		info.Size += size
	}
	if err := j.needWork(ctx); err != nil {
		return Info{}, err
	}
	draft := filepath.Join(j.work.path, "record")
	if err := writeJSON(draft, record{recordVersion, info}); err != nil {
		return Info{}, err
	}
	if err := j.store.commit(ctx, draft, info); err != nil {
		return Info{}, err
	}
	j.committed = true
	return info, nil
}

func (j *job) needWork(ctx context.Context) (err error) {
	if j.work == nil {
		j.work, err = j.store.claimWork(ctx, rand.Text(), nil)
	}
	return err
}

func (j *job) releaseWork() {
	if j.work != nil {
		j.work.release()
		j.work = nil
	}
}

// release lets go of the job's layers. After a failure that deletes those that nothing else has.
func (j *job) release() {
	defer j.store.user.Act()()
	j.releaseWork()
	for _, l := range j.chain {
		_ = unlock(l.disk)
	}
	if len(j.chain) > 0 && !j.committed {
		j.store.Collect()
	}
	j.chain = nil
}
