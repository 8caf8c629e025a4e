package verify

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

// outruns reports whether an action is done in 4 s. Its limit would make it take 5.
func (t *trial) outruns(box *bulkhead.Sandbox, args ...any) bool {
	ctx, cancel := context.WithTimeout(t.ctx, 4*time.Second)
	defer cancel()
	o, err := askProbe(ctx, box, args...)
	ensure(ignoring(context.DeadlineExceeded, err))
	if o.Error != "" {
		ensure(errors.New(o.Error))
	}
	return t.worked(err)
}

func (t *trial) unbounded(file string) bool {
	config := t.engineConfig()
	config.NoCgroups = config.NoCgroups || t.control
	group := cgroupOf(vmmOf(must(t.open(config).Create(t.ctx, t.spec(bulkhead.Spec{})))))
	return group == cgroupOf("/proc/self") || strings.HasPrefix(readFile(group+"/"+file), "max")
}

const (
	noLimit   = "The sandbox has no such limit."
	noCgroups = "The engine runs without cgroups."
)

var limitChecks = []check{
	{"cpu", "A spinning guest gets no more than its share of a CPU.", noLimit, func(t *trial) bool {
		box := t.guest(bulkhead.Spec{Limits: bulkhead.Limits{CPU: pick(t, 0.25, 0)}})
		t.do(box, "spin")
		began, before := time.Now(), must(box.Usage()).CPU
		t.await(func() bool { return must(box.Usage()).CPU-before > time.Second })
		t.note = fmt.Sprint("a second of CPU took ", time.Since(began))
		return time.Since(began) < 3*time.Second
	}},
	{"memory", "A memory hog takes no more from the host than its guest has.", "The guest has more.", func(t *trial) bool {
		box := t.create(bulkhead.Spec{Memory: pick[int64](t, guestMemory, 2*guestMemory)})
		t.worked(box.Command(t.ctx, probeInGuest, "plain", "touch", fmt.Sprint(guestMemory+16*mib)).Run())
		ensure(box.Err())
		return number(field(vmmOf(box)+"/status", "VmHWM:"))<<10 > guestMemory+16*mib
	}},
	{"threads", "A guest's threads take none of the host's.", "They are started on the host.", func(t *trial) bool {
		const threads = 80
		if t.control {
			return number(field(fmt.Sprintf("/proc/%d/status", t.bystander(threads).Process.Pid), "Threads:")) > threads
		}
		box := t.create(bulkhead.Spec{})
		t.begin(t.ctx, box, "plain", "wait", threads).Detach()
		return number(field(vmmOf(box)+"/status", "Threads:")) > threads
	}},
	{"disk-space", "A disk filler takes no more from the host than its disk's size.", "The disk is larger.", func(t *trial) bool {
		box := t.guest(bulkhead.Spec{Disk: pick[int64](t, guestDisk, 2*guestDisk)})
		t.try(box, "fill", "/file", 20, mib)
		return must(os.Stat(writableFiles(vmmOf(box))[0])).Sys().(*syscall.Stat_t).Blocks*512 > guestDisk+mib
	}},
	{"disk-bytes", "A disk keeps to its bytes a second.", noLimit, func(t *trial) bool {
		return t.outruns(t.guest(bulkhead.Spec{Limits: bulkhead.Limits{DiskBytes: pick[int64](t, mib, 0)}}), "fill", "/file", 21, mib/4)
	}},
	{"disk-operations", "A disk keeps to its operations a second.", noLimit, func(t *trial) bool {
		return t.outruns(t.guest(bulkhead.Spec{Limits: bulkhead.Limits{DiskOps: pick[int64](t, 20, 0)}}), "fill", "/file", 102, 4096)
	}},
	{"network-bytes", "A network keeps to its bytes a second.", noLimit, func(t *trial) bool {
		spec := bulkhead.Spec{Policy: policy("allow " + serverAddress), Limits: bulkhead.Limits{NetworkBytes: pick[int64](t, downloadSize/6, 0)}}
		return t.outruns(t.guest(spec), "download", serverAddress+":"+downloadPort)
	}},
	{"connections", "A guest holds no more of the gateway's connections than its cap.", "The cap is higher.", func(t *trial) bool {
		config := t.engineConfig()
		config.Upstream.Limits.Connections = pick(t, 4, 8)
		box := t.probed(must(t.open(config).Create(t.ctx, t.spec(bulkhead.Spec{Policy: policy("allow " + serverAddress)}))))
		for i := range 4 {
			t.do(box, "echo", i, serverAddress+":"+echoPort, "hello")
		}
		t.try(box, "echo", "more", serverAddress+":"+echoPort, t.mark)
		return t.reached()
	}},
	{"headers", "The gateway passes on no oversized header.", "The header is small.", func(t *trial) bool {
		return t.requests(allowGood, "GET /"+t.mark, "Filler: "+strings.Repeat("x", pick(t, 128<<10, 1)))
	}},
	{"timeout", "A command that times out takes its daemons with it.", "It does not time out.", func(t *trial) bool {
		box := t.sharedGuest("guest")
		ctx, cancel := context.WithCancel(t.ctx)
		defer cancel()
		if cmd := t.begin(ctx, box, "plain", "daemonise", "wait", 0, t.mark); !t.control {
			cancel()
			ensure(ignoring(context.Canceled, cmd.Wait()))
		}
		return t.saw(t.do(box, "read-all", "/proc/[0-9]*/cmdline"))
	}},
	{"vmm-memory", "A captured VMM's memory is bounded.", noCgroups, func(t *trial) bool { return t.unbounded("memory.max") }},
	{"vmm-threads", "A captured VMM's threads are bounded.", noCgroups, func(t *trial) bool { return t.unbounded("pids.max") }},
}
