// Package text reads files as editors save them.
package text

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns data as UTF-8, going by any byte order mark. Data without one is unchanged.
func Decode(data []byte) string {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // what is invalid is replaced
	return string(decoded)
}
