package trust

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestChromiumsPolicyHoldsTheCA(t *testing.T) {
	r := newRoot(t, nil)
	r.install()
	var policy struct{ CACertificates [][]byte }
	require.NoError(t, json.Unmarshal([]byte(r.read("/etc/chromium"+chromiumPolicy)), &policy))
	assert.Equal(t, [][]byte{[]byte(derOf(r.ca))}, policy.CACertificates)
}

func TestFirefoxKeepsThePoliciesThatItHad(t *testing.T) {
	const own = "\ufeff" + `{"policies": {"Big": 12345678901234567890,` + "\r\n" + `"Certificates": {"Install": ["own.pem"]}}}`
	for _, file := range []string{firefoxPolicies, shippedPolicies[1]} {
		r := newRoot(t, files{file: own})
		r.install()
		assert.JSONEq(t, `{"policies": {"Big": 12345678901234567890, "Certificates": {"Install": ["own.pem", "`+caFile+`"]}}}`, r.read(firefoxPolicies))
		assert.Contains(t, r.read(firefoxPolicies), "12345678901234567890")
	}
}

func TestRemoveKeepsAPolicyThatTheUserAdded(t *testing.T) {
	r := newRoot(t, nil)
	r.install()
	r.write(files{firefoxPolicies: strings.Replace(r.read(firefoxPolicies), `"policies": {`, `"policies": {"DisableTelemetry": true,`, 1)})
	r.remove()
	assert.JSONEq(t, `{"policies": {"DisableTelemetry": true}}`, r.read(firefoxPolicies))
}

func TestEachHomeNamesTheNSSDatabase(t *testing.T) {
	const internal = "library=\nname=NSS Internal PKCS #11 Module"
	r := newRoot(t, files{
		"/root/": "", "/etc/skel/": "", "/home/old" + oldModules: internal, "/home/new" + newModules: internal + "\n\n", "/home/repo/.git/": "",
	})
	r.install()
	for _, modules := range []string{"/root" + oldModules, "/etc/skel" + oldModules, "/home/old" + oldModules, "/home/new" + newModules} {
		entries := strings.Split(strings.TrimSpace(r.read(modules)), "\n\n")
		assert.True(t, strings.HasPrefix(entries[len(entries)-1], "library=libsoftokn3.so\n"), modules)
	}
	assert.NoDirExists(t, r.top+"/home/new/.pki", "Chromium would turn to it, and lose the user's database")
	assert.NoDirExists(t, r.top+"/home/repo/.pki")
}

func TestALinkInAHomeLeadsNowhereElse(t *testing.T) {
	r := newRoot(t, files{"/etc/shadow": "root:*\n", "/home/eve" + oldModules: "-> /etc/shadow", "/home/mal/.pki": "-> ../../etc"})
	_ = r.tryInstall()
	assert.Equal(t, "root:*\n", r.read("/etc/shadow"))
	assert.NoDirExists(t, r.top+"/etc/nssdb")
}

func TestRemoveReachesNewHomesAndKeepsOtherModules(t *testing.T) {
	const first, last = "library=\nname=internal\n", "library=card.so\nname=card\n\n"
	r := newRoot(t, files{"/etc/skel/": "", "/root" + oldModules: first})
	r.install()
	require.NoError(t, os.CopyFS(r.top+"/home/new", os.DirFS(r.top+"/etc/skel")))
	r.write(files{"/root" + oldModules: r.read("/root"+oldModules) + last})
	r.remove()
	assert.NoDirExists(t, r.top+"/home/new/.pki")
	assert.Equal(t, first+"\n"+last, r.read("/root"+oldModules))
}
