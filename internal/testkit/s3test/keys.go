package s3test

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"net/http"
	"regexp"
	"strings"
)

// Keys are AWS credentials.
type Keys struct{ ID, Secret, Token string }

var authorization = regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=([^/]+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(.+)$`)

// HaveSigned checks a request's signature, for mocks of what the server lacks: session tokens,
// and services other than S3. It reads the body.
func (k Keys) HaveSigned(r *http.Request) bool {
	given := authorization.FindStringSubmatch(r.Header.Get("Authorization"))
	if given == nil || given[1] != k.ID || r.Header.Get("X-Amz-Security-Token") != k.Token {
		return false
	}
	scope, headers, signature := given[2], given[3], given[4]
	body, _ := io.ReadAll(r.Body)
	payload := fmt.Sprintf("%x", sha256.Sum256(body))
	switch declared := r.Header.Get("X-Amz-Content-Sha256"); declared {
	case "", payload:
	case "UNSIGNED-PAYLOAD":
		payload = declared
	default:
		return false
	}

	canonical := fmt.Appendf(nil, "%s\n%s\n%s\n", r.Method, r.URL.EscapedPath(), strings.ReplaceAll(r.URL.Query().Encode(), "+", "%20"))
	all := r.Header.Clone()
	all.Set("Host", r.Host)
	for name := range strings.SplitSeq(headers, ";") {
		canonical = fmt.Appendf(canonical, "%s:%s\n", name, strings.Join(strings.Fields(all.Get(name)), " "))
	}
	canonical = fmt.Appendf(canonical, "\n%s\n%s", headers, payload)
	text := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", r.Header.Get("X-Amz-Date"), scope, sha256.Sum256(canonical))

	key := []byte("AWS4" + k.Secret)
	for _, step := range append(strings.Split(scope, "/"), text) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(step))
		key = mac.Sum(nil)
	}
	return fmt.Sprintf("%x", key) == signature
}

// Hash is SHA-256 as minio-go's signer of chunks takes it.
type Hash struct{ hash.Hash }

// Hasher returns a new Hash.
func Hasher() Hash { return Hash{sha256.New()} }

// Close does nothing.
func (Hash) Close() {}
