package daemon

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// maxSamples is how many of a sandbox's samples are kept.
const maxSamples = 256

// sample is taken on request, so that a sandbox nobody asks about is never woken.
type sample struct {
	Time        time.Time `json:"timestamp"`
	Unix        int64     `json:"timestampUnix"`
	CPUs        int64     `json:"cpuCount"`
	CPUPercent  float64   `json:"cpuUsedPct"`
	MemoryUsed  uint64    `json:"memUsed"`
	MemoryTotal uint64    `json:"memTotal"`
	// MemoryCache is required by the SDKs, and not measured.
	MemoryCache uint64 `json:"memCache"`
	DiskUsed    uint64 `json:"diskUsed"`
	DiskTotal   uint64 `json:"diskTotal"`

	cpu time.Duration
}

func (s *Server) e2bMetrics(c *call, _ *none) ([]sample, error) {
	b, query := c.box, c.r.URL.Query()
	start, badStart := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, badEnd := strconv.ParseInt(cmp.Or(query.Get("end"), strconv.Itoa(math.MaxInt64)), 10, 64)
	if badStart != nil || badEnd != nil {
		return nil, invalid("start and end are in Unix seconds")
	}
	if err := b.exists(); err != nil {
		return nil, err
	}
	if b.State() == api.Running {
		guest, err := b.library.GuestUsage(c.ctx)
		if err != nil {
			return nil, err
		}
		host, _ := b.Usage() // there is none without cgroups
		b.addSample(guest, host.CPU)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(append([]sample{}, b.samples...), func(s sample) bool { return s.Unix < start || s.Unix > end }), nil
}

// addSample gives the processor's use since the last sample.
func (b *sandbox) addSample(guest api.GuestUsage, cpu time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, last := time.Now().UTC(), sample{Time: b.created}
	if n := len(b.samples); n > 0 {
		last = b.samples[n-1]
	}
	if cpu < last.cpu {
		last.cpu = 0 // the count starts again at a resume
	}
	share := float64(cpu-last.cpu) / float64(max(now.Sub(last.Time), 1)) / float64(b.load.cpus)
	b.samples = append(b.samples[max(len(b.samples)+1-maxSamples, 0):], sample{
		Time: now, Unix: now.Unix(), CPUs: b.load.cpus, CPUPercent: min(100*share, 100), cpu: cpu,
		MemoryUsed: guest.MemoryUsed, MemoryTotal: guest.MemoryTotal, DiskUsed: guest.DiskUsed, DiskTotal: guest.DiskTotal,
	})
}
