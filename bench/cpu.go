package bench

import (
	"context"

	"github.com/bulkhead-vm/bulkhead/bench/internal/work"
)

// measureCPU runs the same code in this process and in each guest.
func measureCPU(s *session) error {
	all, err := s.contenders()
	if err != nil {
		return err
	}
	const steps, span = 8, 32
	timed := func(name string, f func() error) trial {
		return trial{name, "ms", func(m *sample) error { return m.time("", func(context.Context) error { return f() }) }}
	}
	var host work.Worker
	s.cleanup.Close(&host)
	compute := []trial{timed("cpu/compute/vmm=none", func() error { return host.Compute(steps, "") })}
	walk := []trial{timed("cpu/walk/vmm=none", func() error { return host.Walk(span, "") })}
	for _, c := range all {
		w := s.startWorker(c)
		compute = append(compute, timed("cpu/compute/vmm="+c.name, w.task("compute", steps, "")))
		walk = append(walk, timed("cpu/walk/vmm="+c.name, w.task("walk", span, "")))
	}
	return s.sample(append(compute, walk...)...)
}
