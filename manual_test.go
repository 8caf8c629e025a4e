package bulkhead

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/manual"
)

func TestEachExampleInGoIsInATestThatRunsIt(t *testing.T) {
	source, err := os.ReadFile("tests/manual_go_test.go")
	require.NoError(t, err)
	for _, page := range manual.Pages(t, ".") {
		for _, block := range manual.Blocks(t, page, "go") {
			rest := strings.Join(strings.Fields(string(source)), " ")
			for line := range strings.Lines(block) {
				var found bool
				_, rest, found = strings.Cut(rest, strings.Join(strings.Fields(line), " "))
				require.True(t, found, "%s: %s", page, line)
			}
		}
		for _, block := range manual.Blocks(t, page, "json") {
			assert.True(t, json.Valid([]byte(block)), "%s: %s", page, block)
		}
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	link, punctuation := regexp.MustCompile(`\]\((|[^):#]*[A-Z./][^):#]*)(?:#([^)]*))?\)`), regexp.MustCompile(`[^\w\n #-]`)
	for _, page := range append(manual.Pages(t, "."), "CHANGELOG.md", "CONTRIBUTING.md") {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		for _, match := range link.FindAllStringSubmatch(string(text), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err, page) && match[2] != "" {
				content, _ := os.ReadFile(target)
				headings := strings.ReplaceAll(strings.ToLower(punctuation.ReplaceAllString(string(content), "")), " ", "-")
				assert.True(t, strings.Contains(headings, "#-"+match[2]+"\n"), "%s: %s", page, match[0])
			}
		}
	}
}
