package verify

import (
	"encoding/xml"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyAGuardThatHoldsBesideAWorkingControlPasses(t *testing.T) {
	broken := errors.New("no sandbox")
	for _, c := range []struct {
		want    Verdict
		detail  string
		attempt func(*trial) bool
	}{
		{Held, "", func(t *trial) bool { return t.control }},
		{Breached, "returned", func(t *trial) bool { return t.worked(nil) }},
		{NotRun, "shows nothing", func(*trial) bool { return false }},
		{NotRun, "no sandbox", func(t *trial) bool { ensure(pick(t, broken, nil)); return true }},
		{NotRun, "the control could not run", func(t *trial) bool { ensure(pick(t, nil, broken)); return false }},
		{NotRun, "no sandbox", func(t *trial) bool { t.cleanup.Push(func() error { return broken }); return t.control }},
		{NotRun, "no sandbox", func(t *trial) bool { return shared(t, "", func(*trial) bool { return must(true, broken) }) }},
	} {
		verdict, detail := (&bench{ctx: t.Context(), fixtures: map[string]*fixture{}}).judge(c.attempt)
		assert.Equal(t, c.want, verdict)
		assert.Contains(t, detail, c.detail)
		assert.Equal(t, c.want == Held, (&Report{Results: []Result{{Verdict: Held}, {Verdict: verdict}}}).Passed())
	}
}

func TestChecksAreDistinctAndTheManualCountsThem(t *testing.T) {
	report, err := List(Options{})
	require.NoError(t, err)
	names, inArea := map[string]bool{}, map[string]int{}
	for _, r := range report.Results {
		assert.False(t, names[r.Name], r.Name)
		assert.True(t, r.Promise != "" && r.Control != "", r.Name)
		names[r.Name] = true
		inArea[r.Area]++
	}
	manual, err := os.ReadFile("../docs/verify.md")
	require.NoError(t, err)
	assert.Contains(t, string(manual), " "+strconv.Itoa(len(names))+" checks")
	for area, n := range inArea {
		assert.Contains(t, string(manual), "| `"+area+"` | "+strconv.Itoa(n)+" |")
	}
}

func TestFiltersNarrowEachOtherAndMayNotSelectNothing(t *testing.T) {
	report, err := List(Options{Areas: []string{"jail", "host"}, Only: regexp.MustCompile("/environment$")})
	require.NoError(t, err)
	require.Len(t, report.Results, 2)
	_, err = List(Options{Areas: []string{"jail", "jale"}})
	assert.ErrorContains(t, err, `no area "jale"`)
	_, err = List(Options{Only: regexp.MustCompile("^$")})
	assert.ErrorContains(t, err, "no check")
}

func TestChecksRefuseToRunOnTheHostsOwnNetwork(t *testing.T) {
	_, err := Run(t.Context(), Options{Only: regexp.MustCompile("egress/metadata"), Progress: io.Discard})
	assert.ErrorContains(t, err, "namespaces of their own")
}

func TestReportsKeepAGuestsWordsAsText(t *testing.T) {
	const words = "\x1b[2J</failure>\t"
	report := &Report{Results: []Result{
		{Area: "a", Name: "a/one", Verdict: Held}, {Name: "a/two", Verdict: Breached, Detail: words}, {Name: "a/three", Verdict: NotRun, Detail: "why"},
	}}
	var table, junit strings.Builder
	require.NoError(t, errors.Join(report.WriteTable(&table), report.WriteJUnit(&junit)))
	assert.Regexp(t, `(?s)a/one +held.*a/two +BREACHED.*a/three +NOT-RUN.*a/three: why.*1 held, 1 breached, 1 not run`, table.String())
	assert.NotContains(t, table.String(), "\x1b")

	var suite struct {
		Failures int `xml:"failures,attr"`
		Errors   int `xml:"errors,attr"`
		Cases    []struct {
			Failure string `xml:"failure"`
			Error   string `xml:"error"`
		} `xml:"testcase"`
	}
	require.NoError(t, xml.Unmarshal([]byte(junit.String()), &suite))
	assert.Equal(t, [3]int{3, 1, 1}, [3]int{len(suite.Cases), suite.Failures, suite.Errors})
	assert.Contains(t, suite.Cases[1].Failure, "</failure>")
	assert.Equal(t, "why", suite.Cases[2].Error)
}

func TestSearchesCrossBlocksAndHoles(t *testing.T) {
	dir, mark := t.TempDir(), newMark()
	f, err := os.Create(filepath.Join(dir, "sparse"))
	require.NoError(t, err)
	defer f.Close()
	_, err = f.WriteAt([]byte(strings.Repeat(".", mib-5)+mark), 1<<30)
	require.NoError(t, err)
	assert.True(t, treeHolds(dir, mark))
	assert.False(t, treeHolds(dir, newMark()))
}
