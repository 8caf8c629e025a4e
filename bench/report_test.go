package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
)

func example() *Report {
	r := &Report{Version: reportVersion, Machine: Machine{Clock: "a sundial"}, Peers: map[string]string{"other": "1.0"}}
	for _, ms := range []float64{1.5, 2.5} {
		x := single("boot/cold", "ms", ms)
		x.Phases = []Series{{"load", []float64{0.5}}, {"command", []float64{ms - 0.5}}}
		x.Counts = []Series{{"exits", []float64{70}}}
		r.add(x)
	}
	return r
}

func render(t testing.TB, write func(io.Writer) error) string {
	var b strings.Builder
	require.NoError(t, write(&b))
	return b.String()
}

func encode(t testing.TB, r *Report) string {
	return render(t, func(w io.Writer) error { return json.NewEncoder(w).Encode(r) })
}

func TestPercentilesAreSamplesByNearestRank(t *testing.T) {
	r := Series{Samples: []float64{9, 1, 8, 2, 7, 3, 6, 4, 10, 5}}
	assert.Equal(t, []float64{1, 5, 9, 10}, []float64{r.Percentile(0), r.Percentile(50), r.Percentile(90), r.Percentile(99)})
}

func TestEveryFormatNamesTheClockAndHasPhasesAndCounts(t *testing.T) {
	r := example()
	assert.Regexp(t, `(?s)clock: a sundial.*other: 1.0.*boot/cold +1.50 +2.50 +2.50 +ms +2 +70 +- +-\n.*load 0.50, command 1.00`, render(t, r.WriteTable))
	assert.Regexp(t, `(?s)clock: a sundial.*\nBenchmarkBoot/cold 1 1500000.000 ns/op 500000 load-ns/op 1000000 command-ns/op 70 exits/op\n`, render(t, r.WriteBenchstat))
	page := render(t, r.WriteHTML)
	// The greatest sample, 2.5, spans 480 pixels.
	assert.Regexp(t, `(?s)<svg.*ms, by the a sundial.*<rect x="320" width="96.0".*<rect x="416" width="192.0".*<circle cx="800".*<td>70</td>`, page)
	assert.NotRegexp(t, `<script|src=|href=|url\(`, page)
}

func TestAReportsTextStaysText(t *testing.T) {
	r := example()
	r.Machine.CPU, r.Notes = "<script>\nBenchmarkForged 1 1 ns/op", []string{"\x1b[2J<img>"}
	assert.NotRegexp(t, `<script|<img`, render(t, r.WriteHTML))
	assert.NotContains(t, render(t, r.WriteBenchstat), "\nBenchmarkForged")
	assert.NotContains(t, render(t, r.WriteTable), "\x1b")
}

func TestOnlyLikeReportsArePooled(t *testing.T) {
	var pooled Report
	require.NoError(t, pooled.Pool(strings.NewReader(encode(t, example()))))
	require.Equal(t, example(), &pooled)
	require.NoError(t, pooled.Pool(strings.NewReader(encode(t, example()))))
	assert.Equal(t, []float64{1.5, 2.5, 1.5, 2.5}, pooled.Results[0].Samples)

	for want, spoil := range map[string]func(*Report){
		"another machine or clock": func(r *Report) { r.Machine.Clock = "wall clock" },
		`measured "2.0"`:           func(r *Report) { r.Peers["other"] = "2.0" },
		"in MiB":                   func(r *Report) { r.Results[0].Unit = "MiB" },
		"later release":            func(r *Report) { r.Version++ },
		"no version":               func(r *Report) { *r = Report{} },
		"bad name":                 func(r *Report) { r.Results[0].Name = "" },
		"no samples":               func(r *Report) { r.Results[0].Phases[0].Samples = nil },
		"over 64 MiB":              func(r *Report) { r.Notes = []string{strings.Repeat("x", maxReport)} },
	} {
		other := example()
		spoil(other)
		assert.ErrorContains(t, pooled.Pool(strings.NewReader(encode(t, other))), want)
	}
	assert.Len(t, pooled.Results[0].Samples, 4)
}

