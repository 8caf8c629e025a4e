package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

func TestRecipesAreReadAsPeopleSaveThem(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "Web")
	require.NoError(t, os.Mkdir(folder, 0o755))
	read := func(content string) (api.Template, error) {
		require.NoError(t, os.WriteFile(filepath.Join(folder, recipeFile), []byte(content), 0o644))
		return readRecipe(folder + "/")
	}
	bare, err := readRecipe(folder)
	require.NoError(t, err)
	assert.Equal(t, api.Template{Name: "web", Image: "template/web"}, bare)

	const clean = "{\"cpus\": 2,\n\"memory\": \"1G\", \"start\": \"serve\", \"public\": true}\n"
	for _, content := range []string{
		clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n\r\n"), strings.Replace(clean, `"memory": "1G"`, `"Memory": "1g"`, 1),
		"\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00",
	} {
		got, err := read(content)
		require.NoError(t, err)
		assert.Equal(t, api.Template{Name: "web", Image: "template/web", CPUs: 2, Memory: 1 << 30, Start: "serve", Public: true}, got)
	}
	for content, want := range map[string]string{
		`{"stat": "x"}`: `unknown field "stat"`, `{"memory": "lots"}`: "lots", `{"cpus": 99}`: "vCPUs", `{} {}`: "more after", `{"cpus": 1,}`: recipeFile,
	} {
		_, err := read(content)
		require.ErrorContains(t, err, want)
	}
}
