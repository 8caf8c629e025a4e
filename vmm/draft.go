package vmm

import (
	"fmt"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

const (
	// littleLeft is as much as a pause should have to write.
	littleLeft = 256 << 10
	// maxSlowRounds is how many rounds may fail to halve what is left, before the pause takes it all.
	maxSlowRounds = 4
	// A guest that writes faster than it is copied is stopped for holdTime, and let run for runTime, in turn.
	holdTime, runTime = 8 * time.Millisecond, time.Millisecond
	// maxWrite keeps a hold from running over.
	maxWrite = 256 << 10
	// draftMappings leaves room for the last round's extents, so that the pause need fill no gaps.
	draftMappings = layer.MaxMappings * 3 / 4
	// Under the first layer all is zero, so a gap in it is only a hole, and
	// costs less than another mapping would.
	firstLayerGap = 256 << 10
)

// Draft is a layer in the making: what has changed in a machine's memory since it was made, or
// since its last layer. Its methods take out, the same file each time and empty at first, and
// pagemap, which is this process's /proc/self/pagemap. A machine has one draft at a time.
type Draft struct {
	machine *Machine
	logging bool
	extents []layer.Extent // what the layer covers
	stored  pageSet        // the pages of those that are not holes in the file
}

// NewDraft starts a layer. Call Copy unless the machine is paused, then Finish and Rebase, and
// in any case Close. A draft that fails, or is given up, leaves the machine as it was.
func (m *Machine) NewDraft() *Draft {
	return &Draft{machine: m, stored: newPageSet(m.memory.size())}
}

// Copy writes the changed pages while the guest runs, and then those that have changed again,
// until few are left. It slows a guest that would otherwise stay ahead.
func (d *Draft) Copy(out, pagemap int) error {
	m := d.machine
	// The log starts first, so that no write falls between it and the scan.
	if err := m.startLog(); err != nil {
		return err
	}
	d.logging = true
	changed, err := m.memory.changed(pagemap)
	if err != nil {
		return err
	}

	brake := &brake{machine: m}
	defer brake.release()
	for slowRounds := 0; ; {
		if err := d.add(out, changed, draftMappings, brake); err != nil {
			return err
		}
		last := layer.Total(changed)
		if last <= littleLeft || slowRounds == maxSlowRounds {
			return nil
		}
		if changed, err = m.takeLog(); err != nil {
			return err
		}
		if layer.Total(changed) > max(last/2, littleLeft) {
			slowRounds++
			brake.on = true
		}
	}
}

// Finish completes the layer of a paused machine.
func (d *Draft) Finish(out, pagemap int) (err error) {
	m := d.machine
	if err := m.checkPaused(); err != nil {
		return err
	}
	var changed []layer.Extent
	if d.logging {
		changed, err = m.takeLog()
	} else {
		changed, err = m.memory.changed(pagemap)
	}
	if err != nil {
		return err
	}
	if err := d.add(out, changed, layer.MaxMappings, &brake{}); err != nil {
		return err
	}
	return layer.WriteTable(out, m.memory.size(), d.extents)
}

// Close stops the log of writes. That takes KVM a while, so do it outside the pause.
func (d *Draft) Close() error {
	if !d.logging {
		return nil
	}
	d.logging = false
	return d.machine.stopLog()
}

// add takes changed into the layer, which then has at most limit extents.
func (d *Draft) add(out int, changed []layer.Extent, limit int, brake *brake) error {
	m := d.machine.memory
	var gap int64
	if m.layered == nil {
		gap = firstLayerGap
	}
	before := d.extents
	d.extents = layer.Coalesce(layer.Union(before, changed), gap, limit)
	// A gap that has been filled hides the layers below, so it needs their content.
	hidden := layer.Intersect(layer.Subtract(d.extents, before), m.layered)

	for _, e := range layer.Union(changed, hidden) {
		for at := e.Start; at < e.End; at += maxWrite {
			brake.apply()
			if err := d.write(out, at, min(at+maxWrite, e.End)); err != nil {
				return fmt.Errorf("write guest memory: %w", err)
			}
		}
	}
	return nil
}

// write leaves pages of zeros as holes, if that is what they are in the file.
func (d *Draft) write(out int, start, end int64) error {
	data := d.machine.memory.data
	for at := start; at <= end; at += pageSize {
		if at < end && (d.stored.has(at) || !layer.IsZero(data[at:at+pageSize])) {
			d.stored.add(at)
			continue
		}
		if start < at {
			if err := iov.All([][]byte{data[start:at]}).WriteAt(out, start); err != nil {
				return err
			}
		}
		start = at + pageSize
	}
	return nil
}

// brake gives a guest's vCPUs only short turns, once it is on.
type brake struct {
	machine *Machine
	on      bool
	since   time.Time // zero unless it holds them
}

func (b *brake) apply() {
	if !b.since.IsZero() && time.Since(b.since) > holdTime {
		b.release()
		time.Sleep(runTime)
	}
	if b.on && b.since.IsZero() && !b.machine.isPaused() {
		b.machine.pauseVCPUs()
		b.since = time.Now()
	}
}

func (b *brake) release() {
	if !b.since.IsZero() {
		b.machine.resumeVCPUs()
		b.since = time.Time{}
	}
}
