package verify

import (
	"encoding/xml"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Verdict is what came of a check.
type Verdict string

// The verdicts. Only Held passes.
const (
	Held     Verdict = "held"
	Breached Verdict = "breached"
	// NotRun means that the attempt could not be made, or that its control failed.
	NotRun Verdict = "not-run"
)

// Report is what a run found, and where.
type Report struct {
	Date     time.Time `json:"date"`
	Kernel   string    `json:"kernel"`
	Emulated bool      `json:"emulated"`
	Results  []Result  `json:"results"`
}

// Result is one check.
type Result struct {
	Area    string  `json:"area"`
	Name    string  `json:"name"`
	Promise string  `json:"promise"`
	Control string  `json:"control"`
	Verdict Verdict `json:"verdict,omitempty"`
	Detail  string  `json:"detail,omitempty"`
	Seconds float64 `json:"seconds,omitempty"`

	attempt func(*trial) bool
}

func newReport() *Report {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only on a bad address
	return &Report{Date: time.Now().UTC(), Kernel: unix.ByteSliceToString(system.Release[:]), Emulated: os.Getenv("BULKHEAD_EMULATED") != ""}
}

func count(results []Result, v Verdict) (n int) {
	for _, r := range results {
		if r.Verdict == v {
			n++
		}
	}
	return n
}

// Passed reports whether every check ran, and held.
func (r *Report) Passed() bool { return count(r.Results, Held) == len(r.Results) }

// WriteList writes each check with its control.
func (r *Report) WriteList(w io.Writer) error {
	var b strings.Builder
	for _, x := range r.Results {
		fmt.Fprintf(&b, "%s\n    %s\n    Control: %s\n", x.Name, x.Promise, x.Control)
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// WriteTable writes the verdicts for people.
func (r *Report) WriteTable(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "CHECK\tVERDICT\tPROMISE")
	var details string
	for _, x := range r.Results {
		verdict := string(x.Verdict)
		if x.Verdict != Held {
			verdict = strings.ToUpper(verdict)
			details += fmt.Sprintf("\n%s: %s\n", x.Name, protocol.Printable(x.Detail))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", x.Name, verdict, x.Promise)
	}
	fmt.Fprintf(table, "%s\n%d checks on Linux %s: %d held, %d breached, %d not run.\n",
		details, len(r.Results), r.Kernel, count(r.Results, Held), count(r.Results, Breached), count(r.Results, NotRun))
	if r.Emulated {
		fmt.Fprintln(table, "This was the emulated host, and says nothing of the machine beneath it.")
	}
	return table.Flush()
}

// WriteJUnit writes a breach as a failure, and a check that did not run as an error.
func (r *Report) WriteJUnit(w io.Writer) error {
	type problem struct {
		Message string `xml:"message,attr"`
		Text    string `xml:",chardata"`
	}
	type testCase struct {
		Class   string   `xml:"classname,attr"`
		Name    string   `xml:"name,attr"`
		Seconds string   `xml:"time,attr"`
		Failure *problem `xml:"failure"`
		Error   *problem `xml:"error"`
	}
	suite := struct {
		XMLName  xml.Name   `xml:"testsuite"`
		Name     string     `xml:"name,attr"`
		Tests    int        `xml:"tests,attr"`
		Failures int        `xml:"failures,attr"`
		Errors   int        `xml:"errors,attr"`
		Cases    []testCase `xml:"testcase"`
	}{Name: "bulkhead verify", Tests: len(r.Results), Failures: count(r.Results, Breached), Errors: count(r.Results, NotRun)}
	for _, x := range r.Results {
		c := testCase{Class: x.Area, Name: x.Name, Seconds: fmt.Sprintf("%.3f", x.Seconds)}
		switch x.Verdict {
		case Breached:
			c.Failure = &problem{x.Promise, x.Detail}
		case NotRun:
			c.Error = &problem{"not run", x.Detail}
		}
		suite.Cases = append(suite.Cases, c)
	}
	text, err := xml.MarshalIndent(suite, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	}
	return err
}
