package sigv4

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// botocore made both signatures, under the keys "first" and "second".
func TestAPathIsSignedAgainAsServicesOtherThanS3SpellIt(t *testing.T) {
	const (
		path   = "/functions//arn%3Aaws%3Af%20n/invocations/"
		header = Algorithm + " Credential=%s/20260102/eu-west-1/lambda/aws4_request, SignedHeaders=host;x-amz-date, Signature=%s"
		first  = "ca2b852c02c0cae4cbcb9daf65c274255d509c0a3f131268ad9230c7b26eb71c"
		second = "b234166d9f9d80d6f0b74e9d8e77a327a0fc8eade96d3bf477673dfc76a8605b"
	)
	r := httptest.NewRequest(http.MethodPost, "https://lambda.example.com"+path+"?b=%2F&a-b=1&a=2&a=1", nil)
	r.Header.Set(dateHeader, "20260102T030405Z")
	r.Header.Set("Authorization", fmt.Sprintf(header, "old", first))
	s, _ := Match(r, path, []byte("another body"), []string{"first"})
	require.Nil(t, s)
	s, key := Match(r, path, []byte("{}"), []string{"other", "first"})
	require.NotNil(t, s)
	assert.Equal(t, 1, key)
	s.Sign(r, path, "new", "second")
	assert.Equal(t, fmt.Sprintf(header, "new", second), r.Header.Get("Authorization"))
}

func TestASignatureThatLeavesOutTheHostIsNoMatch(t *testing.T) {
	for headers, matches := range map[string]bool{"host;x-amz-date": true, "x-amz-date": false} {
		r := httptest.NewRequest(http.MethodGet, "https://example.com/", nil)
		r.Header.Set(dateHeader, "20260102T030405Z")
		made := Signature{
			Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), scope: "20260102/eu-west-1/s3/aws4_request",
			headers: strings.Split(headers, ";"), payload: hash(nil), style: styles()[0],
		}
		made.Sign(r, "/", "id", "key")
		s, _ := Match(r, "/", nil, []string{"key"})
		assert.Equal(t, matches, s != nil, headers)
	}
}

// upload is the example of signed chunks with a trailer in S3's reference, with these signatures.
func upload(signatures ...any) string {
	return fmt.Sprintf("10000;chunk-signature=%s\r\n"+strings.Repeat("a", 64<<10)+"\r\n400;chunk-signature=%s\r\n"+strings.Repeat("a", 1<<10)+
		"\r\n0;chunk-signature=%s\r\nx-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:%s\r\n\r\n", signatures...)
}

func signChunks(body io.Reader) (string, error) {
	s := Signature{Time: time.Date(2013, 5, 24, 0, 0, 0, 0, time.UTC), scope: "20130524/us-east-1/s3/aws4_request"}
	const seed = "106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e"
	out, err := io.ReadAll(newChunks(io.NopCloser(body), s.signer("wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"), seed, true))
	return string(out), err
}

var blank = strings.Repeat("0", hexBytes)

func TestChunksGetTheSignaturesThatAWSPublishes(t *testing.T) {
	got, err := signChunks(iotest.OneByteReader(strings.NewReader(upload(blank, blank, blank, blank))))
	require.NoError(t, err)
	assert.True(t, got == upload(
		"b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2", "1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
		"2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992", "d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435"))
}

func TestBadChunksAreRefused(t *testing.T) {
	whole := upload(blank, blank, blank, blank)
	chunk := func(size int) string {
		return fmt.Sprintf("%x%s%s\r\n%s\r\n", size, chunkMark, blank, make([]byte, size))
	}
	_, err := signChunks(strings.NewReader(chunk(maxChunkBytes) + whole))
	require.NoError(t, err)
	for i, body := range []string{
		"", whole[:100], whole[:len(whole)-10], upload("short", blank, blank, blank), strings.Replace(whole, "400;", "3ff;", 1),
		chunk(maxChunkBytes+1) + whole, whole + strings.Repeat("\n", maxTrailerBytes),
	} {
		_, err := signChunks(strings.NewReader(body))
		assert.ErrorIs(t, err, ErrChunk, i)
	}
}

func FuzzChunks(f *testing.F) {
	f.Add("1" + chunkMark + blank + "\r\na\r\n0" + chunkMark + blank + "\r\na:b\n\r\n" + trailerMark + blank + "\r\n\r\n")
	f.Fuzz(func(t *testing.T, body string) {
		if got, err := signChunks(strings.NewReader(body)); err == nil {
			require.Len(t, got, len(body))
		}
	})
}
