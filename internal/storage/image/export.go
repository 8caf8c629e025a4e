package image

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
)

// Export writes an image as a tar file of an OCI layout, with uncompressed layers and the
// manifest.json that older releases of Docker load. The same image gives the same bytes. After a
// failure, what has been written lacks the files that make it an image.
func (s *Store) Export(ctx context.Context, img *Image, w io.Writer) error {
	_, shown := SplitOwned(img.Name)
	ref, err := parseReference(shown)
	if err != nil {
		return err
	}
	e := &export{packing: packing{store: s, image: img}, archive: tar.NewWriter(w)}
	if err := e.run(ctx, ref); err != nil {
		return fmt.Errorf("export %s: %w", ref, err)
	}
	return nil
}

type export struct {
	packing
	archive *tar.Writer
}

func blobName(digest string) string { return "blobs/" + strings.Replace(digest, ":", "/", 1) }

func (e *export) run(ctx context.Context, ref reference) error {
	// The marker comes first, or an archive that broke off could pass for a plain root.
	if err := e.addFile("oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)); err != nil {
		return err
	}
	for _, folder := range []string{"blobs/", "blobs/sha256/"} {
		if err := e.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: folder, Mode: 0o755, ModTime: time.Unix(0, 0)}); err != nil {
			return err
		}
	}
	layers, err := e.addLayers(ctx)
	if err != nil {
		return err
	}
	docs, err := e.documents(layers)
	if err != nil {
		return err
	}
	index, saved, err := listings(ref, docs, layers)
	if err != nil {
		return err
	}
	for _, f := range []struct {
		name string
		data []byte
	}{
		{blobName(digestOf(docs.Config)), docs.Config}, {blobName(digestOf(docs.Manifest)), docs.Manifest},
		{"index.json", index}, {"manifest.json", saved},
	} {
		if err := e.addFile(f.name, f.data); err != nil {
			return err
		}
	}
	return e.archive.Close()
}

func (e *export) addLayers(ctx context.Context) (layers []packedLayer, err error) {
	added := map[string]bool{}
	for i := range e.image.Layers {
		layer, err := e.describe(ctx, i)
		if err != nil {
			return nil, err
		}
		layers = append(layers, layer)
		if added[layer.diffID] {
			continue
		}
		added[layer.diffID] = true
		if err := e.startFile(blobName(layer.blob.Digest), layer.blob.Size); err != nil {
			return nil, err
		}
		if err := e.write(ctx, i, layer, e.archive); err != nil {
			return nil, err
		}
	}
	return layers, nil
}

func (e *export) startFile(name string, size int64) error {
	return e.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name, Size: size, Mode: 0o644, ModTime: time.Unix(0, 0)})
}

func (e *export) addFile(name string, data []byte) error {
	if err := e.startFile(name, int64(len(data))); err != nil {
		return err
	}
	_, err := e.archive.Write(data)
	return err
}

// listings returns OCI's index.json and Docker's manifest.json. A name with a digest is left
// out, since the archive's manifest has another.
func listings(ref reference, docs documents, layers []packedLayer) (index, saved []byte, err error) {
	entry := describeDocument(mediaOCIManifest, docs.Manifest)
	entry.Annotations = map[string]string{"org.opencontainers.image.ref.name": cmp.Or(ref.tag, "latest")}
	image := savedImage{Config: blobName(digestOf(docs.Config)), Layers: []string{}}
	if ref.tag != "" {
		// containerd takes the name as it stands, and knows the default registry by its alias.
		host := ref.host
		if host == name.DefaultRegistry {
			host = strings.TrimPrefix(host, "index.")
		}
		entry.Annotations["io.containerd.image.name"] = host + "/" + ref.repository + ":" + ref.tag
		image.RepoTags = []string{ref.String()}
	}
	for _, layer := range layers {
		image.Layers = append(image.Layers, blobName(layer.blob.Digest))
	}
	if index, err = json.Marshal(packedManifest{SchemaVersion: 2, MediaType: mediaOCIIndex, Manifests: []descriptor{entry}}); err != nil {
		return nil, nil, err
	}
	saved, err = json.Marshal([]savedImage{image})
	return index, saved, err
}
