package kernelconfig

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGuestConfigSetsEachOptionOnce(t *testing.T) {
	s, err := parseSettings(guestConfig)
	require.NoError(t, err)
	assert.Len(t, s, strings.Count("\n"+guestConfig, "\nCONFIG_"))
}

func TestMistypedLineIsAnError(t *testing.T) {
	_, err := parseSettings("# fine\nCONFIG_SMP y\n")
	assert.ErrorContains(t, err, "line 2")
}

func TestOlderKernelsGetTheirOwnSpelling(t *testing.T) {
	s := settings{"CONFIG_BASE_SMALL": "n"}
	s.adaptTo(settings{"CONFIG_BASE_SMALL": "y"})
	assert.Equal(t, settings{"CONFIG_BASE_SMALL": "n"}, s)
	s.adaptTo(settings{"CONFIG_BASE_FULL": "n", "CONFIG_BASE_SMALL": "1"})
	assert.Equal(t, settings{"CONFIG_BASE_FULL": "y", "CONFIG_BASE_SMALL": "0"}, s)
}

func FuzzParseSettings(f *testing.F) {
	f.Add("CONFIG_A=y\n# CONFIG_B is not set\n\n# text\nCONFIG_C=\"a b\"\n")
	f.Add("CONFIG_A=\n")
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := parseSettings(text); err == nil {
			again, err := parseSettings(s.String())
			require.NoError(t, err)
			require.Equal(t, s, again)
		}
	})
}
