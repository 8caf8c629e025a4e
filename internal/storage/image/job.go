package image

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// What a conversion is to do.
const (
	fromRegistry = iota
	fromTar
	fromFolder
	fromLayer // lay a tar stream over the job's layers
	toTar     // write the last of them as one
	toRegistry
)

// order is all that a conversion is told.
type order struct {
	Name   string
	Source int
	// Remote is where a pull reads, or a push writes.
	Remote endpoint
	// Size is a tar file's, if it is known.
	Size int64
	// Layers is how many the job starts with, and Below what they count against Limits.
	Layers                   int
	Below                    usage
	Limits                   Limits
	Login                    login.Credentials
	RetryDelay, StallTimeout time.Duration
}

// What a conversion may ask of the store.
const (
	// findLayer adds a layer to the job's, if the store has it. Unless it is Vouched, other jobs
	// that want it from the same origin then wait until keepLayer or vouchForLayer.
	findLayer calls.Method[layerID, foundLayer] = "find"
	// vouchForLayer says that an origin has sent all of the layer that was just found.
	vouchForLayer calls.Method[string, calls.None] = "vouch"
	// createDisk gives an empty file, which keepLayer adds to the job's layers.
	createDisk calls.Method[calls.None, calls.None] = "create"
	keepLayer  calls.Method[newLayer, calls.None]   = "keep"
	// openLayer gives one of the job's layers, with its length.
	openLayer  calls.Method[int, int64]             = "layer"
	openOutput calls.Method[calls.None, calls.None] = "output"
	// openTar gives the source as a tar stream, and openMember one file of a folder, with its size.
	openTar        calls.Method[calls.None, calls.None] = "tar"
	openMember     calls.Method[string, int64]          = "member"
	reportProgress calls.Method[Progress, calls.None]   = "progress"
)

type foundLayer struct {
	// Vouched means that the origin that was asked about has sent it before.
	Stored, Vouched bool
	Usage           usage
}

type newLayer struct {
	layerID
	Usage usage
}

// job is the store's side of a conversion. It trusts that to check digests, and for no more.
type job struct {
	store    *Store
	ref      reference
	progress func(Progress)

	// An import has writeTar or tar, and perhaps folder.
	tar      *os.File
	writeTar func(io.Writer) error
	folder   *os.Root
	// The writing of a layer has these.
	lent   []*os.File
	output io.Writer

	mu      sync.Mutex // held through each call
	chain   []heldLayer
	work    *workDir // or nil
	writing errgroup.Group
	piped   bool

	committed bool
}

func (s *Store) newJob(ref reference, progress func(Progress)) *job {
	if progress == nil {
		progress = func(Progress) {}
	}
	return &job{store: s, ref: ref, progress: progress}
}

var errUnmade = errors.New("the converter described an image that it had not made")

// run stores the image that a pull or an import brings.
func (j *job) run(ctx context.Context, o order) (Info, error) {
	defer j.release()
	info, err := j.convert(ctx, o)
	if err != nil {
		return Info{}, err
	}
	if len(j.chain) == 0 || !validDigest(info.Digest) {
		return Info{}, errUnmade
	}
	return j.commit(ctx, info)
}

func (j *job) convert(ctx context.Context, o order) (info Info, err error) {
	o.Name = j.ref.String()
	for _, l := range j.chain {
		o.Below = o.Below.plus(l.usage)
	}
	info, err = j.store.carryOut(ctx, j.answers(), o)
	// A stream that broke off between two entries reads as whole.
	if failure := j.writing.Wait(); failure != nil && (j.output != nil || !errors.Is(failure, unix.EPIPE)) {
		err = failure
	}
	if ctx.Err() != nil {
		return Info{}, ctx.Err()
	}
	return info, err
}

func (j *job) answers() calls.Table {
	table := calls.Table{}
	handleInTurn(j, table, findLayer, j.find)
	handleInTurn(j, table, vouchForLayer, j.vouch)
	handleInTurn(j, table, createDisk, j.create)
	handleInTurn(j, table, keepLayer, j.keep)
	handleInTurn(j, table, openLayer, j.openLayer)
	handleInTurn(j, table, openOutput, j.openOutput)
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

func (j *job) openOutput(r *calls.Request, _ calls.None) (none calls.None, err error) {
	if j.piped || j.output == nil {
		return none, errOutOfTurn
	}
	j.piped = true
	reader, writer, err := os.Pipe()
	if err != nil {
		return none, err
	}
	j.writing.Go(func() error {
		defer reader.Close()
		_, err := io.Copy(j.output, reader)
		return err
	})
	r.Give(writer)
	return none, nil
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
