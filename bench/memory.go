package bench

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
)

// fewCopies is how many guests share a boot cache while each VMM's memory is read.
const fewCopies = 10

func measureMemory(s *session) error {
	engine, err := s.open(false, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	// One alone comes first, so that no page of the VMM's program counts as shared.
	spec := s.spec(guestMiB)
	spec.Cold = true
	err = s.sample(trial{"memory/vmm-private", "MiB", func(m *sample) error {
		box, err := engine.Create(s.ctx, spec)
		if err != nil {
			return err
		}
		defer box.Close()
		if _, err := greet(s.ctx, sandbox{box}, echo); err != nil {
			return err
		}
		smaps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", box.Info().PID))
		if err == nil {
			m.value, err = privateMiB(string(smaps), uint64(spec.Memory))
		}
		return err
	}})
	if err != nil {
		return err
	}
	if _, err := s.crowd("memory", engine, fewCopies); err != nil {
		return err
	}
	for _, vmm := range s.vmms {
		saved, err := s.peerSnapshot(vmm, peer.Shape{})
		if err != nil {
			return err
		}
		err = s.weigh("memory", vmm.Name(), fewCopies, func() (int, error) {
			g, err := s.startPeer(vmm, peer.Shape{From: saved})
			if err != nil {
				return 0, err
			}
			return g.PID(), nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// measureDensity times creates on an empty host, and then on a crowded one.
func measureDensity(s *session) error {
	ready, bare, err := s.engines()
	if err != nil {
		return err
	}
	creates := func(alive int) error {
		return s.sample(s.create(fmt.Sprint("density/create/spare/alive=", alive), ready, s.spec(guestMiB), echo),
			s.create(fmt.Sprint("density/create/alive=", alive), bare, s.spec(guestMiB), echo))
	}
	if err := creates(0); err != nil {
		return err
	}
	boxes, err := s.crowd("density", bare, s.options.Crowd)
	if err != nil {
		return err
	}
	if err := s.idleLoad(boxes); err != nil {
		return err
	}
	return errors.Join(creates(len(boxes)), s.closeAll(boxes))
}

// idleLoad reports how much of one CPU a crowd takes. A guest that has hung shows here.
func (s *session) idleLoad(boxes []*bulkhead.Sandbox) error {
	if s.options.Config.NoCgroups {
		s.report.note("A crowd's CPU was not measured, since cgroups count it.")
		return nil
	}
	var used [2]time.Duration
	began := time.Now()
	for i := range used {
		s.rest(time.Duration(i) * 4 * time.Second)
		for _, box := range boxes {
			usage, err := box.Usage()
			if err != nil {
				return err
			}
			used[i] += usage.CPU
		}
	}
	load := 100 * float64(used[1]-used[0]) / float64(time.Since(began))
	s.report.add(single(fmt.Sprint("density/host/cpu/alive=", len(boxes)), "percent", load))
	if load > 20 {
		s.report.note("The crowd was not idle, so the creates among it had to compete for a CPU.")
	}
	return nil
}

func (s *session) crowd(group string, engine *bulkhead.Engine, n int) (boxes []*bulkhead.Sandbox, err error) {
	if err := engine.Warm(s.ctx, s.spec(guestMiB)); err != nil {
		return nil, err
	}
	err = s.weigh(group, "bulkhead", n, func() (int, error) {
		box, err := s.usedCopy(engine)
		if err != nil {
			return 0, err
		}
		boxes = append(boxes, box)
		return box.Info().PID, nil
	})
	return boxes, err
}

// weigh starts n copies, and reports each one's PSS and what the host lost for each.
// Only the second takes in the kernel's part: KVM, page tables, cgroups and namespaces.
func (s *session) weigh(group, vmm string, n int, start func() (pid int, err error)) error {
	before, err := s.availableKiB()
	pids := make([]int, n)
	for i := 0; i < n && err == nil; i++ {
		pids[i], err = start()
	}
	if err != nil {
		return err
	}
	s.rest(6 * time.Second) // until a guest has done what Linux puts off at boot
	after, err := s.availableKiB()
	if err != nil {
		return err
	}
	suffix := fmt.Sprintf("/vmm=%s/copies=%d", vmm, n)
	pss := Result{Series: Series{Name: group + "/pss" + suffix}, Unit: "MiB"}
	for _, pid := range pids {
		kib, err := readNumber(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "\nPss:")
		if err != nil {
			return err
		}
		pss.Samples = append(pss.Samples, float64(kib)/1024)
		s.alive()
	}
	if s.report.find(pss.Name).Samples == nil {
		s.report.add(pss, single(group+"/host"+suffix, "MiB", (float64(before)-float64(after))/1024/float64(n)))
	}
	return nil
}

// availableKiB counts the free pages that each CPU keeps, which MemAvailable leaves out.
func (s *session) availableKiB() (uint64, error) {
	s.rest(200 * time.Millisecond) // for the kernel to free what has ended
	available, err := readNumber("/proc/meminfo", "MemAvailable:")
	zones, zonesErr := os.ReadFile("/proc/zoneinfo")
	for line := range strings.Lines(string(zones)) {
		if count, ok := strings.CutPrefix(strings.TrimSpace(line), "count:"); ok {
			pages, _ := strconv.ParseUint(strings.TrimSpace(count), 10, 64)
			available += pages * uint64(os.Getpagesize()) >> 10
		}
	}
	return available, errors.Join(err, zonesErr)
}

// privateMiB adds up a VMM's written pages, outside guest memory. It finds that as the
// mappings with no swap reserved, of which the Go runtime has only a droppable one.
func privateMiB(smaps string, guestSize uint64) (private float64, err error) {
	var size, dirty, guest uint64
	for line := range strings.Lines(smaps) {
		fields := append(strings.Fields(line), "", "")
		kib, _ := strconv.ParseUint(fields[1], 10, 64)
		switch fields[0] {
		case "Size:":
			size = kib << 10
		case "Anonymous:":
			dirty = kib
		case "VmFlags:":
			if slices.Contains(fields, "nr") && !slices.Contains(fields, "dp") {
				guest += size
			} else {
				private += float64(dirty) / 1024
			}
		}
	}
	if guest != guestSize {
		return 0, fmt.Errorf("found %d bytes of guest memory in the VMM, not %d", guest, guestSize)
	}
	return private, nil
}
