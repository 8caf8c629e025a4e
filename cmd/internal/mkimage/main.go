// Command mkimage packs an installed tree as an OCI image archive: mkimage TREE ROOTS.pem OUTPUT.
package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"log"
	"os"
	"path"
	"strconv"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// name is the chart's default.
const name = "localhost/bulkhead:latest"

// archive gives every file to root, with one time, so that a build repeats.
type archive struct {
	*tar.Writer
	stamp time.Time
}

func (a archive) add(name string, mode fs.FileMode, content []byte) error {
	header := &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: int64(mode.Perm()), Size: int64(len(content)), ModTime: a.stamp}
	if mode.IsDir() {
		header.Typeflag, header.Name, header.Mode = tar.TypeDir, name+"/", 0o755
	}
	if err := a.WriteHeader(header); err != nil {
		return err
	}
	_, err := a.Write(content)
	return err
}

func (a archive) addTree(prefix, folder string) error {
	tree := os.DirFS(folder)
	return fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		var content []byte
		if err == nil && !entry.IsDir() {
			content, err = fs.ReadFile(tree, name)
		}
		if err != nil {
			return err
		}
		return a.add(path.Join(prefix, name), info.Mode(), content)
	})
}

func build(tree, rootsFile string, stamp time.Time) (v1.Image, error) {
	roots, err := os.ReadFile(rootsFile)
	var files bytes.Buffer
	a := archive{tar.NewWriter(&files), stamp}
	for _, folder := range []string{"etc", "etc/ssl", "etc/ssl/certs", "run", "tmp", "var", "var/lib"} {
		err = errors.Join(err, a.add(folder, fs.ModeDir, nil))
	}
	if err := errors.Join(err, a.add("etc/ssl/certs/ca-certificates.crt", 0o644, roots), a.addTree("usr", tree), a.Close()); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil },
		tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		Architecture: "amd64", OS: "linux", Created: v1.Time{Time: stamp}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/usr/bin/bulkhead"}, Env: []string{"PATH=/usr/bin"}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

func run(tree, roots, output string) error {
	seconds, _ := strconv.ParseInt(os.Getenv("SOURCE_DATE_EPOCH"), 10, 64) // without it, 1970
	stamp := time.Unix(seconds, 0).UTC()
	image, err := build(tree, roots, stamp)
	if err != nil {
		return err
	}
	folder, err := layout.Write(output+".layout", empty.Index)
	if err != nil {
		return err
	}
	defer os.RemoveAll(string(folder))
	names := map[string]string{"io.containerd.image.name": name, "org.opencontainers.image.ref.name": "latest"}
	if err := folder.AppendImage(image, layout.WithAnnotations(names), layout.WithPlatform(v1.Platform{OS: "linux", Architecture: "amd64"})); err != nil {
		return err
	}
	file, err := os.Create(output)
	if err != nil {
		return err
	}
	a := archive{tar.NewWriter(file), stamp}
	return errors.Join(a.addTree("", string(folder)), a.Close(), file.Close())
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: mkimage TREE ROOTS.pem OUTPUT")
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
}
