package main

import "testing"

func FuzzParseList(f *testing.F) {
	for _, seed := range []string{"1", "-2,4,6-8,10-", "-", "3-1", "1--2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, list string) {
		spans, _ := parseList(list)
		for _, s := range spans {
			if s.first < 1 || s.last < s.first {
				t.Fatal(s)
			}
		}
	})
}
