package rpc

import (
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// A few bytes of JSON can decode to a hundred, so a request is measured first.
const (
	maxValues  = 1 << 16
	maxObjects = 1 << 12
)

// checkBounds refuses JSON that would cost much to decode, or whose text decoding
// would change. It leaves any other fault to the decoder.
func checkBounds(data []byte) error {
	notText := Errorf(InvalidArgument, "the request has text that is not UTF-8")
	if !utf8.Valid(data) {
		return notText
	}
	values, objects, quoted := 1, 0, false
	for i := 0; i < len(data); i++ {
		switch b := data[i]; {
		case b == '"':
			quoted = !quoted
		case b == '\\':
			// Python writes a byte that is not UTF-8 as half of a surrogate pair.
			if first := escaped(data[i:]); utf16.IsSurrogate(first) {
				i += len(`\uXXXX`)
				if utf16.DecodeRune(first, escaped(data[i:])) == utf8.RuneError {
					return notText
				}
			}
			i++
		case quoted:
		case b == ',':
			values++
		case b == '{':
			objects++
		}
	}
	if values > maxValues || objects > maxObjects {
		return Errorf(InvalidArgument, "a request has at most %d values, of which %d may be objects", maxValues, maxObjects)
	}
	return nil
}

// escaped returns the code of a \u escape at the start of data, or 0.
func escaped(data []byte) rune {
	if len(data) < len(`\uXXXX`) || string(data[:2]) != `\u` {
		return 0
	}
	code, _ := strconv.ParseUint(string(data[2:6]), 16, 16) // the decoder refuses a bad one
	return rune(code)
}
