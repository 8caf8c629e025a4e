package trust

import (
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func TestInstallReachesEveryStore(t *testing.T) {
	r := fullRoot(t)
	r.install()
	assert.ElementsMatch(t, []string{
		"/etc/bulkhead-trust/bulkhead-gateway.crt", "/etc/bulkhead-trust/nssdb/cert9.db",
		"/usr/local/share/ca-certificates/bulkhead-gateway.crt", debianBundle,
		"/etc/ssl/certs/java/cacerts", "/opt/jdk/lib/security/cacerts", venvStore,
		"/etc/chromium/policies/managed/00-bulkhead-gateway.json",
		"/etc/opt/chrome/policies/managed/00-bulkhead-gateway.json",
		"/etc/opt/chrome_for_testing/policies/managed/00-bulkhead-gateway.json",
	}, r.holders(r.ca))
	assert.Empty(t, r.holders(r.public), "the image has roots of its own")
}

func TestRemoveLeavesTheRootAsItWas(t *testing.T) {
	for name, r := range map[string]*testRoot{
		"empty":             newRoot(t, nil),
		"full":              fullRoot(t),
		"an empty bundle":   newRoot(t, files{debianBundle: ""}),
		"a broken link":     newRoot(t, files{debianBundle: "-> /usr/share/roots/all.pem"}),
		"empty folders":     newRoot(t, files{debianAnchors + "/": "", "/root/.pki/nssdb/": "", "/etc/sudoers.d/": ""}),
		"a shipped policy":  newRoot(t, files{shippedPolicies[0]: `{"policies": {}}`}),
		"no installed CA's": newRoot(t, files{debianBundle: newCA(t, "Bulkhead gateway OTHER")}),
	} {
		t.Run(name, func(t *testing.T) {
			before := r.state()
			r.remove()
			require.Equal(t, before, r.state(), "with nothing installed")
			r.install()
			assert.Contains(t, r.read(protocol.TrustBundle), r.ca)
			r.install()
			r.remove()
			assert.Equal(t, before, r.state())
		})
	}
}

func TestASecondInstallWritesNothing(t *testing.T) {
	for _, r := range []*testRoot{newRoot(t, nil), fullRoot(t)} {
		changes := func() files {
			return r.walk(func(info fs.FileInfo, content string) string {
				return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ctim, content)
			})
		}
		r.install()
		first := changes()
		r.install()
		assert.Equal(t, first, changes())
	}
}

func TestANewCAReplacesTheOld(t *testing.T) {
	for _, r := range []*testRoot{newRoot(t, nil), fullRoot(t)} {
		before, old := r.state(), r.ca
		r.install()
		holders := r.holders(old)

		r.ca = newCA(t, "Bulkhead gateway NEW")
		r.install()
		assert.Empty(t, r.holders(old))
		assert.ElementsMatch(t, holders, r.holders(r.ca))
		r.remove()
		assert.Equal(t, before, r.state())
	}
}

func TestABadCAIsRefusedAndChangesNothing(t *testing.T) {
	r := newRoot(t, nil)
	good := r.ca
	for _, r.ca = range []string{
		"", "text", good + good, strings.ReplaceAll(good, "CERTIFICATE", "PRIVATE KEY"), newCA(t, strings.Repeat("x", maxCertificate/2)),
		"-----BEGIN CERTIFICATE-----\nMAMCAQE=\n-----END CERTIFICATE-----\n",
	} {
		assert.ErrorIs(t, r.tryInstall(), ErrCertificate)
		assert.Len(t, r.contents(), 1)
	}
	r.ca = "\r\n" + strings.ReplaceAll(good, "\n", "\r\n") + "\r\n"
	r.install()
	assert.Equal(t, good, r.read(caFile))
}

