package gateway

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7/pkg/signer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

const bucketURL = "https://s3.example.com/bucket"

var (
	realKeys  = s3test.Keys{ID: "s3cret-key-id", Secret: "s3cret/key+0123", Token: "s3cret/token+0123=="}
	guestKeys = s3test.Keys{ID: Placeholder("AWS_ACCESS_KEY_ID"), Secret: Placeholder("AWS_SECRET_ACCESS_KEY"), Token: Placeholder("AWS_SESSION_TOKEN")}
)

func awsSecrets(k s3test.Keys) []api.Secret {
	hosts := []string{"s3.example.com/bucket"}
	all := []api.Secret{{Name: "AWS_ACCESS_KEY_ID", Value: k.ID, Hosts: hosts}, {Name: "AWS_SECRET_ACCESS_KEY", Value: k.Secret, Hosts: hosts}}
	if k.Token != "" {
		all = append(all, api.Secret{Name: "AWS_SESSION_TOKEN", Value: k.Token, Hosts: hosts})
	}
	return all
}

// signed takes headers as name and value in turn.
func signed(t *testing.T, k s3test.Keys, method, url, body string, headers ...string) *http.Request {
	r, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	require.NoError(t, err)
	r.Header.Set("X-Amz-Content-Sha256", fmt.Sprintf("%x", sha256.Sum256([]byte(body))))
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	return signer.SignV4(*r, k.ID, k.Secret, k.Token, "us-east-1")
}

// checkSignature answers as S3 does, which quotes a request that it refuses.
func checkSignature(w http.ResponseWriter, r *http.Request) {
	if !realKeys.HaveSigned(r) || r.URL.Query().Has("refuse") {
		w.WriteHeader(http.StatusForbidden)
		_, _ = fmt.Fprintf(w, "%s\n%s\n% [2]x", r.Header.Get("Authorization"), r.Header.Get(tokenHeader))
		return
	}
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader("0123456789"))
}

func TestARequestIsSignedAgainAsItIsSent(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(checkSignature)
		b := w.box("allow s3.example.com", awsSecrets(realKeys)...)
		c := b.client(version)
		plainID := guestKeys
		plainID.ID = realKeys.ID
		// This is how services other than S3 sign: no header has the body's hash.
		hashless := signed(t, s3test.Keys{}, "POST", bucketURL, "Action=Get", tokenHeader, guestKeys.Token)
		for want, r := range map[string]*http.Request{
			"200 0123456789": signed(t, guestKeys, "PUT", bucketURL+"/a%20b%2B%C3%A9//c?z=1&a=%2F%20&acl", "body", "X-Amz-Meta-A", "b   c"),
			"206 23":         signed(t, guestKeys, "GET", bucketURL, "", "Range", "bytes=2-3", "X-Amz-Content-Sha256", "UNSIGNED-PAYLOAD"),
			"206 4":          signed(t, plainID, "GET", "https://S3.example.com/bucket", "", "Range", "bytes=4-4", "X-Forwarded-Host", "other.example.com"),
			"200 0":          signer.SignV4STS(*hashless, guestKeys.ID, guestKeys.Secret, "us-east-1"),
		} {
			got := exchangeWith(t, c, r)
			assert.Regexp(t, "^"+want, fmt.Sprint(got.status, " ", got.body))
			assert.NotContains(t, fmt.Sprint((<-requests).Header), realKeys.Secret)
			e := b.await(api.EventRequest, true)
			assert.Subset(t, e.Secrets, []string{"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"})
			assert.Empty(t, e.Withheld)
		}

		got := exchangeWith(t, c, signed(t, guestKeys, "GET", bucketURL+"?refuse", ""))
		require.Equal(t, 403, got.status)
		_, signature, _ := strings.Cut((<-requests).Header.Get("Authorization"), "Signature=")
		for _, hidden := range []string{"s3cret", fmt.Sprintf("% x", "s3cret"), signature} {
			assert.NotContains(t, got.body, hidden)
		}
	})
}

func TestASignatureCoversAnotherSecretInTheBody(t *testing.T) {
	w := newWorld(t)
	w.serve(checkSignature)
	inBody := api.Secret{Name: "TOKEN", Value: value, Hosts: []string{"s3.example.com"}, Body: []string{"password"}}
	b := w.box("allow s3.example.com", append(awsSecrets(realKeys), inBody)...)
	got := exchangeWith(t, b.client(1), signed(t, guestKeys, "POST", bucketURL, "password="+placeholder, "Content-Type", formType, "Range", "bytes=0-0"))
	assert.Equal(t, "0123456789", got.body, "and that secret's scrubbing takes the range out of both")
	assert.Contains(t, b.await(api.EventRequest, true).Secrets, "TOKEN")
}

