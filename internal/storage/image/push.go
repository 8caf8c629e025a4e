package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// What a push may ask of the store.
const (
	// nextBlob moves on to the next layer, and after the last gives an empty descriptor.
	nextBlob calls.Method[calls.None, descriptor] = "next-blob"
	// readBlob gives that layer's blob from its start, and ends any earlier reading.
	readBlob      calls.Method[calls.None, calls.None] = "read-blob"
	readDocuments calls.Method[calls.None, documents]  = "read-documents"
)

// Push sends an image to the registry that destination names, and returns the digest of its
// manifest there. With nil credentials, it uses those in Docker's config. progress may be nil.
func (s *Store) Push(ctx context.Context, img *Image, destination string, c *login.Credentials, progress func(Progress)) (digest string, err error) {
	if destination, err = NewName(destination); err != nil {
		return "", err
	}
	ref, err := parseReference(destination)
	if err != nil {
		return "", err
	}
	o := order{Source: toRegistry, Remote: ref.endpoint()}
	if c != nil {
		o.Login = *c
	} else {
		o.Login, err = s.Login(ctx, ref.host+"/"+ref.repository)
	}
	if progress == nil {
		progress = func(Progress) {}
	}
	if err == nil {
		p := &push{packing: packing{store: s, image: img, gzipped: true}, progress: progress}
		digest, err = p.run(ctx, o)
	}
	if err != nil {
		return "", fmt.Errorf("push %s: %w", ref, printableError{err})
	}
	return digest, nil
}

// push is the store's side of a push. The side that talks to the registry gets this one image's
// blobs, and nothing else.
type push struct {
	packing
	progress func(Progress)
	ctx      context.Context
	fail     context.CancelCauseFunc

	mu       sync.Mutex // held through each call
	layers   []packedLayer
	digest   string
	stopFeed func()
	// sent is the feed's while there is one.
	sent int64
}

func (p *push) run(ctx context.Context, o order) (digest string, err error) {
	p.ctx, p.fail = context.WithCancelCause(ctx)
	defer p.fail(nil)
	p.stopFeed = func() {}
	table := calls.Table{}
	nextBlob.Handle(table, p.next)
	readBlob.Handle(table, p.read)
	readDocuments.Handle(table, p.finish)
	_, err = p.store.carryOut(p.ctx, table, o)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopFeed()
	switch {
	case err != nil && p.ctx.Err() != nil:
		return "", context.Cause(p.ctx)
	case err == nil && p.digest == "":
		return "", errOutOfTurn
	}
	return p.digest, err
}

func (p *push) report() {
	p.progress(Progress{Layer: len(p.layers), Layers: len(p.image.Layers), Done: p.sent})
}

func (p *push) next(*calls.Request, calls.None) (descriptor, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopFeed()
	i := len(p.layers)
	if i == len(p.image.Layers) {
		return descriptor{}, nil
	}
	p.progress(Progress{Layer: i + 1, Layers: len(p.image.Layers), Done: p.sent})
	layer, err := p.describe(p.ctx, i)
	if err == nil {
		p.layers = append(p.layers, layer)
	}
	return layer.blob, err
}

func (p *push) read(r *calls.Request, _ calls.None) (none calls.None, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopFeed()
	if len(p.layers) == 0 {
		return none, errOutOfTurn
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return none, err
	}
	r.Give(reader)
	ctx, cancel := context.WithCancel(p.ctx)
	done := make(chan struct{})
	p.stopFeed = func() {
		cancel()
		_ = writer.Close() // ends a write that nobody reads
		<-done
	}
	go func() {
		defer close(done)
		defer writer.Close()
		p.feed(ctx, writer)
	}()
	return none, nil
}

// feed writes the current layer. A reader that leaves will ask again or give up, but any other
// failure is the store's, which no retry would mend.
func (p *push) feed(ctx context.Context, w io.Writer) {
	i, left := len(p.layers)-1, false
	err := p.write(ctx, i, p.layers[i], writerFunc(func(data []byte) (int, error) {
		n, err := w.Write(data)
		left = errors.Is(err, syscall.EPIPE)
		p.sent += int64(n)
		p.report()
		return n, err
	}))
	if err != nil && !left && ctx.Err() == nil {
		p.fail(err)
	}
}

func (p *push) finish(*calls.Request, calls.None) (documents, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.layers) != len(p.image.Layers) {
		return documents{}, errOutOfTurn
	}
	docs, err := p.documents(p.layers)
	if err == nil {
		p.digest = digestOf(docs.Manifest)
	}
	return docs, err
}
