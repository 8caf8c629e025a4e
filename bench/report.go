package bench

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	reportVersion = 1
	maxReport     = 64 << 20
)

// Report is what a run measured, and on what.
type Report struct {
	// Version is that of this format.
	Version int       `json:"version"`
	Date    time.Time `json:"date"`
	Machine Machine   `json:"machine"`
	// Peers holds what each other VMM says of its version.
	Peers   map[string]string `json:"peers,omitempty"`
	Results []Result          `json:"results"`
	// Notes says what could not be measured, and what failed.
	Notes []string `json:"notes,omitempty"`
}

// Machine is a host, and how Bulkhead was set up on it.
type Machine struct {
	Clock     string `json:"clock"`
	CPU       string `json:"cpu"`
	CPUs      int    `json:"cpus"`
	MemoryGiB int    `json:"memory_gib"`
	Kernel    string `json:"kernel"`
	// HugePages is the host's setting for transparent ones.
	HugePages string `json:"huge_pages"`
	Cgroups   bool   `json:"cgroups"`
	// StateInMemory says whether the state folder was on a tmpfs.
	StateInMemory bool `json:"state_in_memory"`
}

// Series is the samples of one thing, in the order that they were taken.
type Series struct {
	Name    string    `json:"name"`
	Samples []float64 `json:"samples"`
}

// Result is one figure.
type Result struct {
	Series
	Unit string `json:"unit"`
	// Phases divides a time, in milliseconds.
	Phases []Series `json:"phases,omitempty"`
	// Counts holds the VM exits and the page faults of one operation.
	Counts []Series `json:"counts,omitempty"`
}

func describeMachine(o *Options) Machine {
	m := Machine{Clock: cmp.Or(o.Clock, "wall clock"), CPUs: runtime.NumCPU(), Cgroups: !o.Config.NoCgroups}
	var system unix.Utsname
	if unix.Uname(&system) == nil {
		m.Kernel = unix.ByteSliceToString(system.Release[:])
	}
	var state unix.Statfs_t
	m.StateInMemory = unix.Statfs(o.Config.StateDir, &state) == nil && state.Type == unix.TMPFS_MAGIC
	kib, _ := readNumber("/proc/meminfo", "MemTotal:")
	m.MemoryGiB = int(math.Round(float64(kib) / mib))
	between := func(path, before, after string) string {
		text, _ := os.ReadFile(path)
		_, rest, _ := strings.Cut(string(text), before)
		found, _, _ := strings.Cut(rest, after)
		return cmp.Or(found, "unknown")
	}
	m.CPU = between("/proc/cpuinfo", "model name\t: ", "\n")
	m.HugePages = between("/sys/kernel/mm/transparent_hugepage/enabled", "[", "]")
	return m
}

// Percentile returns the least sample that p percent of them do not exceed.
func (s Series) Percentile(p float64) float64 {
	if len(s.Samples) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s.Samples))
	return sorted[min(max(int(math.Ceil(p*float64(len(sorted))/100)), 1), len(sorted))-1]
}

// indexOf finds a series, and adds it if it is absent.
func indexOf(all *[]Series, name string) int {
	i := slices.IndexFunc(*all, func(s Series) bool { return s.Name == name })
	if i < 0 {
		i, *all = len(*all), append(*all, Series{Name: name})
	}
	return i
}

func pool(into *[]Series, more []Series) {
	for _, s := range more {
		i := indexOf(into, s.Name)
		(*into)[i].Samples = append((*into)[i].Samples, s.Samples...)
	}
}

func (r *Report) index(name string) int {
	return slices.IndexFunc(r.Results, func(x Result) bool { return x.Name == name })
}

// find returns a result with no samples for one that is absent.
func (r *Report) find(name string) Result {
	if i := r.index(name); i >= 0 {
		return r.Results[i]
	}
	return Result{}
}

func (r *Report) add(results ...Result) {
	for _, more := range results {
		i := r.index(more.Name)
		if i < 0 {
			i, r.Results = len(r.Results), append(r.Results, Result{Series: Series{Name: more.Name}, Unit: more.Unit})
		}
		x := &r.Results[i]
		x.Samples = append(x.Samples, more.Samples...)
		pool(&x.Phases, more.Phases)
		pool(&x.Counts, more.Counts)
	}
}

func (r *Report) note(text string) {
	if !slices.Contains(r.Notes, text) {
		r.Notes = append(r.Notes, text)
	}
}

// Pool adds the samples of a report in JSON, of up to 64 MiB. Unless r is empty, the
// two must be of one machine, one clock and the same versions of the peers.
func (r *Report) Pool(from io.Reader) error {
	text, err := io.ReadAll(io.LimitReader(from, maxReport+1))
	if err != nil {
		return err
	}
	if len(text) > maxReport {
		return fmt.Errorf("the report is over %d MiB", maxReport>>20)
	}
	var other Report
	if err := json.Unmarshal(text, &other); err != nil {
		return fmt.Errorf("it is not a report in JSON: %w", err)
	}
	if err := other.check(); err != nil {
		return err
	}
	if r.Version == 0 {
		r.Version, r.Date, r.Machine = other.Version, other.Date, other.Machine
	}
	if err := r.checkLike(&other); err != nil {
		return err
	}
	if r.Peers == nil {
		r.Peers = map[string]string{}
	}
	maps.Copy(r.Peers, other.Peers)
	r.add(other.Results...)
	r.Notes = append(r.Notes, other.Notes...)
	return nil
}

const maxSeries = 1000

var plainName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z][\w/=.-]{0,199}$`) })

func (r *Report) check() error {
	switch {
	case r.Version > reportVersion:
		return fmt.Errorf("the report has format %d, from a later release", r.Version)
	case r.Version < 1 || r.Machine.Clock == "":
		return errors.New("it is not a report: it has no version or no clock")
	case len(r.Results) > maxSeries:
		return fmt.Errorf("the report has over %d results", maxSeries)
	}
	for _, x := range r.Results {
		all := slices.Concat([]Series{x.Series}, x.Phases, x.Counts)
		bad := func(s Series) bool { return !plainName().MatchString(s.Name) || len(s.Samples) == 0 }
		if len(all) > maxSeries || slices.ContainsFunc(all, bad) || !plainName().MatchString(x.Unit) {
			return fmt.Errorf("the result %.100q has a bad name, a bad unit, no samples or too many parts", x.Name)
		}
	}
	return nil
}

func (r *Report) checkLike(other *Report) error {
	if r.Machine != other.Machine {
		return fmt.Errorf("it is of another machine or clock: %q, against %q", other.Machine.lines(), r.Machine.lines())
	}
	for name, version := range other.Peers {
		if ours, ok := r.Peers[name]; ok && ours != version {
			return fmt.Errorf("it measured %.100q, against %.100q", version, ours)
		}
	}
	for _, x := range other.Results {
		if ours := r.find(x.Name); ours.Unit != "" && ours.Unit != x.Unit {
			return fmt.Errorf("it has %s in %s, against %s", x.Name, x.Unit, ours.Unit)
		}
	}
	return nil
}
