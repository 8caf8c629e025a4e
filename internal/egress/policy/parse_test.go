package policy

import (
	"encoding/binary"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var typed = map[string]string{
	" Example.COM. ":                              "example.com",
	"\ufeffexample.com\r\n":                       "example.com",
	"*.Example.com":                               "*.example.com",
	"HTTPS://example.com/":                        "example.com:443",
	"http://example.com:8080/a%20b/#top":          "example.com:8080 path=/a%20b",
	"https://example.com/simple/*":                "example.com:443 path=/simple",
	"BÜCHER.example":                              "xn--bcher-kva.example",
	"*.bücher。example":                            "*.xn--bcher-kva.example",
	"faß.example":                                 "xn--fa-hia.example",
	"example.com:443,80,81-90,85":                 "example.com:80-90,443",
	"example.com:*":                               "example.com:1-65535",
	"example.com\u00a0Methods=head,get path=/é":   "example.com methods=GET,HEAD path=/%C3%A9",
	"tcp://db.example.com:5432 PASS-THROUGH":      "db.example.com:5432 passthrough",
	"udp://192.0.2.0/24:53":                       "udp://192.0.2.0/24:53",
	"192.0.2.1/32":                                "192.0.2.1",
	"http://192.0.2.1/":                           "tcp://192.0.2.1:80",
	"[::ffff:10.0.0.0/104]:80":                    "10.0.0.0/8:80",
	"https://example.com:8443/@scope/a":           "example.com:8443 path=/@scope/a",
	"PUBLIC":                                      "public",
	"wiki.example.com internal path=/a path=/b/c": "wiki.example.com path=/a path=/b/c internal",
}

func TestRulesAsPeopleTypeThem(t *testing.T) {
	for text, want := range typed {
		r, err := ParseAllow(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, r.String())
	}
	r, err := ParseDeny("https://example.com/")
	require.NoError(t, err)
	assert.Equal(t, "example.com", r.String(), "a denied site is denied on every port")
}

var refused = map[string]string{
	"":                                    "empty",
	"*":                                   `write "public"`,
	"public.":                             "could mean",
	".example.com":                        "leading dot",
	"a*.example.com":                      "whole leading labels",
	"example.com example.org":             "one host",
	"example.com,example.org":             "one for each rule",
	"example.com:0":                       "bad port",
	"example.com:65536":                   "bad port",
	"example.com:":                        "bad port",
	"example.com:90-80":                   "bad port",
	"example.com methods=":                "not an HTTP method",
	"example.com path=":                   "slash",
	"example.com path=/a,/b":              "one path or several",
	"example.com path=/a/../b":            "servers would disagree",
	"example.com/a/*/b":                   "plain path",
	"example.com passthrough methods=GET": "not inspected",
	"example.com readonly":                "unknown option",
	"example.com internal=false":          "unknown option",
	"https://example.com/?key=s3cret":     "query",
	"https://u:s3cret@example.com":        "password",
	"https://u:s3cret/x@example.com":      "password",
	"ftp://example.com":                   "unknown scheme",
	"udp://example.com":                   "by address only",
	"localhost":                           "the sandbox itself",
	"192.0.2.1/24":                        "one address or a range",
	"192.0.2.0/33":                        "not a valid range",
	"192.0.2.1 methods=GET":               "not inspected",
	"http://192.0.2.0/24":                 "not inspected",
	"2130706433":                          "four decimal numbers",
	"0x7f.1":                              "four decimal numbers",
	"010.0.0.1":                           "four decimal numbers",
	"2001:db8::1":                         "no IPv6",
	"b\xfccher.example":                   "UTF-8",
	strings.Repeat("a", 64) + ".com":      "not a host name",
	strings.Repeat("a", MaxRuleBytes+1):   "longer than",
}

func TestAmbiguousRulesAreRefused(t *testing.T) {
	for text, want := range refused {
		_, err := ParseAllow(text)
		require.ErrorIs(t, err, ErrInvalid, text)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestTheGoAPIIsHeldToTheSameRules(t *testing.T) {
	for _, r := range []Rule{
		{}, {Host: "example.com:443"}, {Host: "example.com passthrough"}, {Host: "example.com", Ports: []PortRange{{}}},
		{Host: "example.com", Paths: []string{""}}, {Host: "192.0.2.1", Protocol: "icmp"}, {Host: "public", Internal: true},
	} {
		_, err := Compile(Policy{Allow: []Rule{r}})
		assert.ErrorIs(t, err, ErrInvalid, r)
	}
	p := Policy{Allow: []Rule{{Host: "Example.com.", Methods: []string{"get"}}}}
	m, err := Compile(p)
	require.NoError(t, err)
	p.Allow[0].Methods[0] = "POST"
	assert.True(t, m.Request("example.com", 443, "GET", "/").Allowed)
	assert.False(t, m.Request("example.com", 443, "POST", "/").Allowed)
}

func TestAFlagSurvivesTheShell(t *testing.T) {
	for _, r := range []Rule{{Host: "*.example.com"}, {Host: "example.com", Paths: []string{"/$HOME&a'b"}}} {
		out, err := exec.Command("sh", "-c", "printf '%s\n' "+Flag(r)).Output()
		require.NoError(t, err)
		cleaned, err := clean(r, false)
		require.NoError(t, err)
		assert.Equal(t, "--allow\n"+cleaned.String()+"\n", string(out))
	}
	assert.Empty(t, Flag(Rule{Host: "a; b"}))
}

const sample = "version 1\n# packages\nallow *.example.com methods=GET # read-only\n\nallow bücher.example\n# but\ndeny bad.example.com\n"

func utf16File(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(bom + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	want := Policy{
		Allow: []Rule{{Host: "*.example.com", Methods: []string{"GET"}}, {Host: "xn--bcher-kva.example"}},
		Deny:  []Rule{{Host: "bad.example.com"}},
	}
	for _, text := range []string{
		sample, bom + sample, strings.ToUpper(sample), strings.TrimSpace(sample), strings.ReplaceAll(sample, " ", "\t "),
		strings.ReplaceAll(sample, "\n", "\r\n"), strings.ReplaceAll(sample, "\n", "\r"), strings.ReplaceAll(sample, "\n", "\u2028"),
		utf16File(binary.LittleEndian, sample), utf16File(binary.BigEndian, sample),
	} {
		p, err := ParseFile("f", strings.NewReader(text))
		require.NoError(t, err, "%q", text)
		assert.Equal(t, want, p, "%q", text)
	}
}

func TestFileErrorsGiveTheLine(t *testing.T) {
	var many strings.Builder
	for i := range MaxRules + 1 {
		fmt.Fprintf(&many, "deny n%d.example.com\n", i)
	}
	for text, want := range map[string]string{
		"allow example.com\r\n\r\ndeyn example.org": `f:3: unknown key "deyn"`,
		"example.com":               "f:1: unknown key",
		"version 2":                 "upgrade Bulkhead",
		"\nallow":                   "f:2: rule",
		"deny public":               "f:1: rule",
		"deny example.com internal": "belong on allow rules",
		"allow example.com\nallow example.com:443 passthrough": "f:2: rule",
		"a\x00l\x00l\x00":                   "UTF-8",
		many.String():                       "f:20001: ",
		strings.Repeat("#", MaxFileBytes+1): "larger than 8 MiB",
	} {
		p, err := ParseFile("f", strings.NewReader(text))
		require.ErrorIs(t, err, ErrInvalid)
		assert.ErrorContains(t, err, want)
		assert.Zero(t, p)
	}
}

func FuzzParseRule(f *testing.F) {
	for _, seeds := range []map[string]string{typed, refused} {
		for text := range seeds {
			f.Add(text, false)
		}
	}
	f.Add("[2001:db8::/32]:443", true)
	f.Fuzz(func(t *testing.T, text string, deny bool) {
		r, err := parseOne(text, deny)
		if err != nil {
			return
		}
		again, err := parseOne(r.String(), deny)
		require.NoError(t, err)
		require.Equal(t, r, again, "the canonical form means something else")
	})
}

func FuzzParseFile(f *testing.F) {
	f.Add(sample)
	f.Add(utf16File(binary.LittleEndian, sample))
	f.Add("allow public\ndeny 10.0.0.0/8:1-9\nallow udp://10.0.0.1")
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := ParseFile("f", strings.NewReader(text)); err == nil {
			m, err := Compile(p)
			require.NoError(t, err)
			require.Equal(t, len(p.Allow)+len(p.Deny), m.rules)
		}
	})
}
