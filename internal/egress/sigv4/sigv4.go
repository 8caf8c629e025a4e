// Package sigv4 signs a request again, under AWS's Signature Version 4, with another key.
//
// An SDK's signer cannot do that. It picks the headers and the spelling of the path by itself,
// and only the request's first signer knew which its service wants. So [Match] finds what was
// signed and how, by checking the first signature, and [Signature.Sign] does the same.
//
// The request is hostile. Every signature that is made covers the request's own host.
package sigv4

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

// Algorithm starts the Authorization header.
const Algorithm = "AWS4-HMAC-SHA256"

const (
	dateHeader, dateLayout = "X-Amz-Date", "20060102T150405Z"

	// payloadHeader holds the body's hash, or one of the words below.
	payloadHeader       = "X-Amz-Content-Sha256"
	unsigned            = "UNSIGNED-PAYLOAD"
	unsignedChunks      = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
	signedChunks        = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
	signedChunksTrailer = signedChunks + "-TRAILER"

	hexBytes = 2 * sha256.Size // of a hash or a signature
)

// Signature describes how a request was signed.
type Signature struct {
	KeyID string
	Time  time.Time
	// Presigns is set if the query is a presigned URL's. The signature could serve for that, and last a week.
	Presigns bool

	scope   string // DAY/REGION/SERVICE/aws4_request
	headers []string
	payload string
	style   style
	value   string
}

// NeedsBody reports whether a signature covers a body whose hash it does not give.
func NeedsBody(h http.Header) bool {
	return strings.HasPrefix(h.Get("Authorization"), Algorithm+" ") && h.Get(payloadHeader) == ""
}

// Match finds which of the keys has signed a request that a server has read. It returns nil
// if none has. path is as it was written, and body counts only if [NeedsBody].
func Match(r *http.Request, path string, body []byte, keys []string) (_ *Signature, key int) {
	if len(keys) == 0 {
		return nil, 0
	}
	s := parse(r.Header)
	if s == nil {
		return nil, 0
	}
	if s.payload == "" {
		s.payload = hash(body)
	}
	var signers []signer
	for _, key := range keys {
		signers = append(signers, s.signer(key))
	}
	for _, style := range styles() {
		s.style = style
		digest := hash(s.canonical(r, path, s.headers))
		if i := slices.IndexFunc(signers, func(k signer) bool { return k.sign(Algorithm, digest) == s.value }); i >= 0 {
			s.Presigns = strings.Contains(style.query(r.URL.RawQuery), "X-Amz-Credential=")
			return s, i
		}
	}
	return nil, 0
}

func parse(h http.Header) *Signature {
	list, ok := strings.CutPrefix(h.Get("Authorization"), Algorithm+" ")
	signed, err := time.Parse(dateLayout, h.Get(dateHeader))
	if !ok || err != nil {
		return nil
	}
	s := &Signature{Time: signed, payload: h.Get(payloadHeader)}
	for field := range strings.SplitSeq(list, ",") {
		switch name, value, _ := strings.Cut(strings.TrimSpace(field), "="); name {
		case "Credential":
			s.KeyID, s.scope, _ = strings.Cut(value, "/")
		case "SignedHeaders":
			s.headers = strings.Split(strings.ToLower(value), ";")
		case "Signature":
			s.value = value
		}
	}
	// A repeated name would have its value hashed as many times.
	slices.Sort(s.headers)
	s.headers = slices.Compact(s.headers)
	scope := strings.Split(s.scope, "/")
	if len(scope) != 4 || scope[0] != signed.Format("20060102") || !slices.Contains(s.headers, "host") ||
		slices.ContainsFunc(s.headers, func(name string) bool { return !httpguts.ValidHeaderFieldName(name) }) {
		return nil
	}
	return s
}

// CanSign is false for payloads that hold signatures of other kinds, such as streams of events.
func (s *Signature) CanSign() bool {
	return len(s.payload) == hexBytes || slices.Contains([]string{unsigned, unsignedChunks, signedChunks, signedChunksTrailer}, s.payload)
}

// SetBody is for a request whose body has been changed.
func (s *Signature) SetBody(h http.Header, body []byte) {
	if len(s.payload) != hexBytes {
		return
	}
	s.payload = hash(body)
	if h.Get(payloadHeader) != "" {
		h.Set(payloadHeader, s.payload)
	}
}

// Sign signs a request that a client is about to send, and returns the signature. Signed
// chunks in its body are signed again as they are read, which may fail with [ErrChunk].
func (s *Signature) Sign(r *http.Request, path, keyID, key string) string {
	headers := slices.DeleteFunc(slices.Clone(s.headers), func(name string) bool { return !willBeSent(r, name) })
	k := s.signer(key)
	value := k.sign(Algorithm, hash(s.canonical(r, path, headers)))
	r.Header.Set("Authorization", Algorithm+" Credential="+keyID+"/"+s.scope+", SignedHeaders="+strings.Join(headers, ";")+", Signature="+value)
	if r.Body != nil && (s.payload == signedChunks || s.payload == signedChunksTrailer) {
		r.Body = newChunks(r.Body, k, value, s.payload == signedChunksTrailer)
	}
	return value
}

// willBeSent is false for the headers that net/http may leave out.
func willBeSent(r *http.Request, name string) bool {
	switch name {
	case "host":
		return true
	case "content-length":
		return r.ContentLength > 0
	case "transfer-encoding":
		return false
	}
	return len(r.Header.Values(name)) > 0
}

// A signer is a key, narrowed to one time and scope.
type signer struct {
	key         []byte
	time, scope string
}

func (s *Signature) signer(key string) signer {
	k := signer{[]byte("AWS4" + key), s.Time.Format(dateLayout), s.scope}
	for part := range strings.SplitSeq(s.scope, "/") {
		k.key = k.mac(part)
	}
	return k
}

func (k signer) mac(text string) []byte {
	h := hmac.New(sha256.New, k.key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

func (k signer) sign(kind string, lines ...string) string {
	return hex.EncodeToString(k.mac(strings.Join(append([]string{kind, k.time, k.scope}, lines...), "\n")))
}

func hash(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}
