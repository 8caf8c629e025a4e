package gateway

import (
	"bytes"
	"encoding/json"
	"mime"
	"net/http"
	"net/url"
	"strings"
)

// In a query or a body, a placeholder counts only as a whole value. After a % or a backslash
// the server would misread the secret's first bytes, and might repeat the rest past the
// scrubber. After a semicolon, some servers would take it for another parameter's.

type bodyFormat int

const (
	otherBody bodyFormat = iota
	formBody
	jsonBody
)

func formatOf(h http.Header) bodyFormat {
	if len(h["Content-Type"]) != 1 || len(h["Content-Encoding"]) > 0 {
		return otherBody
	}
	switch media, _, _ := mime.ParseMediaType(h.Get("Content-Type")); {
	case media == "application/x-www-form-urlencoded":
		return formBody
	case media == "application/json" || strings.HasSuffix(media, "+json"):
		return jsonBody
	}
	return otherBody
}

// escapeField leaves no plus, which not every server reads as a space.
func escapeField(value string) string { return strings.ReplaceAll(url.QueryEscape(value), "+", "%20") }

func escapeJSON(value string) string {
	quoted, _ := json.Marshal(value) // a string cannot fail
	return string(quoted[1 : len(quoted)-1])
}

func (s *swap) inBody(m *message) {
	if !bytes.Contains(m.body, []byte(placeholderPrefix)) {
		return
	}
	before := len(s.used)
	switch formatOf(m.header) {
	case formBody:
		m.body = []byte(s.inPairs(string(m.body), inBody))
	case jsonBody:
		m.body = s.inJSON(m.body)
	}
	if len(s.used) > before {
		s.signing.changeBody(m)
	}
}

// inPairs takes a query or a form. All but the values that it replaces keeps its bytes.
func (s *swap) inPairs(text string, kind placeKind) string {
	if !strings.Contains(text, placeholderPrefix) {
		return text
	}
	var out strings.Builder
	separator := ""
	for pair := range strings.SplitSeq(text, "&") {
		escaped, value, _ := strings.Cut(pair, "=")
		if c := s.secretFor(value); c != nil {
			name, _ := url.QueryUnescape(escaped) // no secret is bound to an empty name
			pair = escaped + "=" + escapeField(s.choose(c, place{kind, name}))
		}
		out.WriteString(separator)
		out.WriteString(pair)
		separator = "&"
	}
	return out.String()
}

// inJSON edits the text in place, since encoding it again could change its order and its numbers.
func (s *swap) inJSON(text []byte) []byte {
	// This also bounds the depth.
	if !json.Valid(text) {
		return text
	}
	var out []byte
	copied := 0
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	walkJSON(decoder, nil, func(keys []string, value string) {
		c := s.secretFor(value)
		end := int(decoder.InputOffset()) - len(`"`)
		if c == nil || s.refusal != "" || !bytes.HasSuffix(text[:end], []byte(`"`+value)) {
			return
		}
		out = append(out, text[copied:end-len(value)]...)
		out = append(out, escapeJSON(s.choose(c, place{inBody, strings.Join(keys, ".")}))...)
		copied = end
	})
	return append(out, text[copied:]...)
}

// walkJSON reads one valid value, and visits each string in it with the keys that lead there.
func walkJSON(d *json.Decoder, keys []string, visit func(keys []string, value string)) {
	switch token, _ := d.Token(); token := token.(type) {
	case string:
		visit(keys, token)
	case json.Delim:
		if token == '{' {
			keys = append(keys, "")
		}
		for d.More() {
			if token == '{' {
				key, _ := d.Token()
				keys[len(keys)-1], _ = key.(string)
			}
			walkJSON(d, keys, visit)
		}
		_, _ = d.Token() // the closing bracket
	}
}
