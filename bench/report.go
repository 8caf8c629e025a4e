package bench

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/sys/unix"
)

// Report is what a run measured, and on what.
type Report struct {
	Date    time.Time `json:"date"`
	Clock   string    `json:"clock"`
	CPU     string    `json:"cpu"`
	CPUs    int       `json:"cpus"`
	Kernel  string    `json:"kernel"`
	Cgroups bool      `json:"cgroups"`
	// StateInMemory says whether the state folder was on a tmpfs.
	StateInMemory bool     `json:"state_in_memory"`
	Results       []Result `json:"results"`
	// Notes says what could not be measured.
	Notes []string `json:"notes,omitempty"`
}

// Result is the samples of one figure, in the order that they were taken.
type Result struct {
	Name    string    `json:"name"`
	Unit    string    `json:"unit"`
	Samples []float64 `json:"samples"`
}

func newReport(o *Options) *Report {
	r := &Report{Date: time.Now().UTC(), Clock: cmp.Or(o.Clock, "wall clock"), CPU: "unknown", CPUs: runtime.NumCPU(), Cgroups: !o.Config.NoCgroups}
	var system unix.Utsname
	if unix.Uname(&system) == nil {
		r.Kernel = unix.ByteSliceToString(system.Release[:])
	}
	var state unix.Statfs_t
	r.StateInMemory = unix.Statfs(o.Config.StateDir, &state) == nil && state.Type == unix.TMPFS_MAGIC
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	if _, rest, ok := strings.Cut(string(cpuinfo), "model name\t: "); ok {
		r.CPU, _, _ = strings.Cut(rest, "\n")
	}
	return r
}

func (r *Report) add(name, unit string, sample float64) {
	i := slices.IndexFunc(r.Results, func(r Result) bool { return r.Name == name })
	if i < 0 {
		i, r.Results = len(r.Results), append(r.Results, Result{Name: name, Unit: unit})
	}
	r.Results[i].Samples = append(r.Results[i].Samples, sample)
}

// Percentile returns the least sample that p percent of them do not exceed.
func (r Result) Percentile(p float64) float64 {
	if len(r.Samples) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(r.Samples))
	return sorted[min(max(int(math.Ceil(p*float64(len(sorted))/100)), 1), len(sorted))-1]
}

// WriteTable writes the report for people.
func (r *Report) WriteTable(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	fmt.Fprintf(table, "Clock: %s\nHost: %d x %s, Linux %s\nState in memory: %t. Cgroups: %t.\n\n", r.Clock, r.CPUs, r.CPU, r.Kernel, r.StateInMemory, r.Cgroups)
	fmt.Fprintln(table, "NAME\tP50\tP90\tP99\tUNIT\tSAMPLES")
	for _, x := range r.Results {
		fmt.Fprintf(table, "%s\t%.2f\t%.2f\t%.2f\t%s\t%d\n", x.Name, x.Percentile(50), x.Percentile(90), x.Percentile(99), x.Unit, len(x.Samples))
	}
	for _, note := range r.Notes {
		fmt.Fprintln(table, note)
	}
	return table.Flush()
}

// WriteBenchstat writes every sample in Go's benchmark format.
func (r *Report) WriteBenchstat(w io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "clock: %s\ncpu: %s\nkernel: %s\n", r.Clock, r.CPU, r.Kernel)
	for _, x := range r.Results {
		unit, scale := x.Unit, 1.0
		if unit == "ms" {
			unit, scale = "ns/op", 1e6
		}
		for _, sample := range x.Samples {
			fmt.Fprintf(&b, "Benchmark%s%s 1 %.3f %s\n", strings.ToUpper(x.Name[:1]), x.Name[1:], sample*scale, unit)
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}