func TestNothingIsSignedForAnotherHostOrPathOrKey(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	c := w.box("allow *.example.com", awsSecrets(realKeys)...).client(1)
	// A key's ID in the open shows that it is the key's own binding that decides.
	open := s3test.Keys{ID: realKeys.ID, Secret: guestKeys.Secret}
	for _, r := range []*http.Request{
		signed(t, guestKeys, "GET", "https://other.example.com/bucket", ""),
		signed(t, open, "GET", "https://other.example.com/bucket", ""),
		signed(t, open, "GET", "https://s3.example.com/other", ""),
		signed(t, open, "GET", "http://s3.example.com/bucket", ""),
		signed(t, s3test.Keys{ID: "own", Secret: "the guest's own", Token: "too"}, "GET", bucketURL, ""),
	} {
		assert.Equal(t, 200, exchangeWith(t, c, r).status)
		got := <-requests
		assert.Equal(t, r.Header.Get("Authorization"), got.Header.Get("Authorization"))
		assert.Equal(t, r.Header.Get(tokenHeader), got.Header.Get(tokenHeader))
	}
	do(t, c, "GET", bucketURL, "X-Api-Key", guestKeys.Secret, "Cookie", guestKeys.ID)
	assert.NotContains(t, fmt.Sprint((<-requests).Header), "s3cret")
}

func TestWhatCannotBeSignedIsRefusedWithTheReason(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box("allow s3.example.com", awsSecrets(realKeys)...)
	bare := func() http.Request { return *signed(t, s3test.Keys{}, "GET", bucketURL, "") }
	asymmetric := bare()
	asymmetric.Header.Set("Authorization", "AWS4-ECDSA-P256-SHA256 Credential="+guestKeys.ID+"/20260101/s3/aws4_request")
	chunked := func(at time.Time) *http.Request {
		return signer.StreamingSignV4(signed(t, s3test.Keys{}, "PUT", bucketURL, "data"), guestKeys.ID, guestKeys.Secret, "", "us-east-1", 4, at, s3test.Hasher())
	}
	for want, r := range map[string]*http.Request{
		"presigned URL":      signer.PreSignV4(bare(), guestKeys.ID, guestKeys.Secret, "", "us-east-1", 60),
		"only the header":    signed(t, guestKeys, "GET", bucketURL+"?X-Amz-Credential=a&X-Amz-Expires=604800", ""),
		"not with SigV2":     signer.SignV2(bare(), guestKeys.ID, guestKeys.Secret, false),
		"or SigV4a":          &asymmetric,
		"stream of events":   signed(t, guestKeys, "POST", bucketURL, "", "X-Amz-Content-Sha256", "STREAMING-AWS4-HMAC-SHA256-EVENTS"),
		"no AWS secret-key":  signed(t, s3test.Keys{ID: guestKeys.ID, Secret: "wrong"}, "GET", bucketURL, ""),
		"as an AWS key-id":   signed(t, s3test.Keys{ID: guestKeys.Secret, Secret: guestKeys.Secret}, "GET", bucketURL, ""),
		"AWS session-token":  signed(t, s3test.Keys{ID: guestKeys.ID, Secret: guestKeys.Secret, Token: guestKeys.Secret}, "GET", bucketURL, ""),
		"over 15 minutes":    chunked(time.Now().UTC().Add(time.Hour)),
		"would echo the sec": signed(t, guestKeys, "TRACE", bucketURL, ""),
	} {
		got := exchangeWith(t, b.client(1), r)
		assert.Equal(t, 403, got.status, want)
		assert.Contains(t, got.body, want)
	}

	lost, err := CompileLost(api.Policy{Allow: []api.Rule{{Host: "s3.example.com"}}, Secrets: awsSecrets(realKeys)})
	require.NoError(t, err)
	restored := w.boxOn(w.gateway(setup.Upstream{}), lost, names.Saved{})
	assert.Contains(t, exchangeWith(t, restored.client(1), signed(t, guestKeys, "GET", bucketURL, "")).body, "AWS_SECRET_ACCESS_KEY is gone")
	assert.Empty(t, requests)
}

func TestMalformedChunksFailWithTheReason(t *testing.T) {
	w := newWorld(t)
	w.serve(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	c := w.box("allow s3.example.com", awsSecrets(realKeys)...).client(1)
	got := exchangeWith(t, c, signed(t, guestKeys, "PUT", bucketURL, "not a chunk\r\n", "X-Amz-Content-Sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"))
	assert.Contains(t, got.body, "signed chunks are malformed")
}
