// Package manual reads the README and the manual, for the tests that run their examples.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// Pages returns the paths of all, given that of the repository.
func Pages(t *testing.T, root string) []string {
	pages, err := filepath.Glob(filepath.Join(root, "docs/*.md"))
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	return append(pages, filepath.Join(root, "README.md"))
}

// Blocks returns a page's examples in one language.
func Blocks(t *testing.T, page, language string) (blocks []string) {
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, match := range regexp.MustCompile("(?s)\n```"+language+"\n(.*?\n)```").FindAllStringSubmatch(string(text), -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}