func FuzzPool(f *testing.F) {
	f.Add(encode(f, example()))
	f.Fuzz(func(t *testing.T, text string) {
		var r Report
		if r.Pool(strings.NewReader(text)) == nil {
			for _, write := range []func(io.Writer) error{r.WriteTable, r.WriteBenchstat, r.WriteHTML} {
				require.Contains(t, render(t, write), "clock: ")
			}
		}
	})
}

func TestGuestMemoryIsLeftOutOfTheVMMsOwn(t *testing.T) {
	const smaps = "0-1 rw-p\nSize: 8192 kB\nPss: 3072 kB\nAnonymous: 2048 kB\nVmFlags: rd wr nr\n" +
		"1-2 rw-p\nSize: 4096 kB\nPss: 1024 kB\nAnonymous: 512 kB\nVmFlags: rd wr ac\n"
	private, err := privateMiB(smaps, 8*mib)
	require.NoError(t, err)
	assert.Equal(t, 0.5, private)
	_, err = privateMiB(smaps, 16*mib)
	assert.ErrorContains(t, err, "guest memory")
}

func TestBadOptionsAreRefusedBeforeAnythingRuns(t *testing.T) {
	for want, o := range map[string]Options{
		"matches none":    {Only: regexp.MustCompile("bot")},
		"samples":         {Samples: maxSamples + 1},
		"crowd":           {Crowd: 1},
		"retries":         {Retries: -1},
		"needs its":       {FirecrackerJailer: "jailer"},
		"find a peer":     {Firecracker: "/no/such/program"},
		"for its version": {Firecracker: "/dev/null"},
	} {
		report, err := Run(t.Context(), o)
		assert.ErrorContains(t, err, want)
		assert.Nil(t, report)
	}
}

func testRun(o Options) *run {
	o.Progress, o.Config = io.Discard, bulkhead.Config{Timeout: time.Hour}
	return &run{options: &o, report: &Report{}}
}

func TestTrialsTakeTurnsAndAFailedGroupKeepsItsSamples(t *testing.T) {
	calls := 0
	count := func(m *sample) error {
		calls++
		if calls == 6 {
			return errors.New("a hang")
		}
		m.value = float64(calls)
		return nil
	}
	g := group{"g", func(s *session) error { return s.sample(trial{"a", "ms", count}, trial{"b", "ms", count}) }}
	r := testRun(Options{Samples: 2, Retries: 1})
	require.NoError(t, r.measure(t.Context(), g))
	// Calls 1, 2, 7 and 8 are the rounds that are not counted.
	assert.Equal(t, []float64{3, 5}, r.report.find("a").Samples)
	assert.Equal(t, []float64{4, 10}, r.report.find("b").Samples)
	assert.Equal(t, []string{"The group g started again after this: b: a hang"}, r.report.Notes)

	calls = 0
	assert.ErrorContains(t, testRun(Options{Samples: 2}).measure(t.Context(), g), "a hang")
}

func TestAStepThatHangsEndsItsGroup(t *testing.T) {
	r := testRun(Options{Samples: 1})
	r.options.Config.Timeout = time.Millisecond
	assert.ErrorIs(t, r.measure(t.Context(), group{"g", func(s *session) error { <-s.ctx.Done(); return context.Cause(s.ctx) }}), errStuck)
}

func TestPhasesAddUpToTheWhole(t *testing.T) {
	s := testRun(Options{}).newSession(t.Context())
	defer func() { require.NoError(t, s.end(nil)) }()
	m := &sample{session: s}
	require.NoError(t, m.time("last", func(ctx context.Context) error {
		phase.End(ctx, "one")
		phase.Ended(ctx, "claimed", time.Hour)
		phase.End(ctx, "one")
		return nil
	}))
	require.Len(t, m.phases, 3)
	assert.Zero(t, m.phases[1].Samples[0])
	assert.InDelta(t, m.value, m.phases[0].Samples[0]+m.phases[2].Samples[0], 1e-9)
}
