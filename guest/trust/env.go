package trust

import (
	"strings"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const sudoersFile = "/etc/sudoers.d/" + caName

// Env returns the variables, as NAME=value, for commands under a root where Install has run.
func Env() []string {
	return append(BundleEnv(), "PLAYWRIGHT_FIREFOX_POLICIES_JSON="+ownFirefoxPolicies)
}

// BundleEnv returns the part of Env that suits the guests of every release, since it names no
// file but protocol.TrustBundle.
func BundleEnv() []string {
	env := []string{
		"SSL_CERT_FILE",      // OpenSSL, Go, Python, Ruby, uv
		"REQUESTS_CA_BUNDLE", // conda too
		"CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS",
		"AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "MAMBA_SSL_VERIFY",
	}
	for i := range env {
		env[i] += "=" + protocol.TrustBundle
	}
	return env
}

// addToSudo has sudo pass the variables on, also if it is installed later.
func (in *installation) addToSudo() error {
	names := Env()
	for i := range names {
		names[i], _, _ = strings.Cut(names[i], "=")
	}
	return in.put(sudoersFile, []byte(`Defaults env_keep += "`+strings.Join(names, " ")+"\"\n"), 0o440)
}
