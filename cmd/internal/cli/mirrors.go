package cli

import (
	"os"
	"strings"
	"unicode"

	"github.com/spf13/pflag"
)

const mirrorFlag = "registry-mirror"

func registerMirrorFlag(flags *pflag.FlagSet) {
	flags.StringArray(mirrorFlag, nil, "ask this mirror for HOST's images first, as `[HOST=]URL` (default $BULKHEAD_REGISTRY_MIRRORS)")
}

func registryMirrors(flags *pflag.FlagSet) []string {
	if flags.Changed(mirrorFlag) {
		mirrors, _ := flags.GetStringArray(mirrorFlag)
		return mirrors
	}
	return strings.FieldsFunc(os.Getenv("BULKHEAD_REGISTRY_MIRRORS"), func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}
