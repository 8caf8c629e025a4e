package templates

import (
	"bytes"
	"encoding/json"
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
)

// In a fleet, records are in its catalog. A build's log is on the worker that runs it, until it ends.

// maxSharedLog keeps a log within what the remote store takes as one record.
const maxSharedLog = 4 << 20

// othersSnapshot is the age from which a snapshot for another platform gives way to a new one.
const othersSnapshot = 7 * 24 * time.Hour

// Fleet is what a worker's catalog needs to know.
type Fleet struct {
	Worker string
	// Exists says whether a worker may still be running a build.
	Exists func(worker string) bool
}

// readShared returns a record's text, or nil. With recent it may be as old as the settling time.
func (c *Catalog) readShared(name Name, recent bool) (*remote.Item, error) {
	if recent {
		return c.Engine.Catalog().Get(c.Engine.Lifetime(), remote.Templates, name.String())
	}
	return c.Engine.Catalog().Latest(c.Engine.Lifetime(), remote.Templates, name.String())
}

// writeShared returns [remote.ErrChanged] if another worker has written since r was read.
func (c *Catalog) writeShared(r *Record, remove bool) (err error) {
	var value any = r
	if remove {
		value = nil
	}
	if err := c.Engine.Catalog().Put(c.Engine.Lifetime(), r.shared, value); err != nil {
		return err
	}
	r.shared = r.shared.Next()
	return nil
}

func (c *Catalog) sharedNames() (names []Name, sizes map[string]int64, err error) {
	items, err := c.Engine.Catalog().List(c.Engine.Lifetime(), remote.Templates)
	sizes = map[string]int64{}
	for _, item := range items {
		name := splitName(item.Name)
		names = append(names, name)
		sizes[name.Owner] += int64(len(item.Value))
	}
	return names, sizes, err
}

// Elsewhere returns the worker that is running a build, if that is another.
func (c *Catalog) Elsewhere(b *Build) string {
	if c.Fleet == nil || b.Status != Building || b.Worker == c.Fleet.Worker {
		return ""
	}
	return b.Worker
}

// shareLog comes before a build is recorded as ended. If it fails, other workers show an empty log.
func (j *Job) shareLog() {
	c := j.catalog
	if c.Fleet == nil {
		return
	}
	done := c.store().User().Act()
	text, err := os.ReadFile(c.logPath(j.name, j.Build.ID))
	done()
	if err == nil {
		text = text[:bytes.LastIndexByte(text[:min(len(text), maxSharedLog)], '\n')+1]
		err = c.putLog(j.Build.ID, text)
	}
	if err != nil {
		c.Engine.Logger().Warn("could not share a build's log", "template", j.name.String(), "error", err)
	}
}

// putLog with nil removes it.
func (c *Catalog) putLog(id string, text any) error {
	return c.Engine.Catalog().Update(c.Engine.Lifetime(), remote.BuildLogs, id, func(json.RawMessage) (any, error) { return text, nil })
}

func (c *Catalog) sharedLog(id string) (text []byte, err error) {
	item, err := c.Engine.Catalog().Latest(c.Engine.Lifetime(), remote.BuildLogs, id)
	if err != nil || item.Value == nil {
		return nil, err
	}
	err = json.Unmarshal(item.Value, &text)
	return text, err
}
