package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func readEnv(t *testing.T, content string, entries ...string) ([]string, error) {
	name := filepath.Join(t.TempDir(), ".env")
	require.NoError(t, os.WriteFile(name, []byte(content), 0o600))
	return (&envFlags{entries, []string{name}}).build()
}

func TestAnEnvFileMeansTheSameHoweverItIsSaved(t *testing.T) {
	t.Setenv("PASSED", "on")
	const clean = "A=1\nB=two words\nC=a=b#c$D\nE=\nPASSED\nF=\"x\ny\"\n"
	wide := "\xff\xfe"
	for _, c := range clean {
		wide += string(c) + "\x00"
	}
	for _, content := range []string{
		clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"), "\uFEFF" + clean, strings.TrimSpace(clean), wide,
		"# note\n\n  export A = 1 \t\nB='two words' # note\n\nC=\"a=b#c$D\"\nE=''\n PASSED \nUNSET_HERE\nF=\"x\\ny\"",
	} {
		env, err := readEnv(t, content, "A=flag")
		require.NoError(t, err, "%q", content)
		assert.Equal(t, []string{"A=1", "B=two words", "C=a=b#c$D", "E=", "PASSED=on", "F=x\ny", "A=flag"}, env, "%q", content)
	}
}

func TestAnAmbiguousEnvFileNamesTheCauseAndNoValue(t *testing.T) {
	for content, cause := range map[string]string{
		"A=1\nB=hidden # note": "line 2: a #", "A=\"hidden": "never closed", "A='hidden' more": "after the closing", "A=“hidden”": "curly",
		"A: hidden": "NAME=VALUE", "=hidden": "NAME=VALUE", "A\x00=\x00": "UTF-16",
	} {
		_, err := readEnv(t, content)
		require.ErrorContains(t, err, cause)
		assert.NotContains(t, err.Error(), "hidden")
	}
}

func TestMistakesGetTheWayOut(t *testing.T) {
	for line, want := range map[string]string{
		"create --cpu-limit NaN": "use 0.01 to 1024", "create --label =v": "use NAME=VALUE", "ls --label =v": "use NAME=VALUE",
		"create --memory 512": "as in 512M", "create --disk 10": "10G", "volume create v --size 2": "2G",
		"create --exclude x": "go with --copy", "kill box": `"bulkhead rm"`, "logs box x": `"bulkhead ps"`,
	} {
		root := NewRootCommand()
		root.SetArgs(append(strings.Fields(line), "--state", t.TempDir()))
		assert.ErrorContains(t, root.Execute(), want, line)
	}
	t.Setenv("BULKHEAD_API_KEY", "e2b_00\r\n")
	root := NewRootCommand()
	root.SetArgs([]string{"ls", "--state", t.TempDir()})
	assert.ErrorContains(t, root.Execute(), `stray character '\r'`)
}
