package image

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

// A diff ID or a blob's digest is no secret, so naming a stored layer must not be enough to get
// it. An image gets one by sending all its bytes. It is spared that only by a registry which has
// sent that very blob before, and says now that this image's repository has it: whoever pulls
// could then download it anyway.

// maxQuestions bounds how many blobs a registry is asked about at once.
const maxQuestions = 8

// voucher is a source that can spare a download.
type voucher interface {
	// origin names the host that serves the blobs.
	origin() string
	// hasBlob reports whether the host would serve a blob to this pull.
	hasBlob(ctx context.Context, d descriptor) bool
}

// planRun is the carrying out of a plan.
type planRun struct {
	*conversion
	*plan
	progress Progress
	// unproven lists the plan's layers that were taken from the store on an origin's word.
	unproven []int
}

// run gives the job p's layers, and makes those that the store lacks.
func (c *conversion) run(ctx context.Context, p *plan) (Info, error) {
	r := &planRun{conversion: c, plan: p, progress: Progress{Layers: len(p.layers)}}
	for _, layer := range p.layers {
		r.progress.Total += min(layer.Size, math.MaxInt64/(2*maxPlannedLayers))
	}
	if err := c.budget.checkSize(r.progress.Total); err != nil {
		return Info{}, err
	}
	// An image of no layers has a disk too, and the last disk takes all that are left.
	disks := min(max(len(p.layers), 1), MaxLayers)
	for first := range disks {
		end := first + 1
		if end == disks {
			end = len(p.layers)
		}
		if err := r.obtain(ctx, first, end); err != nil {
			return Info{}, err
		}
	}
	return Info{Digest: p.digest, Author: p.author, Config: p.config, History: p.history}, r.prove(ctx)
}

// obtain adds the disk of the layers from first up to end.
func (r *planRun) obtain(ctx context.Context, first, end int) error {
	id := layerID{Kind: ociLayer, DiffIDs: r.diffIDs[first:end], Origin: r.originOf(first, end)}
	found, err := findLayer.Call(ctx, r.store, id)
	if err != nil {
		return err
	}
	if found.Vouched {
		for i := first; i < end; i++ {
			r.unproven = append(r.unproven, i)
		}
		r.budget.add(found.Usage)
		return nil
	}
	// What a layer is refused for could tell something of the files under it.
	if err := r.prove(ctx); err != nil {
		return err
	}
	if !found.Stored {
		return r.makeLayer(ctx, first, func(t *tree) (layerID, error) { return id, r.readLayers(ctx, t, first, end) })
	}
	if err := r.readLayers(ctx, nil, first, end); err != nil {
		return err
	}
	r.budget.add(found.Usage)
	if _, err := vouchForLayer.Call(ctx, r.store, id.Origin); err != nil {
		return err
	}
	return r.budget.check()
}

func (r *planRun) originOf(first, end int) string {
	if r.voucher == nil {
		return ""
	}
	parts := []string{r.voucher.origin()}
	for _, d := range r.layers[first:end] {
		parts = append(parts, fmt.Sprint(d.Digest, " ", d.Size))
	}
	return hashID(strings.Join(parts, " "))
}

// prove asks the registry about each unproven layer, and reads those that it does not confirm.
func (r *planRun) prove(ctx context.Context) error {
	confirmed := make([]bool, len(r.unproven))
	var questions errgroup.Group
	questions.SetLimit(maxQuestions)
	for n, i := range r.unproven {
		questions.Go(func() error {
			confirmed[n] = r.voucher.hasBlob(ctx, r.layers[i])
			return nil
		})
	}
	_ = questions.Wait() // none fails
	for n, i := range r.unproven {
		if !confirmed[n] {
			if err := r.readLayers(ctx, nil, i, i+1); err != nil {
				return err
			}
			continue
		}
		r.budget.packed += r.layers[i].Size
		r.progress.Layer = i + 1
		r.progress.Done += r.layers[i].Size
	}
	if slices.Contains(confirmed, true) {
		r.report(ctx, r.progress)
	}
	r.unproven = nil
	return r.budget.check()
}

// readLayers checks layers against their digests, and applies them to t unless that is nil.
func (r *planRun) readLayers(ctx context.Context, t *tree, first, end int) error {
	for i := first; i < end; i++ {
		r.progress.Layer = i + 1
		r.report(ctx, r.progress)
		err := r.readLayer(ctx, r.plan, i, &r.progress, func(blob io.Reader) (string, error) {
			if t != nil {
				return unpack(ctx, t, blob, ociLayer)
			}
			return digestTar(blob, func(stream io.Reader) error {
				_, err := io.Copy(io.Discard, r.budget.meter(ctx, stream, new(int64)))
				return err
			})
		})
		if err != nil {
			return fmt.Errorf("layer %d of %d: %w", i+1, len(r.layers), err)
		}
	}
	return nil
}
