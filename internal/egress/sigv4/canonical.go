package sigv4

import (
	"cmp"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A style is one of the ways in which signers spell a request's target.
type style struct{ path, parameter func(string) string }

// styles has S3's way first, which is the path as it is. Other services want it
// cleaned, and escaped a second time.
func styles() (all []style) {
	same := func(s string) string { return s }
	for _, parameter := range []func(string) string{escapeAfresh, same} {
		for _, path := range []func(string) string{same, escapeCleanPath, escapePath, escapePathAfresh} {
			all = append(all, style{path, parameter})
		}
	}
	return all
}

// escape leaves only the unreserved bytes of RFC 3986.
func escape(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }

func escapeAfresh(s string) string {
	if plain, err := url.QueryUnescape(s); err == nil {
		s = plain
	}
	return escape(s)
}

func escapePath(s string) string { return strings.ReplaceAll(escape(s), "%2F", "/") }

func escapePathAfresh(s string) string {
	if plain, err := url.PathUnescape(s); err == nil {
		s = plain
	}
	return escapePath(s)
}

func escapeCleanPath(s string) string {
	clean := path.Clean(s)
	if strings.HasSuffix(s, "/") && clean != "/" {
		clean += "/"
	}
	return escapePath(clean)
}

func (st style) query(raw string) string {
	var pairs [][2]string
	for pair := range strings.FieldsFuncSeq(raw, func(r rune) bool { return r == '&' }) {
		name, value, _ := strings.Cut(pair, "=")
		pairs = append(pairs, [2]string{st.parameter(name), st.parameter(value)})
	}
	slices.SortFunc(pairs, func(a, b [2]string) int { return cmp.Or(cmp.Compare(a[0], b[0]), cmp.Compare(a[1], b[1])) })
	joined := make([]string, len(pairs))
	for i, pair := range pairs {
		joined[i] = pair[0] + "=" + pair[1]
	}
	return strings.Join(joined, "&")
}

// headerValue also has those that net/http keeps outside the header.
func headerValue(r *http.Request, name string) string {
	switch name {
	case "host":
		return r.Host
	case "content-length":
		return strconv.FormatInt(r.ContentLength, 10)
	case "transfer-encoding":
		return strings.Join(r.TransferEncoding, ",")
	}
	var values []string
	for _, value := range r.Header.Values(name) {
		values = append(values, strings.Join(strings.FieldsFunc(value, func(r rune) bool { return r == ' ' || r == '\t' }), " "))
	}
	return strings.Join(values, ",")
}

// canonical returns the text whose hash is signed. No part of a request that net/http has
// read can hold a line break, so none can pass for another.
func (s *Signature) canonical(r *http.Request, path string, headers []string) []byte {
	lines := []string{r.Method, s.style.path(path), s.style.query(r.URL.RawQuery)}
	for _, name := range headers {
		lines = append(lines, name+":"+headerValue(r, name))
	}
	lines = append(lines, "", strings.Join(headers, ";"), s.payload)
	return []byte(strings.Join(lines, "\n"))
}
