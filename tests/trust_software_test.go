//go:build host

package tests

import (
	"bytes"
	"image/color"
	"image/png"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// inspectedSoftware makes a sandbox of the large root, all of whose names are inspected.
func (l *lab) inspectedSoftware() *bulkhead.Sandbox {
	spec := bulkhead.Spec{RootFS: fixture("software.img"), Memory: 2 * gib, Dir: "/work"}
	return l.create(open(l.t, l.config()), spec, labPolicy(l.t, inspectAll))
}

func TestTrustInPackageManagers(t *testing.T) {
	inLab(t, func(l *lab) {
		const hello = "hello from www.example.com"
		l.serveNPM()
		l.serveApt()
		l.serveWheel("certifi", map[string]string{"certifi/cacert.pem": string(l.ca)})
		box := l.inspectedSoftware()
		for _, c := range []struct{ name, script, want string }{
			{"wget", `env -i wget -qO- https://www.example.com`, hello},
			{"sudo", `sudo -u nobody printenv NODE_EXTRA_CA_CERTS`, "/etc/bulkhead-ca-bundle.pem"},
			{"apt", `rm -f /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] https://apt.example.com/ /' >/etc/apt/sources.list &&
				sudo apt update >&2 && sudo apt install -y demo >&2 && cat /opt/demo`, "from apt"},
			{"npm", `npm install --no-audit --no-update-notifier --registry https://npm.example.com demo >&2 && cat node_modules/demo/README`, "from npm"},
			// The wheel's store has only a certificate that the guest never sees.
			{"certifi", awaitCA + `python3 -m venv --without-pip venv && export PYTHONPATH=$(echo /usr/share/python-wheels/pip-*.whl) &&
				venv/bin/python -m pip install -q --disable-pip-version-check --no-compile -i https://pypi.example.com/simple certifi &&
				store=$(echo venv/lib/*/site-packages/certifi/cacert.pem) && await_ca $store &&
				env -i curl -sS --capath /none --cacert $store https://www.example.com`, hello},
		} {
			t.Run(c.name, func(t *testing.T) { assert.Equal(t, c.want, sh(t, box, c.script)) })
		}
	})
}

func TestTrustInJava(t *testing.T) {
	inLab(t, func(l *lab) {
		l.serveMaven()
		box := l.inspectedSoftware()
		// Maven fetches a parent before it needs any plugin.
		sh(t, box, `echo '<project><modelVersion>4.0.0</modelVersion><artifactId>child</artifactId><packaging>pom</packaging>
			<parent><groupId>com.example</groupId><artifactId>demo</artifactId><version>1</version><relativePath/></parent>
			<repositories><repository><id>central</id><url>https://maven.example.com</url></repository></repositories></project>' >pom.xml`)
		// Java's optimising compiler would only slow an emulated host.
		log := sh(t, box, `MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn -B validate`)
		assert.Contains(t, log, "Downloaded from central: https://maven.example.com/")
		assert.Contains(t, string(guestFile(t, box, "/root/.m2/repository/com/example/demo/1/demo-1.pom")), "from Maven")

		const store = "/opt/jdk/lib/security/cacerts"
		require.NoError(t, box.CopyIn(t.Context(), "../guest/trust/testdata/cacerts.p12", "/cacerts"))
		listed := sh(t, box, addKeyStore("/cacerts", store)+" && keytool -list -storepass changeit -keystore "+store)
		assert.Regexp(t, "bulkhead-gateway, .*trustedCertEntry", listed, "in the format of recent JDKs")
	})
}

// screenshotIsGreen runs a browser that saves a page as shot.png. An error page is not green.
func screenshotIsGreen(t *testing.T, script string) {
	inLab(t, func(l *lab) {
		l.serveFile("page.example.com/", "text/html", []byte(`<!DOCTYPE html><body style="background: #00ff00">`))
		box := l.inspectedSoftware()
		sh(t, box, script+" https://page.example.com")
		shot, err := png.Decode(bytes.NewReader(guestFile(t, box, "/work/shot.png")))
		require.NoError(t, err)
		assert.Equal(t, color.RGBA{G: 255, A: 255}, color.RGBAModel.Convert(shot.At(50, 50)))
	})
}

const chromiumFlags = " --no-sandbox --disable-gpu --window-size=400,300 --screenshot=shot.png"

// Playwright and Puppeteer run the headless shell, which reads no policies.
func TestTrustInChromiumsHeadlessShell(t *testing.T) {
	screenshotIsGreen(t, "chromium-headless-shell"+chromiumFlags)
}

// With another home, only the policy can be the cause.
func TestTrustInChromium(t *testing.T) {
	screenshotIsGreen(t, "HOME=/work chromium --headless"+chromiumFlags)
}

func TestTrustInFirefox(t *testing.T) {
	screenshotIsGreen(t, "firefox-esr --headless --window-size=400,300 --screenshot /work/shot.png")
}
