package gateway

import (
	"bytes"
	"encoding/base64"
	"net/url"
	"slices"
	"strings"
)

// MinScrubBytes is the shortest value that can be scrubbed. A shorter one would be
// found by chance, and where it was masked would give it away.
const MinScrubBytes = 8

// spellings returns the ways in which a server is likely to repeat any of the values.
func spellings(values ...string) (all []string) {
	for _, value := range values {
		all = append(all, spell(value)...)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func spell(value string) []string {
	plainJSON := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\t", `\t`).Replace(value)
	all := []string{value, url.QueryEscape(value), url.PathEscape(value), escapeJSON(value), plainJSON, strings.ReplaceAll(plainJSON, "/", `\/`)}
	// Inside longer base64, a value starts at one of three places in a group. The
	// characters at its ends depend on its neighbours too.
	for before := range 3 {
		padded := append(make([]byte, before), value...)
		first, end := (before*8+5)/6, len(padded)*8/6
		for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
			text := encoding.EncodeToString(padded)[first:end]
			all = append(all, text, url.QueryEscape(text), strings.ReplaceAll(text, "/", `\/`))
		}
	}
	return all
}

// needles is what must not reach a guest.
type needles struct {
	texts   [][]byte
	longest int
	// wide is set if one has a byte that is not in tokenBytes.
	wide bool
}

const tokenBytes = `ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.~+/=%\`

func (n *needles) add(texts ...string) {
	for _, text := range texts {
		n.texts = append(n.texts, []byte(text))
		n.longest = max(n.longest, len(text))
		n.wide = n.wide || strings.Trim(text, tokenBytes) != ""
	}
}

// mayHold reports whether a needle could have the byte. No header's value has a line break.
func (n *needles) mayHold(b byte) bool {
	if n.wide {
		return b >= ' ' || b == '\t'
	}
	return strings.IndexByte(tokenBytes, b) >= 0
}

// mask overwrites in out each needle that is in raw. Lengths stay as they are, and so
// does any framing around them.
func (n *needles) mask(out, raw []byte) {
	for _, text := range n.texts {
		for from, done := 0, 0; ; from++ {
			at := bytes.Index(raw[from:], text)
			if at < 0 {
				break
			}
			from += at
			for done = max(done, from); done < from+len(text); done++ {
				out[done] = '*'
			}
		}
	}
}

func (n *needles) maskText(text string) string {
	out := []byte(text)
	n.mask(out, []byte(text))
	return string(out)
}

// A masker masks needles in a stream, wherever it is cut.
//
// It holds back the end of a word, whether or not that starts like a needle. Otherwise
// a guest that has its own guesses echoed could learn a secret from the delays.
type masker struct {
	*needles
	raw, masked []byte
	passed      int // how much of them the last call returned
}

// next takes more of the stream, and returns what can be passed on, which is good until
// the next call. With last, that is all of it.
func (m *masker) next(data []byte, last bool) []byte {
	m.raw = append(slices.Delete(m.raw, 0, m.passed), data...)
	m.masked = append(slices.Delete(m.masked, 0, m.passed), data...)
	m.mask(m.masked, m.raw)
	m.passed = len(m.raw)
	for !last && m.passed > 0 && len(m.raw)-m.passed < m.longest-1 && m.mayHold(m.raw[m.passed-1]) {
		m.passed--
	}
	return m.masked[:m.passed]
}
