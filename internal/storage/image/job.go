package image

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// Where a conversion gets its image.
const (
	fromRegistry = iota
	fromTar
	fromFolder
)

// order is all that a conversion is told.
type order struct {
	Name   string
	Source int
	// Size is a tar file's, if it is known.
	Size                     int64
	Limits                   Limits
	Login                    login.Credentials
	RetryDelay, StallTimeout time.Duration
}

// What a conversion may ask of the store.
const (
	// claimDisk starts on the disk of an ID, or of none yet, and says whether the store has it.
	claimDisk  calls.Method[string, bool]           = "claim"
	createDisk calls.Method[calls.None, calls.None] = "create"
	// openTar gives the source as a tar stream, and openMember one file of a folder, with its size.
	openTar        calls.Method[calls.None, calls.None] = "tar"
	openMember     calls.Method[string, int64]          = "member"
	reportProgress calls.Method[Progress, calls.None]   = "progress"
)

// job is the store's side of a conversion, which it does not trust beyond that one image.
type job struct {
	store    *Store
	ref      reference
	progress func(Progress)

	// An import has writeTar or tar, and perhaps folder.
	tar      *os.File
	writeTar func(io.Writer) error
	folder   *os.Root

	mu      sync.Mutex // held through each call
	works   []*workDir
	id      string // of the last of them
	writing errgroup.Group
	piped   bool
}

func (s *Store) newJob(ref reference, progress func(Progress)) *job {
	if progress == nil {
		progress = func(Progress) {}
	}
	return &job{store: s, ref: ref, progress: progress}
}

func (j *job) run(ctx context.Context, o order) (info Info, err error) {
	s := j.store
	defer j.release()
	o.Name, o.Limits, o.RetryDelay, o.StallTimeout = j.ref.String(), s.Limits, s.retryDelay, s.stallTimeout
	if s.Converter != nil {
		info, err = s.Converter.run(ctx, j.answers(), o)
	} else {
		info, err = convert(ctx, j.answers(), o)
	}
	// A stream that broke off between two entries reads as whole.
	if failure := j.writing.Wait(); failure != nil && !errors.Is(failure, unix.EPIPE) {
		err = failure
	}
	switch {
	case ctx.Err() != nil:
		return Info{}, ctx.Err()
	case err != nil:
		return Info{}, err
	case len(j.works) == 0 || !validID(info.DiskID) || j.id != "" && j.id != info.DiskID || !validID(strings.TrimPrefix(info.Digest, "sha256:")):
		return Info{}, errors.New("the converter described an image that it had not made")
	}
	info.Name = o.Name
	return s.commit(ctx, j.works[len(j.works)-1], info)
}

func (j *job) release() {
	defer j.store.user.Act()()
	for _, work := range j.works {
		work.release()
	}
}

func (j *job) answers() calls.Table {
	table := calls.Table{}
	handleInTurn(j, table, claimDisk, j.claim)
	handleInTurn(j, table, createDisk, j.create)
	handleInTurn(j, table, openTar, j.openTar)
	handleInTurn(j, table, openMember, j.openMember)
	handleInTurn(j, table, reportProgress, func(_ *calls.Request, p Progress) (calls.None, error) {
		j.progress(p)
		return calls.None{}, nil
	})
	return table
}

func handleInTurn[In, Out any](j *job, table calls.Table, m calls.Method[In, Out], f func(*calls.Request, In) (Out, error)) {
	m.Handle(table, func(r *calls.Request, in In) (Out, error) {
		j.mu.Lock()
		defer j.mu.Unlock()
		return f(r, in)
	})
}

var errOutOfTurn = errors.New("the converter asked for something out of turn")

func (j *job) claim(r *calls.Request, id string) (stored bool, err error) {
	// One is for an archive as it came, and one for the image in it.
	if len(j.works) == 2 || id != "" && !validID(id) {
		return false, errOutOfTurn
	}
	defer j.store.user.Act()()
	work, err := j.store.claimWork(r.Context, cmp.Or(id, rand.Text()), func() {
		defer account.Root.Act()()
		j.progress(Progress{Waiting: true})
	})
	if err != nil {
		return false, err
	}
	j.works, j.id = append(j.works, work), id
	// The link keeps the disk even if its last name is removed before the commit.
	return id != "" && os.Link(j.store.diskPath(id), work.diskPath()) == nil, nil
}

func (j *job) create(r *calls.Request, _ calls.None) (none calls.None, err error) {
	if len(j.works) == 0 {
		return none, errOutOfTurn
	}
	defer j.store.user.Act()()
	disk, err := j.works[len(j.works)-1].createDisk()
	if err == nil {
		r.Give(disk)
	}
	return none, err
}

func (j *job) openTar(r *calls.Request, _ calls.None) (none calls.None, err error) {
	if j.piped || j.tar == nil && j.writeTar == nil {
		return none, errOutOfTurn
	}
	j.piped = true
	if j.writeTar == nil {
		r.Give(j.tar)
		return none, nil
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return none, err
	}
	j.writing.Go(func() error {
		defer writer.Close()
		return j.writeTar(writer)
	})
	r.Give(reader)
	return none, nil
}

// openMember opens nothing outside the folder, whatever the links in it say.
func (j *job) openMember(r *calls.Request, name string) (size int64, err error) {
	if j.folder == nil {
		return 0, errOutOfTurn
	}
	// Looking first keeps a device or a fifo from being opened.
	stat, err := j.folder.Stat(name)
	if err != nil {
		return 0, err
	}
	if !stat.Mode().IsRegular() {
		return 0, notAFile(name)
	}
	f, err := j.folder.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err == nil {
		r.Give(f)
	}
	return stat.Size(), err
}