func TestOddStoresStopNoOthers(t *testing.T) {
	r := fullRoot(t)
	r.write(files{
		"/etc/chromium":                     "a file",
		firefoxPolicies:                     "{not JSON",
		"/etc/ssl/ca-bundle.pem":            "-> ca-bundle.pem",
		"/opt/broken/lib/security/cacerts":  "not a key store",
		"/opt/folder/lib/security/cacerts/": "",
		"/opt/huge/lib/security/cacerts":    strings.Repeat("x", maxFile+1),
		"/opt/fifo/lib/security/":           "",
	})
	require.NoError(t, syscall.Mkfifo(r.top+"/opt/fifo/lib/security/cacerts", 0o644))
	require.NoError(t, syscall.Mkfifo(r.top+"/etc/passwd", 0o644))
	before := r.state()

	err := r.tryInstall()
	require.NotErrorIs(t, err, ErrCertificate)
	for _, complaint := range []string{
		"/etc/chromium/: not a directory", "policies.json: not Firefox's policies", "/etc/ssl/ca-bundle.pem: not a regular file",
		"broken/lib/security/cacerts: not a sound Java key store", "folder/lib/security/cacerts: not a regular file",
		"huge/lib/security/cacerts: larger than 4 MiB", "fifo/lib/security/cacerts: not a regular file",
	} {
		assert.ErrorContains(t, err, complaint)
	}
	assert.Subset(t, r.holders(r.ca), []string{debianBundle, venvStore, "/opt/jdk/lib/security/cacerts"})
	r.remove()
	assert.True(t, assert.ObjectsAreEqual(before, r.state()))
}

func TestLinksDoNotLeadOutOfTheRoot(t *testing.T) {
	outside := newRoot(t, files{"/bundle": newCA(t, "outside"), "/folder/": ""})
	before := outside.state()
	up := strings.Repeat("../", 16) + outside.top
	r := newRoot(t, files{debianBundle: "-> " + up + "/bundle", "/etc/chromium": "-> " + up + "/folder", "/etc/opt": "-> " + outside.top})
	_ = r.tryInstall()
	assert.Equal(t, before, outside.state())
	assert.Contains(t, r.read(protocol.TrustBundle), r.ca)
}

func TestAFileThatIsBeingWrittenIsLeftAlone(t *testing.T) {
	r := fullRoot(t)
	writer, err := os.OpenFile(r.top+venvStore, os.O_WRONLY|os.O_APPEND, 0)
	require.NoError(t, err)
	require.ErrorIs(t, r.tryInstall(), errBusy)
	_, err = writer.WriteString("\n" + r.public)
	require.NoError(t, err)
	require.NoError(t, writer.Close())

	r.install()
	assert.Contains(t, r.read(venvStore), r.public+r.ca)
}

func TestAChangeInTheMeantimeIsNotOverwritten(t *testing.T) {
	r := newRoot(t, files{"/file": "old"})
	inside, err := openRoot(r.top)
	require.NoError(t, err)
	defer inside.close()
	err = inside.edit("/file", func([]byte) ([]byte, error) {
		r.write(files{"/file": "the user's"})
		return []byte("ours"), nil
	})
	assert.ErrorIs(t, err, errBusy)
	assert.Equal(t, files{"/": "", "/file": "the user's"}, r.contents())
}

func TestRemoveWithALostRecordStillTakesOutTheCA(t *testing.T) {
	for _, text := range []string{"{", `{"version": 2}`} {
		r := fullRoot(t)
		r.install()
		r.write(files{recordFile: text})
		assert.ErrorContains(t, remove(r.top), "record.json is damaged or from a later Bulkhead")
		assert.Empty(t, r.holders(r.ca))
	}
}

// Disks keep the record, and a later agent reads it.
func TestARecordOfVersion1IsUndone(t *testing.T) {
	const deep = "/a/b/c/d/e/f/g/h/i/j/k/lib/security/cacerts"
	r := newRoot(t, files{
		caFile: testdata(t, "gateway.pem"), deep: testdata(t, "amended.jks"), "/made/": "", "/replaced": "after",
		recordFile: `{"version":1,"folders":["/made"],"homes":["/root"],"stores":["` + deep + `"],
			"replaced":[{"path":"/replaced","before":"YmVmb3Jl","sum":"QFkGydW+auU5PKZfsOfDjg1YXss="}]}`,
	})
	r.remove()
	assert.Equal(t, testdata(t, "cacerts.jks"), r.read(deep))
	assert.Equal(t, "before", r.read("/replaced"))
	assert.NoDirExists(t, r.top+"/made")
}

func TestVariablesNameFilesThatExistAndPassSudo(t *testing.T) {
	r := newRoot(t, nil)
	r.install()
	kept := strings.Fields(strings.Split(r.read(sudoersFile), `"`)[1])
	for _, variable := range Env() {
		name, file, _ := strings.Cut(variable, "=")
		assert.NotEmpty(t, r.read(file), name)
		assert.Contains(t, kept, name)
	}
	info, err := os.Stat(r.top + sudoersFile)
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o440), info.Mode())

	for _, variable := range BundleEnv() {
		assert.True(t, strings.HasSuffix(variable, "=/etc/bulkhead-ca-bundle.pem"), "the first release's guests have no other file for %s", variable)
	}
}
