package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
)

// copies is how many sandboxes share a template while their memory is read.
const copies = 50

func measureMemory(s *session) error {
	engine, err := s.open(false, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	// One alone comes first, so that no page of the VMM's program counts as shared.
	spec := s.spec(128)
	spec.Cold = true
	err = s.sample(trial{"memory/vmm-private", "MiB", func() (float64, error) {
		box, err := engine.Create(s.ctx, spec)
		if err != nil {
			return 0, err
		}
		defer box.Close()
		if _, err := s.echo(box); err != nil {
			return 0, err
		}
		use, err := readMemory(box.Info().PID, spec.Memory)
		return use.private, err
	}})
	if err != nil {
		return err
	}

	spec.Cold = false
	var boxes []*bulkhead.Sandbox
	for range copies {
		box, err := engine.Create(s.ctx, spec)
		if err == nil {
			_, err = s.echo(box)
		}
		if err != nil {
			return err
		}
		boxes = append(boxes, box)
	}
	for _, box := range boxes {
		use, err := readMemory(box.Info().PID, spec.Memory)
		if err != nil {
			return err
		}
		s.report.add(fmt.Sprintf("memory/idle-copy-pss/copies=%d", copies), "MiB", use.pss)
	}
	return nil
}

// memoryUse is in MiB.
type memoryUse struct {
	pss     float64 // of the whole process
	private float64 // written pages, outside guest memory
}

func readMemory(pid int, guestSize int64) (memoryUse, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	if err != nil {
		return memoryUse{}, err
	}
	return parseSmaps(string(text), uint64(guestSize))
}

// parseSmaps finds guest memory as the mappings with no swap reserved, of which the
// Go runtime has only a droppable one.
func parseSmaps(text string, guestSize uint64) (use memoryUse, err error) {
	var size, dirty, guest uint64
	for line := range strings.Lines(text) {
		fields := append(strings.Fields(line), "", "")
		kib, _ := strconv.ParseUint(fields[1], 10, 64)
		switch fields[0] {
		case "Size:":
			size = kib << 10
		case "Pss:":
			use.pss += float64(kib) / 1024
		case "Anonymous:":
			dirty = kib
		case "VmFlags:":
			if slices.Contains(fields, "nr") && !slices.Contains(fields, "dp") {
				guest += size
			} else {
				use.private += float64(dirty) / 1024
			}
		}
	}
	if guest != guestSize {
		return use, fmt.Errorf("found %d bytes of guest memory in the VMM, not %d", guest, guestSize)
	}
	return use, nil
}
