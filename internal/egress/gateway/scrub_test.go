package gateway

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"encoding/binary"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/api"
)

var stars = strings.Repeat("*", len(value))

func TestMaskingDoesNotDependOnWhereAStreamIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := masker{needles: &needles{}}
		m.add("abab", rapid.SampledFrom([]string{"bbaab", "a b"}).Draw(t, "needle"))
		pieces := rapid.SliceOf(rapid.StringOfN(rapid.RuneFrom([]rune("aabb \n")), 0, 6, -1)).Draw(t, "pieces")
		var got []byte
		for _, piece := range pieces {
			got = append(got, m.next([]byte(piece), false)...)
		}
		got = append(got, m.next(nil, true)...)
		require.Equal(t, m.maskText(strings.Join(pieces, "")), string(got))
		require.NotContains(t, string(got), "abab")
	})
}

func TestWhatIsHeldBackSaysNothingOfTheSecret(t *testing.T) {
	for _, guess := range []string{value[:5], "wrong"} {
		m := masker{needles: &needles{}}
		m.add(spellings(value)...)
		assert.Equal(t, "echo ", string(m.next([]byte("echo "+guess), false)))
	}
}

func TestARepeatedSecretIsMaskedHoweverItIsSpelledOrCompressed(t *testing.T) {
	said := []string{value, url.QueryEscape(value), strings.ReplaceAll(value, "/", `\/`)}
	for _, before := range []string{"u:", "us:", "use:"} {
		said = append(said, base64.StdEncoding.EncodeToString([]byte(before+value)))
	}
	encoders := map[string]func(io.Writer) io.WriteCloser{
		"gzip":    func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) },
		"deflate": func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) },
		"zstd":    func(w io.Writer) io.WriteCloser { encoder, _ := zstd.NewWriter(w); return encoder },
	}
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(func(w http.ResponseWriter, r *http.Request) {
			var out io.Writer = responseWriter{ResponseWriter: w}
			if coding := r.URL.RawQuery; coding != "" {
				w.Header().Set("Content-Encoding", coding)
				encoder := encoders[coding](out)
				defer encoder.Close()
				out = encoder
			}
			for piece := range slices.Chunk([]byte(strings.Join(said, " ")), 7) {
				_, _ = out.Write(piece)
			}
		})
		c := w.box("allow *.example.com", token).client(version)
		for _, coding := range []string{"", "gzip", "deflate", "zstd"} {
			// The request holds no secret: the server remembers it.
			words := strings.Fields(do(t, c, "GET", "https://api.example.com/?"+coding, "Range", "bytes=0-3", "Accept-Encoding", "br").body)
			require.Len(t, words, len(said), coding)
			for i, word := range words {
				assert.Len(t, word, len(said[i]))
				assert.Contains(t, word, stars, coding)
			}
			r := <-requests
			assert.Equal(t, "identity", r.Header.Get("Accept-Encoding"))
			assert.NotContains(t, r.Header, "Range")
		}
		do(t, c, "GET", "https://cdn.example.com/", "Range", "bytes=0-3")
		assert.Contains(t, (<-requests).Header, "Range", "other hosts are left alone")
	})
}

func TestWhatCannotBeSearchedIsRefusedUnlessUnscrubbed(t *testing.T) {
	w := newWorld(t)
	w.serve(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/br":
			w.Header().Set("Content-Encoding", "br")
		case "/wide":
			w.Header().Set("Content-Type", "text/plain; charset=UTF-16")
		case "/part":
			w.WriteHeader(http.StatusPartialContent)
		}
		_, _ = io.WriteString(w, value)
	})
	open := token
	open.Unscrubbed = true
	strict, lax := w.box("allow api.example.com", token), w.box("allow api.example.com", open)
	for _, path := range []string{"/br", "/wide", "/part"} {
		refused := strict.get("https://api.example.com" + path)
		assert.Equal(t, http.StatusBadGateway, refused.status)
		assert.Contains(t, refused.body, "cannot be searched for secrets")
		assert.Equal(t, value, lax.get("https://api.example.com"+path).body)
	}
}

