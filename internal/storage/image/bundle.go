package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
)

var errNoBundle = errors.New("neither an OCI layout nor a docker save archive")

// bundle opens a regular file of an OCI layout or a docker save archive, and
// gives its size.
type bundle func(name string) (io.ReadCloser, int64, error)

func (b bundle) read(name string) ([]byte, error) {
	r, _, err := b(name)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return readDocument(r)
}

func (b bundle) openBlob(_ context.Context, d descriptor) (io.ReadCloser, error) {
	r, _, err := b("blobs/" + strings.Replace(d.Digest, ":", "/", 1))
	return r, err
}

func (b bundle) openManifest(ctx context.Context, d descriptor) (io.ReadCloser, error) {
	return b.openBlob(ctx, d)
}

// savedImage is an entry in the manifest.json of docker save.
type savedImage struct {
	Config   string
	RepoTags []string
	Layers   []string
}

// planBundle finds the image to import, or returns errNoBundle.
func planBundle(ctx context.Context, b bundle, ref reference) (*plan, error) {
	// A plain root may have a manifest.json of its own.
	var saved []savedImage
	if data, err := b.read("manifest.json"); err != nil || json.Unmarshal(data, &saved) != nil ||
		len(saved) == 0 || saved[0].Config == "" {
		saved = nil
	}
	if marker, err := b.read("oci-layout"); err == nil {
		index, err := layoutIndex(b, marker)
		if err != nil {
			return nil, err
		}
		// Docker writes both forms, and can leave untagged images out of the index.
		if len(index.Manifests) > 0 || saved == nil {
			return planLayout(ctx, b, index, ref)
		}
	}
	if saved == nil {
		return nil, errNoBundle
	}
	return planSaved(b, saved, ref)
}

func layoutIndex(b bundle, marker []byte) (manifest, error) {
	var layout struct{ ImageLayoutVersion string }
	if json.Unmarshal(marker, &layout) != nil || !strings.HasPrefix(layout.ImageLayoutVersion, "1.") {
		return manifest{}, fmt.Errorf("OCI layout version %.40q is not supported; it must be 1.x", layout.ImageLayoutVersion)
	}
	data, err := b.read("index.json")
	if err != nil {
		return manifest{}, err
	}
	return parseManifest(data)
}

func planLayout(ctx context.Context, b bundle, index manifest, ref reference) (*plan, error) {
	choices, err := forThisHost(index.Manifests)
	if err != nil {
		return nil, err
	}
	var candidates []candidate
	for _, d := range choices {
		candidates = append(candidates, candidate{d.Digest, []string{
			d.Annotations["io.containerd.image.name"], d.Annotations["org.opencontainers.image.ref.name"],
		}})
	}
	i, err := choose(candidates, ref)
	if err != nil {
		return nil, err
	}
	top, err := fetchDocument(ctx, b.openManifest, choices[i])
	if err != nil {
		return nil, fmt.Errorf("manifest: %w", err)
	}
	return planImage(ctx, b, top)
}

func planSaved(b bundle, saved []savedImage, ref reference) (*plan, error) {
	var candidates []candidate
	for _, s := range saved {
		candidates = append(candidates, candidate{s.Config, s.RepoTags})
	}
	i, err := choose(candidates, ref)
	if err != nil {
		return nil, err
	}
	image := saved[i]
	config, err := b.read(image.Config)
	if err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	p := &plan{digest: digestOf(config), layers: make([]descriptor, len(image.Layers))}
	// The config's file name is the only record of its digest. Layers have none
	// but their diff IDs.
	want := "sha256:" + strings.TrimPrefix(strings.TrimSuffix(path.Base(image.Config), ".json"), "sha256:")
	if validDigest(want) && want != p.digest {
		return nil, mismatch("the config", p.digest, want)
	}
	if err := p.setConfig(config); err != nil {
		return nil, err
	}
	for i, name := range image.Layers {
		r, size, err := b(name)
		if err != nil {
			return nil, fmt.Errorf("layer %d: %w", i+1, err)
		}
		r.Close()
		p.layers[i].Size = size
	}
	p.openLayer = func(_ context.Context, i int) (io.ReadCloser, error) {
		r, _, err := b(image.Layers[i])
		return r, err
	}
	return p, nil
}

// candidate is an image in a bundle. Its names are whole names or bare tags.
type candidate struct {
	id    string
	names []string
}

// choose picks the only image, or else the one with ref's name, or its tag.
func choose(candidates []candidate, ref reference) (int, error) {
	if !slices.ContainsFunc(candidates, func(c candidate) bool { return c.id != candidates[0].id }) {
		return 0, nil
	}
	sameName := func(name string) bool {
		other, err := parseReference(name)
		return err == nil && other == ref
	}
	for _, matches := range []func(string) bool{sameName, func(name string) bool { return name == ref.tag }} {
		if i := slices.IndexFunc(candidates, func(c candidate) bool { return slices.ContainsFunc(c.names, matches) }); i >= 0 {
			return i, nil
		}
	}
	var names []string
	for _, c := range candidates {
		names = append(names, c.names...)
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" })
	return 0, fmt.Errorf("it holds several images; import it under the name or tag of one: %.500q", strings.Join(names, ", "))
}
