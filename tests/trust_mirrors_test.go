//go:build host

package tests

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
)

// These serve one package each, as the registries of npm, Debian, Maven and Python would.

func (l *lab) serveFile(url, kind string, content []byte) {
	l.HandleFunc(url, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", kind)
		_, _ = w.Write(content)
	})
}

func tarball(t *testing.T, name, content string, more ...string) []byte {
	var out bytes.Buffer
	compressed := gzip.NewWriter(&out)
	archive := tar.NewWriter(compressed)
	for files := append([]string{name, content}, more...); len(files) > 0; files = files[2:] {
		require.NoError(t, archive.WriteHeader(&tar.Header{Name: files[0], Mode: 0o644, Size: int64(len(files[1]))}))
		_, err := io.WriteString(archive, files[1])
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	require.NoError(t, compressed.Close())
	return out.Bytes()
}

func (l *lab) serveNPM() {
	archive := tarball(l.t, "package/package.json", `{"name": "demo", "version": "1.0.0"}`, "package/README", "from npm\n")
	l.serveFile("npm.example.com/demo-1.0.0.tgz", "application/octet-stream", archive)
	l.serveFile("npm.example.com/demo", "application/json", fmt.Appendf(nil, `{"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
		{"name": "demo", "version": "1.0.0", "dist": {"tarball": "https://npm.example.com/demo-1.0.0.tgz", "shasum": "%x"}}}}`, sha1.Sum(archive)))
}

func (l *lab) serveApt() {
	const control = "Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: Demo <demo@example.com>\nDescription: demo\n"
	deb := []byte("!<arch>\n")
	for _, member := range []struct {
		name    string
		content []byte
	}{
		{"debian-binary", []byte("2.0\n")},
		{"control.tar.gz", tarball(l.t, "./control", control)},
		{"data.tar.gz", tarball(l.t, "./opt/demo", "from apt\n")},
	} {
		deb = fmt.Appendf(deb, "%-16s%-12d%-6d%-6d%-8d%-10d`\n%s", member.name, 0, 0, 0, 644, len(member.content), member.content)
		deb = append(deb, "\n"[:len(deb)%2]...)
	}
	index := fmt.Appendf(nil, "%sFilename: demo.deb\nSize: %d\nSHA256: %x\n", control, len(deb), sha256.Sum256(deb))
	l.Handle("apt.example.com/", http.NotFoundHandler())
	l.serveFile("apt.example.com/demo.deb", "application/octet-stream", deb)
	l.serveFile("apt.example.com/Packages", "text/plain", index)
}

func (l *lab) serveMaven() {
	const url = "maven.example.com/com/example/demo/1/demo-1.pom"
	pom := []byte(`<project><modelVersion>4.0.0</modelVersion><groupId>com.example</groupId><artifactId>demo</artifactId>
<version>1</version><packaging>pom</packaging><name>from Maven</name></project>`)
	l.serveFile(url, "text/xml", pom)
	l.serveFile(url+".sha1", "text/plain", fmt.Appendf(nil, "%x", sha1.Sum(pom)))
}

// serveWheel serves version 1 of a Python package.
func (l *lab) serveWheel(name string, files map[string]string) {
	var wheel bytes.Buffer
	archive := zip.NewWriter(&wheel)
	files[name+"-1.dist-info/METADATA"] = "Metadata-Version: 2.1\nName: " + name + "\nVersion: 1\n"
	files[name+"-1.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
	files[name+"-1.dist-info/RECORD"] = ""
	for file, content := range files {
		w, err := archive.Create(file)
		require.NoError(l.t, err)
		_, err = io.WriteString(w, content)
		require.NoError(l.t, err)
	}
	require.NoError(l.t, archive.Close())
	url := "/" + name + "-1-py3-none-any.whl"
	l.serveFile("pypi.example.com"+url, "application/octet-stream", wheel.Bytes())
	l.serveFile("pypi.example.com/simple/"+name+"/", "text/html", []byte(`<!DOCTYPE html><a href="`+url+`">`+name+`</a>`))
}
