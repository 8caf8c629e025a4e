package remote

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// mockIssuers points every source of keys at a mock, whose keys are about to expire, and sets none up.
func mockIssuers(t *testing.T) (url string) {
	var issued atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		expires := time.Now().Add(-time.Second).UTC().Format(time.RFC3339)
		switch source, _, _ := strings.Cut(r.URL.Path[1:], "/"); {
		case r.FormValue("WebIdentityToken") == "refused":
			w.WriteHeader(http.StatusForbidden)
		case r.FormValue("WebIdentityToken") != "":
			fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleWithWebIdentityResult><Credentials>
				<AccessKeyId>%s</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>%s</Expiration>
				</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`, r.FormValue("WebIdentityToken"), expires)
		case r.Method == http.MethodPut, strings.HasSuffix(r.URL.Path, "/security-credentials/"):
			fmt.Fprint(w, "word")
		default:
			fmt.Fprintf(w, `{"Code":"Success","AccessKeyId":"%s-%d","SecretAccessKey":"s","Token":"t","Expiration":%q}`, source, issued.Add(1), expires)
		}
	}))
	t.Cleanup(server.Close)
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", filepath.Join(t.TempDir(), "credentials"))
	t.Setenv("AWS_ENDPOINT_URL_STS", server.URL)
	t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.URL)
	return server.URL
}

// signerOf returns a function that makes a request, and says whose key signed it.
func signerOf(t *testing.T, change func(*Config)) func() (string, error) {
	var signer atomic.Value
	c := mockS3(t, func(w http.ResponseWriter, r *http.Request) {
		_, scope, _ := strings.Cut(r.Header.Get("Authorization"), "Credential=")
		key, _, _ := strings.Cut(scope, "/")
		signer.Store(key)
		w.WriteHeader(http.StatusNoContent)
	})
	c.Timeout, c.Ambient = time.Minute, true
	change(&c)
	b, err := openBucket(&c)
	require.NoError(t, err)
	t.Cleanup(b.close)
	return func() (string, error) {
		signer.Store("no request")
		err := b.remove(t.Context(), "key")
		return signer.Load().(string), err
	}
}

func TestKeysComeFromTheFirstSourceThatIsSetUpAndAreRenewed(t *testing.T) {
	url, ambient := mockIssuers(t), func(*Config) {}
	expect := func(sign func() (string, error), want ...string) {
		t.Helper()
		for _, key := range want {
			signer, err := sign()
			require.NoError(t, err)
			assert.Equal(t, key, signer)
		}
	}
	expect(signerOf(t, func(c *Config) { c.Ambient = false }), "")
	expect(signerOf(t, ambient), "latest-1", "latest-2")
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	expect(signerOf(t, ambient), "")
	t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url+"/container")
	expect(signerOf(t, ambient), "container-3", "container-4")
	require.NoError(t, os.WriteFile(os.Getenv("AWS_SHARED_CREDENTIALS_FILE"), []byte("[default]\r\naws_access_key_id = file\r\naws_secret_access_key = s\r\n"), 0o600))
	expect(signerOf(t, ambient), "file")

	token := filepath.Join(t.TempDir(), "token")
	t.Setenv("AWS_WEB_IDENTITY_TOKEN_FILE", token)
	t.Setenv("AWS_ROLE_ARN", "arn:aws:iam::0:role/example")
	sign := signerOf(t, ambient)
	for _, rotated := range []string{"first", "second"} {
		require.NoError(t, os.WriteFile(token, []byte(rotated), 0o600))
		expect(sign, rotated)
	}
	require.NoError(t, os.WriteFile(token, []byte("refused"), 0o600))
	signer, err := sign()
	require.Error(t, err)
	assert.Equal(t, "no request", signer, "it does not go on as another")
	expect(signerOf(t, func(c *Config) { c.AccessKey, c.SecretKey = "given", "s" }), "given")
}
