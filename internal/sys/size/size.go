// Package size reads numbers of bytes. Its units are powers of 1,024.
package size

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/docker/go-units"
)

// form is narrower than what the library takes, which has signs, exponents and "inf".
var form = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)^(\d+|[\d.]+ ?[kmgt]i?)b?$`) })

// Parse reads a size from 1 byte to 4 PiB, such as 512M, 1.5GiB or 4096.
func Parse(text string) (int64, error) {
	text = strings.TrimSpace(text)
	if form().MatchString(text) {
		n, err := units.RAMInBytes(strings.TrimSuffix(strings.ToLower(text), "i"))
		if err == nil && n >= 1 && n <= 1<<52 {
			return n, nil
		}
	}
	return 0, errors.New("use a size such as 512M or 4G")
}

// ParseLarge is Parse for a memory or a disk, where a bare number below a MiB is one whose unit was forgotten.
func ParseLarge(text string) (int64, error) {
	if n, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && n > 0 && n < 1<<20 {
		return 0, fmt.Errorf("a number alone counts bytes; add a unit, as in %[1]vM or %[1]vG", n)
	}
	return Parse(text)
}
