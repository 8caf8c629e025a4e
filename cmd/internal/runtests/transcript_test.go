package main

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// read gives a transcript its output a byte at a time.
func read(tests []string, output string) (t *transcript, parts []string) {
	t = newTranscript(&job{request: request{Dir: "./p"}, tests: tests}, func(name string, passed bool, took time.Duration) {
		parts = append(parts, fmt.Sprintf("%s %t %v", name, passed, took))
	})
	for i := range len(output) {
		_, _ = t.Write([]byte{output[i]})
	}
	return t, parts
}

func TestEachTestMustRunAndNoneMaySkip(t *testing.T) {
	tests := []string{"TestA", "TestB"}
	const a, b = "--- PASS: TestA (1.50s)\n", "no newline--- PASS: TestB (0.25s)\n"
	got, parts := read(tests, a+"    --- PASS: TestA/sub (1.00s)\n"+b)
	assert.NoError(t, got.verdict(0))
	assert.EqualError(t, got.verdict(2), "exit status 2")
	assert.Equal(t, []string{"./p TestA true 1.5s", "./p TestB true 250ms"}, parts)

	for output, want := range map[string]string{
		a:                               "TestB did not run",
		a + "--- SKIP: TestB (0.00s)\n": "did: TestB",
		a + "    --- SKIP: TestA/sub (0.00s)\n" + b: "did: TestA/sub",
	} {
		got, _ := read(tests, output)
		assert.ErrorContains(t, got.verdict(0), want)
		assert.Equal(t, output, got.log())
	}
}

func TestGoTestShowsOnlyWhatDidNotPass(t *testing.T) {
	got, parts := read(nil, `{"Action":"skip","Package":"empty"}
{"Action":"output","Package":"p","Test":"TestGood","Output":"quiet\n"}
{"Action":"pass","Package":"p","Test":"TestGood"}
{"Action":"pass","Package":"p","Elapsed":2}
`)
	assert.NoError(t, got.verdict(0))
	assert.Empty(t, got.log())
	assert.Equal(t, []string{"p true 2s"}, parts)

	got, parts = read(nil, `not JSON
{"Action":"build-output","Output":"syntax\n"}
{"Action":"output","Package":"p","Test":"TestBad","Output":"loud\n"}
{"Action":"fail","Package":"p","Test":"TestBad"}
{"Action":"skip","Package":"p","Test":"TestShy"}
{"Action":"output","Package":"p","Test":"TestHung","Output":"stack\n"}
{"Action":"fail","Package":"p","Elapsed":1}
`)
	assert.ErrorContains(t, got.verdict(0), "p TestShy")
	assert.Equal(t, "not JSON\nsyntax\nloud\nstack\n", got.log())
	assert.Equal(t, []string{"p false 1s"}, parts)
}
