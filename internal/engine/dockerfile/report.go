package dockerfile

import (
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

const (
	// maxDenials is for each step. It keeps the command's own last words on the screen.
	maxDenials = 20
	pullEvery  = 100 * time.Millisecond
)

// reporter tells a build's caller how it goes. As a writer it takes a step's output.
type reporter struct {
	hear func(api.BuildProgress)
	// telling is held through each call of hear, and guards at.
	telling sync.Mutex
	at      api.BuildProgress

	// Denials wait for their step's end, so that a slow listener holds up no traffic.
	mu      sync.Mutex
	denials []string
}

func (r *reporter) tell(p api.BuildProgress) {
	if r.hear == nil {
		return
	}
	r.telling.Lock()
	defer r.telling.Unlock()
	if r.at.Step > 0 {
		p.Step, p.Steps, p.Stage, p.Line = r.at.Step, r.at.Steps, r.at.Stage, r.at.Line
	}
	r.hear(p)
}

func (r *reporter) start(stage string, step *plan.Step) {
	r.telling.Lock()
	r.at.Step++
	r.at.Stage, r.at.Line = stage, step.Line
	r.telling.Unlock()
	r.tell(api.BuildProgress{Kind: api.BuildStart, Text: step.Text})
}

func (r *reporter) done(cached bool, took time.Duration) {
	r.tell(api.BuildProgress{Kind: api.BuildDone, Cached: cached, Took: took})
}

func (r *reporter) warn(text string) { r.tell(api.BuildProgress{Kind: api.BuildWarning, Text: text}) }

func (r *reporter) Write(output []byte) (int, error) {
	r.tell(api.BuildProgress{Kind: api.BuildOutput, Output: output})
	return len(output), nil
}

// pulling passes on each new layer of a pull, and within one a report now and then.
func (r *reporter) pulling(name string) func(api.ImageProgress) {
	var last api.ImageProgress
	var told time.Time
	return func(p api.ImageProgress) {
		if p.Layer != last.Layer || p.Waiting != last.Waiting || time.Since(told) >= pullEvery {
			last, told = p, time.Now()
			r.tell(api.BuildProgress{Kind: api.BuildPull, Text: name, Image: p})
		}
	}
}

func (r *reporter) heed(e api.Event) {
	if e.Allowed || e.Kind == api.EventError {
		return
	}
	what := e.Host
	if e.Port != 0 {
		what += ":" + strconv.Itoa(int(e.Port))
	}
	if e.Method != "" {
		what = e.Method + " " + what + e.Path
	}
	line := "denied: " + api.Denial{What: what, Rule: e.Rule, Reason: e.Reason, Flag: e.Flag}.String()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.denials) < maxDenials && !slices.Contains(r.denials, line) {
		r.denials = append(r.denials, line)
	}
}

func (r *reporter) flushDenials() {
	r.mu.Lock()
	denials := r.denials
	r.denials = nil
	r.mu.Unlock()
	for _, line := range denials {
		r.warn(line)
	}
}
