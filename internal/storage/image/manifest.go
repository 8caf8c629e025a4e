package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
)

const (
	mediaOCIIndex       = "application/vnd.oci.image.index.v1+json"
	mediaOCIManifest    = "application/vnd.oci.image.manifest.v1+json"
	mediaOCIConfig      = "application/vnd.oci.image.config.v1+json"
	mediaDockerList     = "application/vnd.docker.distribution.manifest.list.v2+json"
	mediaDockerManifest = "application/vnd.docker.distribution.manifest.v2+json"
	mediaDockerConfig   = "application/vnd.docker.container.image.v1+json"

	hostPlatform = "linux/" + runtime.GOARCH
)

type descriptor struct {
	MediaType   string            `json:"mediaType"`
	Digest      string            `json:"digest"`
	Size        int64             `json:"size"`
	Platform    *platform         `json:"platform,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

type platform struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Variant      string `json:"variant,omitempty"`
}

// manifest is an image manifest or an index, in OCI's form or Docker's.
type manifest struct {
	SchemaVersion int          `json:"schemaVersion"`
	Manifests     []descriptor `json:"manifests,omitempty"`
	Config        *descriptor  `json:"config,omitempty"`
	Layers        []descriptor `json:"layers,omitempty"`
}

type configFile struct {
	platform
	Author  string    `json:"author,omitempty"`
	Config  Config    `json:"config"`
	History []History `json:"history,omitempty"`
	RootFS  struct {
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
}

// source is a registry or an OCI layout. What it returns is not yet verified.
type source interface {
	openManifest(ctx context.Context, d descriptor) (io.ReadCloser, error)
	openBlob(ctx context.Context, d descriptor) (io.ReadCloser, error)
}

// plan is an image whose config is checked and whose layers are still to be read.
type plan struct {
	digest    string
	author    string
	config    Config
	history   []History
	diffIDs   []string
	layers    []descriptor
	openLayer func(ctx context.Context, i int) (io.ReadCloser, error)
	voucher   voucher // nil unless a registry serves the layers
}

// check makes d's digest safe to put in a path or a URL.
func (d descriptor) check() error {
	if !validDigest(d.Digest) || d.Size < 0 {
		return fmt.Errorf("descriptor %.100q of %d bytes is not valid; digests must be sha256", d.Digest, d.Size)
	}
	return nil
}

// runsHere gives an image that leaves its platform out the benefit of the doubt.
func (p platform) runsHere() bool {
	return (p.OS == "" || p.OS == "linux") && (p.Architecture == "" || p.Architecture == runtime.GOARCH)
}

func (p platform) String() string {
	return strings.TrimSuffix(p.OS+"/"+p.Architecture+"/"+p.Variant, "/")
}

func wrongPlatform(offered string) error {
	return fmt.Errorf("%w: the image is for %.300q and this host runs %s; use an image built for %[3]s",
		ErrPlatform, offered, hostPlatform)
}

func parseManifest(data []byte) (manifest, error) {
	var m manifest
	if err := json.Unmarshal(data, &m); err != nil {
		return m, fmt.Errorf("the manifest is not valid: %w", err)
	}
	if m.SchemaVersion != 2 {
		return m, fmt.Errorf("manifest schema %d is not supported; push the image again with a current tool", m.SchemaVersion)
	}
	if m.Config != nil && len(m.Manifests) > 0 {
		return m, errors.New("the manifest is both an image and an index")
	}
	return m, nil
}

func fetchDocument(ctx context.Context, open func(context.Context, descriptor) (io.ReadCloser, error), d descriptor) ([]byte, error) {
	if err := d.check(); err != nil {
		return nil, err
	}
	r, err := open(ctx, d)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return readDocument(newVerifier(r, d))
}

// planImage goes from a verified manifest or index to this host's image.
func planImage(ctx context.Context, src source, top []byte) (*plan, error) {
	m, err := parseManifest(top)
	for depth := 0; err == nil && m.Config == nil; depth++ {
		if depth == maxIndexDepth {
			return nil, fmt.Errorf("the index is %w of %d levels", ErrLimit, maxIndexDepth)
		}
		m, err = descend(ctx, src, m)
	}
	if err != nil {
		return nil, err
	}
	if t := m.Config.MediaType; t != mediaOCIConfig && t != mediaDockerConfig {
		return nil, fmt.Errorf("this is an artifact of type %.100q, not a container image", t)
	}
	for _, layer := range m.Layers {
		if err := layer.check(); err != nil {
			return nil, err
		}
	}
	config, err := fetchDocument(ctx, src.openBlob, *m.Config)
	if err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	p := &plan{digest: digestOf(top), layers: m.Layers, openLayer: func(ctx context.Context, i int) (io.ReadCloser, error) {
		return src.openBlob(ctx, m.Layers[i])
	}}
	p.voucher, _ = src.(voucher)
	return p, p.setConfig(config)
}

func descend(ctx context.Context, src source, index manifest) (manifest, error) {
	choices, err := forThisHost(index.Manifests)
	if err != nil {
		return manifest{}, err
	}
	data, err := fetchDocument(ctx, src.openManifest, choices[0])
	if err != nil {
		return manifest{}, fmt.Errorf("manifest: %w", err)
	}
	return parseManifest(data)
}

// forThisHost returns the entries of an index that may run here, best first: a
// stated platform before none, and the variant that asks least of the CPU.
func forThisHost(entries []descriptor) ([]descriptor, error) {
	var stated, unstated []descriptor
	var others []string
	for _, d := range entries {
		switch {
		case d.Platform == nil:
			unstated = append(unstated, d)
		case d.Platform.runsHere():
			stated = append(stated, d)
		case d.Platform.OS != "unknown": // which marks an attestation
			others = append(others, d.Platform.String())
		}
	}
	slices.SortStableFunc(stated, func(a, b descriptor) int { return strings.Compare(a.Platform.Variant, b.Platform.Variant) })
	if choices := append(stated, unstated...); len(choices) > 0 {
		return choices, nil
	}
	if len(others) == 0 {
		return nil, errors.New("the index lists no image")
	}
	return nil, wrongPlatform(strings.Join(others, ", "))
}

func (p *plan) setConfig(data []byte) error {
	var c configFile
	if err := json.Unmarshal(data, &c); err != nil {
		return fmt.Errorf("the image's config is not valid: %w", err)
	}
	p.author, p.config, p.history, p.diffIDs = c.Author, c.Config, c.History, c.RootFS.DiffIDs
	switch {
	case !c.runsHere():
		return wrongPlatform(c.String())
	case len(p.layers) > maxPlannedLayers:
		return fmt.Errorf("the image is %w of %d layers; squash it", ErrLimit, maxPlannedLayers)
	case len(p.layers) != len(p.diffIDs):
		return fmt.Errorf("the manifest lists %d layers and the config %d", len(p.layers), len(p.diffIDs))
	case slices.ContainsFunc(p.diffIDs, func(id string) bool { return !validDigest(id) }):
		return errors.New("the config has a diff ID that is not a sha256 digest")
	}
	return nil
}
