package bench

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// lines describes the machine as keys and values.
func (m Machine) lines() []string {
	return []string{
		"clock: " + m.Clock,
		"cpu: " + m.CPU,
		fmt.Sprintf("host: CPUs %d, memory %d GiB, Linux %s, transparent huge pages %s", m.CPUs, m.MemoryGiB, m.Kernel, m.HugePages),
		fmt.Sprintf("setup: cgroups %t, state in memory %t", m.Cgroups, m.StateInMemory),
	}
}

func (r *Report) heading() []string {
	lines := r.Machine.lines()
	for _, name := range slices.Sorted(maps.Keys(r.Peers)) {
		lines = append(lines, name+": "+r.Peers[name])
	}
	return printable(lines)
}

func printable(lines []string) (safe []string) {
	for _, line := range lines {
		safe = append(safe, protocol.Printable(line))
	}
	return safe
}

// figure writes a number to about three places.
func figure(x float64) string {
	switch {
	case x >= 99.95:
		return fmt.Sprintf("%.0f", x)
	case x >= 9.995:
		return fmt.Sprintf("%.1f", x)
	}
	return fmt.Sprintf("%.2f", x)
}

var columns = append([]string{"name", "p50", "p90", "p99", "unit", "samples"}, counterNames...)

// cells fills the columns. A count is a median.
func (x Result) cells() []string {
	row := []string{x.Name, figure(x.Percentile(50)), figure(x.Percentile(90)), figure(x.Percentile(99)), x.Unit, fmt.Sprint(len(x.Samples))}
	for _, name := range counterNames {
		cell := "-"
		if i := slices.IndexFunc(x.Counts, func(s Series) bool { return s.Name == name }); i >= 0 {
			cell = fmt.Sprintf("%.0f", x.Counts[i].Percentile(50))
		}
		row = append(row, cell)
	}
	return row
}

func (x Result) breakdown() string {
	var parts []string
	for _, p := range x.Phases {
		parts = append(parts, p.Name+" "+figure(p.Percentile(50)))
	}
	return strings.Join(parts, ", ")
}

// WriteTable writes the report for people.
func (r *Report) WriteTable(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s\n\n%s\n", strings.Join(r.heading(), "\n"), strings.ToUpper(strings.Join(columns, "\t")))
	for _, x := range r.Results {
		fmt.Fprintln(table, strings.Join(x.cells(), "\t"))
	}
	title := "\nNAME\tPHASES (MEDIANS, MS)\n"
	for _, x := range r.Results {
		if x.Phases != nil {
			fmt.Fprintf(table, "%s%s\t%s\n", title, x.Name, x.breakdown())
			title = ""
		}
	}
	if r.Notes != nil {
		fmt.Fprintf(table, "\n%s\n", strings.Join(printable(r.Notes), "\n"))
	}
	return table.Flush()
}

// WriteBenchstat writes every sample in Go's benchmark format.
func (r *Report) WriteBenchstat(w io.Writer) error {
	var b strings.Builder
	fmt.Fprintln(&b, strings.Join(r.heading(), "\n"))
	for _, x := range r.Results {
		unit, scale := x.Unit, 1.0
		if unit == "ms" {
			unit, scale = "ns/op", 1e6
		}
		for i, sample := range x.Samples {
			fmt.Fprintf(&b, "Benchmark%s%s 1 %.3f %s", strings.ToUpper(x.Name[:1]), x.Name[1:], sample*scale, unit)
			add := func(all []Series, scale float64, suffix string) {
				for _, s := range all {
					if i < len(s.Samples) {
						fmt.Fprintf(&b, " %.0f %s%s", s.Samples[i]*scale, s.Name, suffix)
					}
				}
			}
			add(x.Phases, 1e6, "-ns/op")
			add(x.Counts, 1, "/op")
			b.WriteByte('\n')
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}
