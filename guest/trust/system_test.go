package trust

import (
	"encoding/binary"
	"encoding/pem"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// gatewayHash is what "openssl x509 -hash" prints for testdata/gateway.pem.
const gatewayHash = "7a99d00d"

func TestARootWithNoBundleGetsThePublicRoots(t *testing.T) {
	r := newRoot(t, nil)
	r.install()
	assert.Equal(t, r.public+r.ca, r.read(debianBundle))
	assert.Equal(t, r.public+r.ca, r.read(protocol.TrustBundle))
}

func TestTheDocumentedBundleFollowsTheSystems(t *testing.T) {
	r := fullRoot(t)
	r.install()
	rebuilt := r.public + r.ca
	r.write(files{debianBundle + ".new": rebuilt})
	require.NoError(t, os.Rename(r.top+debianBundle+".new", r.top+debianBundle))
	assert.Equal(t, rebuilt, r.read(protocol.TrustBundle))
}

func TestADiskOfTheFirstReleaseGetsTheCAOnce(t *testing.T) {
	r := newRoot(t, nil)
	old := r.public + "\n" + r.ca
	r.write(files{debianBundle: old, protocol.TrustBundle: old})
	r.install()
	assert.Equal(t, old, r.read(protocol.TrustBundle))
	assert.Equal(t, "-> ssl/certs/ca-certificates.crt", r.contents()[protocol.TrustBundle])
}

func TestOpenSSLFindsTheCAByItsHash(t *testing.T) {
	r := newRoot(t, files{hashedFolder + "/" + gatewayHash + ".0": "another certificate"})
	r.install()
	assert.Equal(t, "another certificate", r.read(hashedFolder+"/"+gatewayHash+".0"))
	assert.Equal(t, r.ca, r.read(hashedFolder+"/"+gatewayHash+".1"))
}

func TestOnlyTheRootsOwnFamilyGetsAnAnchor(t *testing.T) {
	for release, want := range map[string]string{
		"ID=debian\n": debianAnchors,
		"ID=alpine\n": debianAnchors,
		"ID=fedora\n": "/etc/pki/ca-trust/source/anchors",
		"ID=\"rocky\"\r\nID_LIKE=\"rhel centos\"\r\n": "/etc/pki/ca-trust/source/anchors",
		"ID=manjaro\nID_LIKE=arch":                    "/etc/ca-certificates/trust-source/anchors",
		"ID=opensuse-leap\nID_LIKE='suse opensuse'\n": "/etc/pki/trust/anchors",
	} {
		r := newRoot(t, files{"/etc/os-release": "-> ../usr/lib/os-release", "/usr/lib/os-release": release})
		r.install()
		assert.Equal(t, r.ca, r.read(want+"/"+anchorName), release)
		for _, family := range families {
			if family.anchors != want {
				assert.NoDirExists(t, r.top+family.anchors, release)
			}
		}
	}
}

func TestRemoveAfterCACertificatesWasInstalled(t *testing.T) {
	r, mozilla, users := newRoot(t, nil), newCA(t, "Mozilla's"), newCA(t, "the user's")
	r.install()
	kept := files{
		"/usr/sbin/update-ca-certificates": "", "/usr/share/ca-certificates/mozilla.crt": mozilla,
		hashedFolder + "/mozilla.pem": "-> /usr/share/ca-certificates/mozilla.crt", hashedFolder + "/broken.pem": "-> gone.pem",
	}
	r.write(kept)
	r.write(files{
		debianBundle:                   mozilla + r.ca + users,
		hashedFolder + "/java/cacerts": testdata(t, "amended.jks"),
		// Alpine names the links in this way.
		hashedFolder + "/ca-cert-bulkhead-gateway.pem": "-> " + debianAnchors + "/" + anchorName,
		hashedFolder + "/" + gatewayHash + ".1":        "-> ca-cert-bulkhead-gateway.pem",
	})
	r.remove()

	want := newRoot(t, kept)
	want.write(files{debianBundle: mozilla + users, hashedFolder + "/java/cacerts": testdata(t, "cacerts.jks"), debianAnchors + "/": ""})
	assert.Equal(t, want.contents(), r.contents())
}

func TestRemoveAfterUpdateCATrust(t *testing.T) {
	const extracted = "/etc/pki/ca-trust/extracted"
	// These are the forms in which p11-kit writes a list of certificates.
	stores := func(names []string, cas ...string) files {
		all := files{"/etc/pki/tls/certs/ca-bundle.crt": "-> " + extracted + "/pem/tls-ca-bundle.pem", "/etc/pki/ca-trust/source/anchors/": ""}
		var plain, trusted []string
		for i, ca := range cas {
			der := derOf(ca)
			plain = append(plain, "# "+names[i]+"\n"+ca)
			trusted = append(trusted, "# "+names[i]+"\n"+string(pem.EncodeToMemory(&pem.Block{Type: "TRUSTED CERTIFICATE", Bytes: []byte(der + "\x30\x00")})))
			size := binary.LittleEndian.AppendUint32(nil, uint32(44+len(der)))
			all[extracted+"/edk2/cacerts.bin"] += strings.Repeat("g", 16) + string(size) + strings.Repeat("o", 24) + der
			all[extracted+"/pem/directory-hash/"+names[i]+".pem"] = ca
			all[extracted+"/pem/directory-hash/"+names[i]+".0"] = "-> " + names[i] + ".pem"
			all["/etc/pki/tls/certs/"+names[i]+".0"] = "-> " + extracted + "/pem/directory-hash/" + names[i] + ".0"
		}
		all[extracted+"/pem/tls-ca-bundle.pem"] = strings.Join(plain, "\n")
		all[extracted+"/openssl/ca-bundle.trust.crt"] = strings.Join(trusted, "\n")
		return all
	}
	a, b, ca := newCA(t, "A"), newCA(t, "B"), testdata(t, "gateway.pem")
	want := newRoot(t, stores([]string{"A", "B"}, a, b))
	want.write(files{"/etc/os-release": "ID=fedora"})
	for _, rebuilt := range []files{
		stores([]string{"Bulkhead gateway", "A", "B"}, ca, a, b),
		stores([]string{"A", "Bulkhead gateway", "B"}, a, ca, b),
		stores([]string{"A", "B", "Bulkhead gateway"}, a, b, ca),
	} {
		r := newRoot(t, want.contents())
		r.install()
		assert.Equal(t, "# A\n"+a+"\n# B\n"+b+ca, r.read(protocol.TrustBundle))
		require.NoError(t, os.RemoveAll(r.top+extracted))
		require.NoError(t, os.RemoveAll(r.top+"/etc/pki/tls"))
		r.write(rebuilt)
		r.remove()
		assert.Equal(t, want.contents(), r.contents())
	}
}

func TestRemoveKeepsWhatTheUserAppended(t *testing.T) {
	own, users := newCA(t, "the image's"), newCA(t, "the user's")
	for _, bundle := range []string{own, strings.TrimSpace(own), ""} {
		r := newRoot(t, files{debianBundle: bundle})
		r.public = own
		r.install()
		r.write(files{debianBundle: r.read(debianBundle) + users})
		r.remove()
		assert.Equal(t, own+users, r.read(debianBundle))
	}
}
