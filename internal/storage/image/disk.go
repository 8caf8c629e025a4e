package image

import (
	"context"
	"os"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// readDisk reads the disk that the job's first count layers make.
func (c *conversion) readDisk(ctx context.Context, count int) (*erofs.Reader, error) {
	for i := len(c.stacks); i < count; i++ {
		length, files, err := openLayer.Exchange(ctx, c.store, i, 1)
		if err != nil {
			return nil, err
		}
		c.files = append(c.files, files[0])
		stack := layer.NewStack(int(files[0].Fd()), length)
		if i > 0 {
			if stack, err = c.stacks[i-1].With(int(files[0].Fd()), length); err != nil {
				return nil, err
			}
		}
		c.stacks = append(c.stacks, stack)
	}
	return erofs.NewReader(c.stacks[count-1], c.stacks[count-1].Size)
}

// startTree returns the tree of the job's first below layers, and the new file that its changes go to.
func (c *conversion) startTree(ctx context.Context, below int) (t *tree, f *os.File, err error) {
	var under *erofs.Reader
	if below > 0 {
		if under, err = c.readDisk(ctx, below); err != nil {
			return nil, nil, err
		}
	}
	_, files, err := createDisk.Exchange(ctx, c.store, calls.None{}, 1)
	if err != nil {
		return nil, nil, err
	}
	f = files[0]
	if under == nil {
		return newTree(erofs.NewWriter(f), &c.budget), f, nil
	}
	t = &tree{budget: &c.budget}
	if t.disk, t.root, err = erofs.NewDeltaWriter(f, under); err != nil {
		f.Close()
		return nil, nil, err
	}
	return t, f, nil
}

// makeLayer adds to the job's below layers one that holds what fill does to their tree.
func (c *conversion) makeLayer(ctx context.Context, below int, fill func(*tree) (layerID, error)) error {
	t, f, err := c.startTree(ctx, below)
	if err != nil {
		return err
	}
	defer f.Close()
	before := c.budget.used()
	id, err := fill(t)
	if failure := t.disk.Err(); failure != nil {
		return failure
	}
	if err != nil {
		return err
	}
	return c.keep(ctx, t, f, newLayer{id, c.budget.used().minus(before)})
}

func (c *conversion) keep(ctx context.Context, t *tree, f *os.File, made newLayer) error {
	if err := t.disk.Finish(t.root); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	_, err := keepLayer.Call(ctx, c.store, made)
	return err
}
