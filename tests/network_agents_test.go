//go:build host

package tests

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

// trustOnlyTheGateway is since OpenSSL is slow to read a whole bundle.
const trustOnlyTheGateway = `tac $SSL_CERT_FILE | sed /BEGIN/q | tac >/ca.pem`

func labAWSSecrets(keys s3test.Keys) (secrets []bulkhead.Secret) {
	for name, value := range map[string]string{"AWS_ACCESS_KEY_ID": keys.ID, "AWS_SECRET_ACCESS_KEY": keys.Secret, "AWS_SESSION_TOKEN": keys.Token} {
		if value != "" {
			secrets = append(secrets, bulkhead.Secret{Name: name, Value: value, Hosts: []string{"s3.example.com:443,9000"}})
		}
	}
	return secrets
}

func TestNetworkServesWhatAgentsAskFor(t *testing.T) {
	inLab(t, func(l *lab) {
		box := l.create(open(t, l.config()), debian(), labPolicy(t, ""))
		sh(t, box, trustOnlyTheGateway+"; echo '"+string(l.ca)+"' >/server.pem")
		use := func(t *testing.T, file string, secrets ...bulkhead.Secret) {
			require.NoError(t, box.SetPolicy(t.Context(), labPolicy(t, file, secrets...)))
			l.takeEvents(box)
		}
		const curl = "curl -sS --cacert /ca.pem "

		t.Run("public inspects only a name that has a secret", func(t *testing.T) {
			l.servePublic()
			l.HandleFunc("/key", func(w http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprintln(w, len(r.Header.Get("X-Api-Key"))) })
			use(t, "allow public", bulkhead.Secret{Name: "TOKEN", Value: "123456789", Hosts: []string{"api.example.org"}})
			assert.Equal(t, fmt.Sprint(len(bulkhead.Placeholder("TOKEN")), "\n9"), sh(t, box,
				`curl -sS -H "X-Api-Key: $TOKEN" --cacert /server.pem https://www.example.org/key && `+curl+`-H "X-Api-Key: $TOKEN" https://api.example.org/key`))
			assert.True(t, slices.ContainsFunc(l.takeEvents(box), func(e bulkhead.Event) bool {
				return e.Kind == bulkhead.EventConnect && e.Allowed && e.Host == "www.example.org"
			}))
		})

		t.Run("an address passes a check against request forgery", func(t *testing.T) {
			use(t, "allow www.example.com")
			assert.Equal(t, "True False False False", sh(t, box, `python3 -IS -c 'import ipaddress
a = ipaddress.ip_address("`+labAddress(t, box, "www.example.com")+`")
print(a.is_global, a.is_private, a.is_reserved, a.is_multicast)'`))
		})

		t.Run("SRV and TXT records of an allowed name", func(t *testing.T) {
			use(t, "allow db.example.com:27017 internal passthrough")
			answers := sh(t, box, "busybox nslookup -type=srv _mongodb._tcp.db.example.com; busybox nslookup -type=txt db.example.com")
			assert.Regexp(t, `(?s)27017 shard\.example\.com.*"replicaSet=lab"`, answers)
			assert.Contains(t, labFailure(t, box, "busybox nslookup -type=srv _smuggled._tcp.db.example.com"), "NXDOMAIN")
			lookups, _ := l.seen()
			assert.NotContains(t, fmt.Sprint(lookups), "smuggled")
		})

		t.Run("an npm scope, and a path as it was written", func(t *testing.T) {
			use(t, "allow npm.example.com/@acme internal")
			assert.Contains(t, sh(t, box, curl+"http://npm.example.com/@other%2flib"), "Bulkhead denied")
			sh(t, box, curl+"-f 'https://npm.example.com/@acme%2flib/x|y'")
			assert.Equal(t, "/@acme%2flib/x|y", l.lastRequest().RequestURI)
		})

		t.Run("a secret in a query and a form", func(t *testing.T) {
			secret := bulkhead.Secret{Name: "TOKEN", Value: "a&b=c d+e", Hosts: []string{"login.example.com"}, Query: []string{"key"}, Body: []string{"client_secret"}}
			l.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
				_, _ = fmt.Fprint(w, r.URL.Query().Get("key") == secret.Value, r.PostFormValue("client_secret") == secret.Value, " ", r.PostFormValue("client_secret"))
			})
			use(t, "allow login.example.com internal", secret)
			assert.Equal(t, "true true *********", sh(t, box, curl+"-d client_secret=$TOKEN https://login.example.com/token?key=$TOKEN"))
		})

		t.Run("a request that is signed with AWS's placeholders", func(t *testing.T) {
			keys := s3test.Keys{ID: rand.Text(), Secret: rand.Text(), Token: rand.Text()}
			l.HandleFunc("s3.example.com/", func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, fmt.Sprint(keys.HaveSigned(r))) })
			use(t, "allow s3.example.com internal", labAWSSecrets(keys)...)
			assert.Equal(t, "true", sh(t, box, curl+`--aws-sigv4 aws:amz:us-east-1:sts -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY \
				-H "X-Amz-Security-Token: $AWS_SESSION_TOKEN" -d Action=GetCallerIdentity https://s3.example.com/`))
		})
	})
}

func TestNetworkAWSSDKWorksWithPlaceholders(t *testing.T) {
	inLab(t, func(l *lab) {
		tools := fixture("../tools")
		server := s3test.Start(t, tools+"/s3/bin/weed")
		go server.Relay(tls.NewListener(l.listen("9000"), &tls.Config{Certificates: l.secure.Certificates}))

		spec := debian()
		spec.Env = []string{"AWS_EC2_METADATA_DISABLED=true", "PYTHONPATH=/boto3", "AWS_CA_BUNDLE=/ca.pem"}
		secrets := labAWSSecrets(s3test.Keys{ID: server.AccessKey, Secret: server.SecretKey})
		box := l.create(open(t, l.config()), spec, labPolicy(t, "allow s3.example.com:9000 internal", secrets...))
		require.NoError(t, box.CopyIn(t.Context(), tools+"/boto3", "/boto3"))
		script, err := os.ReadFile("testdata/aws/objects.py")
		require.NoError(t, err)
		sh(t, box, trustOnlyTheGateway)
		assert.Equal(t, "STREAMING-UNSIGNED-PAYLOAD-TRAILER\na hash", output(t, box, "python3", "-c", string(script), "https://s3.example.com:9000"))
		assert.Empty(t, box.Denials())
	})
}
