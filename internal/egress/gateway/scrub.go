package gateway

import (
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strings"

	"github.com/klauspost/compress/zstd"
)

const (
	scrubPiece = 32 << 10
	// maxZstdWindow is the most that RFC 9659 lets a response ask for.
	maxZstdWindow = 8 << 20
)

// A scrubber keeps the secrets that are bound to a host out of that host's responses. It
// does so whether or not the request held one, since a server may repeat an earlier one's.
type scrubber struct {
	needles
	// undo holds pairs: what was sent, and what the guest wrote.
	undo []string
	// whole is set unless all its secrets are AWS's. Only a failure repeats those, and S3's
	// clients need objects as they are stored, and in ranges.
	whole bool
}

// scrubberFor returns nil if the request's host can be given no secret to scrub.
func (r *Rules) scrubberFor(request request, undo []string) *scrubber {
	s := &scrubber{undo: undo}
	for _, c := range r.secrets {
		if len(c.spellings) > 0 && c.hosts.Lookup(request.name).Allowed {
			s.add(c.spellings...)
			s.whole = s.whole || !c.isAWS()
		}
	}
	if len(s.texts) == 0 {
		return nil
	}
	return s
}

// unscrubbable says why a response cannot be searched for secrets.
type unscrubbable string

func (u unscrubbable) Error() string {
	return "the response cannot be searched for secrets, since it " + string(u) + "; to pass it on, mark this host's secrets unscrubbed"
}

// request asks for a response that can be searched.
func (s *scrubber) request(h http.Header) {
	if s == nil || !s.whole {
		return
	}
	for name := range h {
		switch cgiName(name) {
		// Ranges would fetch a secret a piece at a time.
		case "range", "if-range", "request-range", "x-ms-range", "accept-charset", "accept-encoding",
			"sec-websocket-extensions", "grpc-accept-encoding", "connect-accept-encoding":
			delete(h, name)
		}
	}
	h.Set("Accept-Encoding", "identity")
}

// header puts placeholders back where what was sent is repeated, and masks the rest.
func (s *scrubber) header(h http.Header) {
	if s == nil {
		return
	}
	replacer := strings.NewReplacer(s.undo...)
	for name, values := range h {
		for i := range values {
			values[i] = s.maskText(replacer.Replace(values[i]))
		}
		// net/http has changed the case of a name.
		for _, text := range s.texts {
			if len(name) >= len(text) && strings.Contains(strings.ToLower(name), strings.ToLower(string(text))) {
				delete(h, name)
			}
		}
	}
}

// response has the body scrubbed as it is read, or refuses it. refused hears of a part
// that turns out later not to be searchable.
func (s *scrubber) response(r *http.Response, refused func(error)) error {
	if s == nil {
		return nil
	}
	// Each of these is looked at before it can be changed.
	media, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	charset := strings.ToLower(parameters["charset"])
	coding := strings.ToLower(strings.Join(r.Header.Values("Content-Encoding"), ","))
	s.header(r.Header)
	s.header(r.Trailer)
	if !s.whole && r.StatusCode < http.StatusMultipleChoices {
		return nil
	}
	r.Header.Del("Accept-Ranges")

	body := &scrubbed{masker: masker{needles: &s.needles}, source: r.Body, refused: refused}
	body.fill = body.plain
	switch socket, upgraded := r.Body.(io.ReadWriteCloser); {
	case r.StatusCode == http.StatusSwitchingProtocols && upgraded:
		if r.Header.Get("Sec-WebSocket-Extensions") != "" {
			return unscrubbable("uses a WebSocket extension")
		}
		body.fill = body.webSocket
		r.Body = struct {
			io.Reader
			io.WriteCloser
		}{body, socket}
		return nil
	case r.Body == http.NoBody || r.Request.Method == http.MethodHead || r.ContentLength == 0:
		return nil
	case r.StatusCode == http.StatusPartialContent:
		return unscrubbable("is a part of something")
	case strings.HasPrefix(charset, "utf-16") || strings.HasPrefix(charset, "utf-32"):
		return unscrubbable("is in UTF-16 or UTF-32")
	case strings.HasPrefix(media, "application/grpc-web-text"):
	case strings.HasPrefix(media, "application/grpc") || strings.HasPrefix(media, "application/connect+"):
		body.fill = body.envelopes
	}
	if coding != "" && coding != "identity" {
		body.decode = decoders[coding]
		if body.decode == nil {
			return unscrubbable(fmt.Sprintf("has the encoding %.20q", s.maskText(coding)))
		}
		r.ContentLength = -1
		r.Header.Del("Content-Length")
		r.Header.Del("Content-Encoding")
	}
	r.Body = struct {
		io.Reader
		io.Closer
	}{body, r.Body}
	return nil
}

// decoders is for servers that compress though they were asked not to.
var decoders = map[string]func(io.Reader) (io.Reader, error){
	"gzip":    func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"deflate": func(r io.Reader) (io.Reader, error) { return zlib.NewReader(r) },
	"zstd": func(r io.Reader) (io.Reader, error) {
		// Without concurrency it starts no goroutine, and so needs no closing.
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	},
}

// scrubbed is a body with its secrets masked.
type scrubbed struct {
	masker
	source  io.Reader
	decode  func(io.Reader) (io.Reader, error) // put off until the first read, which may wait
	fill    func() error                       // reads some of source, and sets ready
	refused func(error)

	buffer, ready []byte
	frame         frame
	err           error
}

func (b *scrubbed) Read(p []byte) (int, error) {
	if b.buffer == nil {
		b.buffer = make([]byte, scrubPiece)
		if b.decode != nil {
			b.source, b.err = b.decode(b.source)
		}
	}
	for len(b.ready) == 0 && b.err == nil {
		b.err = b.fill()
		if _, ok := b.err.(unscrubbable); ok { //nolint:errorlint // fill returns it bare
			b.refused(b.err)
		}
	}
	n := copy(p, b.ready)
	b.ready = b.ready[n:]
	if len(b.ready) > 0 {
		return n, nil
	}
	return n, b.err
}

// plain drops what it has held back if the body is cut short.
func (b *scrubbed) plain() error {
	n, err := b.source.Read(b.buffer)
	b.ready = b.next(b.buffer[:n], err == io.EOF)
	return err
}