func TestASecretGoesOnlyInCredentialHeadersByDefault(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	anywhere := token
	anywhere.Headers = []string{"*"}
	for want, secret := range map[string]api.Secret{placeholder: token, value: anywhere} {
		w.box("allow api.example.com", secret).get("https://api.example.com", "User-Agent", placeholder)
		assert.Equal(t, want, (<-requests).Header.Get("User-Agent"))
	}
}

func envelope(flags byte, text string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(text)))) + text
}

func TestEventsAndMessagesAreScrubbedWithoutDelay(t *testing.T) {
	for media, steps := range map[string][][2]string{
		"text/event-stream": {{"data: " + value + "\n\n", "data: " + stars + "\n\n"}, {"data: s3cret\n\n", "data: s3cret\n\n"}},
		"application/grpc":  {{envelope(0, "a"+value), envelope(0, "a"+stars)}, {envelope(0, "word"), envelope(0, "word")}, {envelope(1, "packed"), ""}},
	} {
		w, next := newWorld(t), make(chan string, 1)
		w.serve(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", media)
			for text := range next {
				_, _ = responseWriter{ResponseWriter: w}.Write([]byte(text))
			}
		})
		b := w.box("allow api.example.com", token)
		next <- steps[0][0]
		response, err := b.client(2).Get("https://api.example.com")
		require.NoError(t, err)
		for i, step := range steps {
			if i > 0 {
				next <- step[0]
			}
			expect(t, response.Body, step[1])
		}
		close(next)
		rest, err := io.ReadAll(response.Body)
		assert.Empty(t, rest)
		assert.Equal(t, media == "application/grpc", err != nil, "a compressed message ends the stream")
		require.NoError(t, response.Body.Close())
	}
}

func TestWebSocketMessagesAreScrubbedAcrossFrames(t *testing.T) {
	const text, ping = 1, 9
	long := strings.Repeat(" ", scrubPiece-5)
	w := newWorld(t)
	requests := w.serve(func(w http.ResponseWriter, _ *http.Request) {
		c, _, _ := http.NewResponseController(w).Hijack()
		defer c.Close()
		_, _ = c.Write(slices.Concat([]byte("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"),
			webSocketFrame(text, []byte("a "+value[:9])), webSocketFrame(wsFinal|ping, []byte(value)), webSocketFrame(wsFinal, []byte(value[9:])),
			webSocketFrame(wsFinal|text, []byte(long+value)), webSocketFrame(wsFinal|0x40|text, []byte("deflated"))))
	})
	c := w.box("allow api.example.com", token).dialTLS("api.example.com", "443")
	say(t, c, "GET / HTTP/1.1\r\nHost: api.example.com\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n")
	skipHeader(t, c, "HTTP/1.1 101")
	assert.NotContains(t, (<-requests).Header, "Sec-Websocket-Extensions")
	got, _ := io.ReadAll(c)
	assert.True(t, bytes.Equal(slices.Concat(
		webSocketFrame(text, []byte("a ")), webSocketFrame(wsFinal|ping, []byte(stars)), webSocketFrame(wsFinal, []byte(stars)),
		webSocketFrame(text, []byte(long)), webSocketFrame(wsFinal, []byte(stars))), got), "%.100q", got)
}

func FuzzScrubbedFrames(f *testing.F) {
	f.Add(webSocketFrame(wsFinal|1, []byte(value)), true)
	f.Add([]byte(envelope(0, value)), false)
	var n needles
	n.add(value)
	f.Fuzz(func(t *testing.T, wire []byte, webSocket bool) {
		body := &scrubbed{masker: masker{needles: &n}, source: bytes.NewReader(wire), refused: func(error) {}}
		body.fill = body.envelopes
		if webSocket {
			body.fill = body.webSocket
		}
		got, _ := io.ReadAll(body)
		require.LessOrEqual(t, len(got), 2*len(wire))
	})
}
