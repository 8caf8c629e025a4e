package bench

import (
	_ "embed"
	"html/template"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
)

//go:embed report.html
var pageText string

var page = sync.OnceValue(func() *template.Template { return template.Must(template.New("").Parse(pageText)) })

// A plot's layout, in pixels.
const (
	labelWidth = 320
	barWidth   = 480
	rowHeight  = 24
	legendStep = 84
)

// palette is Okabe and Ito's, which stays apart for the colour-blind, and three greys.
var palette = []string{"#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999", "#555555", "#cccccc"}

type section struct {
	Name  string
	Plots []plot
	Rows  [][]string
}

// plot has a bar for each result of one unit: its median, divided by phase, under a
// dot for each sample.
type plot struct {
	Title  string
	Height int
	Bars   []bar
	Legend []piece
}

type bar struct {
	Name, Value string
	Y           int
	End         float64
	Pieces      []piece
	Dots        []float64
}

type piece struct {
	Name, Colour string
	X, Width     float64
}

// WriteHTML writes a page with plots, which loads nothing and has no script.
func (r *Report) WriteHTML(w io.Writer) error {
	var sections []section
	for _, results := range groupBy(r.Results, func(x Result) string { name, _, _ := strings.Cut(x.Name, "/"); return name }) {
		var s section
		s.Name, _, _ = strings.Cut(results[0].Name, "/")
		for _, x := range results {
			s.Rows = append(s.Rows, append(x.cells(), x.breakdown()))
		}
		for _, like := range groupBy(results, func(x Result) string { return x.Unit }) {
			s.Plots = append(s.Plots, newPlot(like[0].Unit+", by the "+r.Machine.Clock, like))
		}
		sections = append(sections, s)
	}
	return page().Execute(w, map[string]any{
		"Date": r.Date.Format("2006-01-02"), "Heading": r.heading(), "Notes": printable(r.Notes),
		"Columns": append(slices.Clone(columns), "phases, ms"), "Sections": sections,
	})
}

// groupBy keeps the order in which keys first appear.
func groupBy(results []Result, key func(Result) string) (groups [][]Result) {
	index := map[string]int{}
	for _, x := range results {
		i, ok := index[key(x)]
		if !ok {
			i, index[key(x)], groups = len(groups), len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], x)
	}
	return groups
}

func newPlot(title string, results []Result) plot {
	p := plot{Title: title, Height: (len(results) + 2) * rowHeight}
	most := 1e-9
	for _, x := range results {
		most = max(most, x.Percentile(100))
	}
	at := func(value float64) float64 { return math.Round((labelWidth+max(value, 0)/most*barWidth)*10) / 10 }
	for i, x := range results {
		median := x.Percentile(50)
		b := bar{Name: x.Name, Value: figure(median), Y: (i + 1) * rowHeight, End: at(x.Percentile(100))}
		if x.Phases == nil {
			b.Pieces = []piece{{x.Name, palette[4], labelWidth, at(median) - labelWidth}}
		}
		// Medians of parts need not add up to the median of the whole.
		sum, done := 1e-9, 0.0
		for _, s := range x.Phases {
			sum += s.Percentile(50)
		}
		for _, s := range x.Phases {
			share := s.Percentile(50) / sum * median
			b.Pieces = append(b.Pieces, piece{s.Name, p.colour(s.Name), at(done), at(share) - labelWidth})
			done += share
		}
		for _, sample := range x.Samples {
			b.Dots = append(b.Dots, at(sample))
		}
		slices.Sort(b.Dots)
		b.Dots = slices.Compact(b.Dots)
		p.Bars = append(p.Bars, b)
	}
	return p
}

func (p *plot) colour(phase string) string {
	i := slices.IndexFunc(p.Legend, func(entry piece) bool { return entry.Name == phase })
	if i < 0 {
		i = len(p.Legend)
		p.Legend = append(p.Legend, piece{Name: phase, Colour: palette[i%len(palette)], X: float64(8 + i*legendStep)})
	}
	return p.Legend[i].Colour
}
