package layer

import (
	"math"
	"slices"
)

// Extent is the bytes from Start up to End. The functions here take and return
// lists that are sorted and do not overlap.
type Extent struct{ Start, End int64 }

// Append adds e, which starts no earlier than the last of list, and joins the
// two if they touch.
func Append(list []Extent, e Extent) []Extent {
	if last := len(list) - 1; last >= 0 && e.Start <= list[last].End {
		list[last].End = max(list[last].End, e.End)
		return list
	}
	return append(list, e)
}

// Union returns what is in a or b.
func Union(a, b []Extent) (either []Extent) {
	for len(a) > 0 || len(b) > 0 {
		if len(a) == 0 || len(b) > 0 && b[0].Start < a[0].Start {
			a, b = b, a
		}
		either = Append(either, a[0])
		a = a[1:]
	}
	return either
}

// Subtract returns what is in a and not in b.
func Subtract(a, b []Extent) []Extent {
	var gaps []Extent
	var start int64
	for _, e := range b {
		gaps = append(gaps, Extent{start, e.Start})
		start = e.End
	}
	return Intersect(a, append(gaps, Extent{start, math.MaxInt64}))
}

// Intersect returns what is in both a and b.
func Intersect(a, b []Extent) (both []Extent) {
	for len(a) > 0 && len(b) > 0 {
		if e := (Extent{max(a[0].Start, b[0].Start), min(a[0].End, b[0].End)}); e.Start < e.End {
			both = append(both, e)
		}
		if a[0].End < b[0].End {
			a = a[1:]
		} else {
			b = b[1:]
		}
	}
	return both
}

// Meeting returns the extents of a, whole, that have anything in common with b.
func Meeting(a, b []Extent) (met []Extent) {
	for _, e := range a {
		for len(b) > 0 && b[0].End <= e.Start {
			b = b[1:]
		}
		if len(b) > 0 && b[0].Start < e.End {
			met = append(met, e)
		}
	}
	return met
}

// Coalesce fills every gap of up to gap bytes, and then the smallest of the
// rest until at most limit extents remain.
func Coalesce(list []Extent, gap int64, limit int) (joined []Extent) {
	ties := 0 // how many more gaps of exactly tie bytes to fill
	var tie int64
	if excess := len(list) - limit; excess > 0 {
		gaps := make([]int64, len(list)-1)
		for i := range gaps {
			gaps[i] = list[i+1].Start - list[i].End
		}
		slices.Sort(gaps)
		tie = gaps[excess-1]
		gap, ties = max(gap, tie-1), excess-slices.Index(gaps, tie)
	}
	for i, e := range list {
		switch {
		case i > 0 && e.Start-list[i-1].End <= gap:
			e.Start = list[i-1].End
		case i > 0 && e.Start-list[i-1].End == tie && ties > 0:
			e.Start = list[i-1].End
			ties--
		}
		joined = Append(joined, e)
	}
	return joined
}

// Total returns how many bytes list covers.
func Total(list []Extent) (n int64) {
	for _, e := range list {
		n += e.End - e.Start
	}
	return n
}
