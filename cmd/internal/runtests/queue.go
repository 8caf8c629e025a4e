package main

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// queue hands jobs to slots so that all of them finish at about the same time, and
// start few hosts on the way.
type queue struct {
	mu      sync.Mutex
	waiting []*job         // the longest first
	started map[place]bool // some slot has taken a job there
}

func newQueue(jobs []*job) *queue {
	waiting := slices.Clone(jobs)
	slices.SortStableFunc(waiting, func(a, b *job) int { return cmp.Compare(b.expected, a.expected) })
	return &queue{waiting: waiting, started: map[place]bool{}}
}

// next returns a job for a slot whose last one ran at last, or nil if none is left.
func (q *queue) next(last place) *job {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		return nil
	}
	i := q.chooseLocked(last)
	j := q.waiting[i]
	q.waiting = slices.Delete(q.waiting, i, i+1)
	q.started[j.place] = true
	return j
}

func (q *queue) chooseLocked(last place) int {
	// A host takes time to start, and more to fill its caches, so a slot keeps the one it has.
	if last.kind != native {
		if i := slices.IndexFunc(q.waiting, func(j *job) bool { return j.place == last }); i >= 0 {
			return i
		}
	}

	// Next come the lumps that one slot does alone, the largest first: a native job, or all
	// the jobs of an unusual host. That leaves the usual host's many small jobs to even out the end.
	total := map[place]time.Duration{}
	for _, j := range q.waiting {
		total[j.place] += j.expected
	}
	chosen, largest := 0, time.Duration(-1)
	for i, j := range q.waiting {
		lump := j.expected
		if j.place.kind != native {
			if j.place == usualHost || q.started[j.place] {
				continue
			}
			lump = total[j.place]
		}
		if lump > largest {
			chosen, largest = i, lump
		}
	}
	return chosen
}
