package main

import "testing"

func FuzzParseSet(f *testing.F) {
	for _, seed := range []string{"a-z", `\0-\377`, "[:alpha:]-", "[:]", `\`, "z-a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if set, err := parseSet(text); len(set) > 256*len(text) || err != nil && set != nil {
			t.Fatalf("%d bytes and %v", len(set), err)
		}
	})
}
