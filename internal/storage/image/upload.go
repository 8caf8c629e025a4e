package image

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// push is the side of a push that talks to the registry. The manifest goes last, so the tag
// moves only once the image is whole.
func (c *conversion) push(ctx context.Context) error {
	r, err := c.connect(ctx, pushScope)
	if err != nil {
		return err
	}
	defer r.close()
	for layer := 1; ; layer++ {
		blob, err := nextBlob.Call(ctx, c.store, calls.None{})
		if err != nil {
			return err
		}
		if blob.Digest == "" {
			break
		}
		if err := r.putBlob(ctx, blob, c.readBlob); err != nil {
			return fmt.Errorf("layer %d: %w", layer, err)
		}
	}
	docs, err := readDocuments.Call(ctx, c.store, calls.None{})
	if err != nil {
		return err
	}
	err = r.putBlob(ctx, describeDocument(mediaOCIConfig, docs.Config), func(context.Context) (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(docs.Config)), nil
	})
	if err != nil {
		return fmt.Errorf("config: %w", err)
	}
	return r.putManifest(ctx, c.Remote.Identifier, docs.Manifest)
}

func (c *conversion) readBlob(ctx context.Context) (io.ReadCloser, error) {
	_, files, err := readBlob.Exchange(ctx, c.store, calls.None{}, 1)
	if err != nil {
		return nil, err
	}
	return files[0], nil
}

// putBlob uploads a blob in one request, unless the registry has it. Each attempt asks again,
// since an upload whose answer was lost may have arrived.
func (r *registry) putBlob(ctx context.Context, d descriptor, open func(context.Context) (io.ReadCloser, error)) error {
	return r.retry(ctx, func() error {
		if has, err := r.askForBlob(ctx, d); has || err != nil {
			return err
		}
		location, err := r.startUpload(ctx, d)
		if err != nil {
			return err
		}
		body, err := open(ctx)
		if err != nil {
			return err
		}
		defer body.Close()
		return r.put(ctx, location, "application/octet-stream", body, d.Size)
	})
}

// startUpload returns where to put the blob.
func (r *registry) startUpload(ctx context.Context, d descriptor) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.prefix+"/blobs/uploads/", nil)
	if err != nil {
		return "", err
	}
	resp, err := r.send(req, http.StatusAccepted)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	location, err := resp.Location()
	if err != nil {
		return "", fmt.Errorf("start an upload: %w", err)
	}
	// The query holds the upload's state or a signature, so it stays as it came.
	if location.RawQuery != "" {
		location.RawQuery += "&"
	}
	location.RawQuery += "digest=" + d.Digest
	return location.String(), nil
}

func (r *registry) putManifest(ctx context.Context, tag string, manifest []byte) error {
	return r.retry(ctx, func() error {
		return r.put(ctx, r.prefix+"/manifests/"+tag, mediaOCIManifest, bytes.NewReader(manifest), int64(len(manifest)))
	})
}

func (r *registry) put(ctx context.Context, url, mediaType string, body io.Reader, size int64) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, url, body)
	if err != nil {
		return err
	}
	req.ContentLength = size
	req.Header.Set("Content-Type", mediaType)
	// The specification has 201, and registries also answer with the others.
	resp, err := r.send(req, http.StatusCreated, http.StatusOK, http.StatusAccepted, http.StatusNoContent)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}
