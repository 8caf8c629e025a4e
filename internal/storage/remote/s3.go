package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// address is a parsed s3://bucket/prefix?endpoint=URL&region=R.
type address struct {
	bucket, prefix, host, region string
	secure                       bool
}

var errGoogle = fmt.Errorf("a bucket of Google Cloud Storage cannot be used, since it does not promise to honour If-None-Match on a PUT, "+
	"and so two hosts could run one sandbox; use another S3 store: %w", errors.ErrUnsupported)

// parseAddress never repeats text, in which a key may have been put by mistake.
func parseAddress(text string) (a address, err error) {
	u, err := url.Parse(text)
	if err == nil && (u.Scheme == "gs" || u.Scheme == "gcs") {
		return a, errGoogle
	}
	if err != nil || len(text) > 2048 || u.Scheme != "s3" || u.Fragment != "" {
		return a, errors.New("use a folder, or s3://bucket/prefix?endpoint=URL&region=R")
	}
	if u.User != nil {
		return a, errors.New("keys do not go in the address")
	}
	a = address{bucket: u.Host, prefix: strings.Trim(u.Path, "/"), host: "s3.amazonaws.com", secure: true}
	if err := s3utils.CheckValidBucketNameStrict(a.bucket); err != nil {
		return a, fmt.Errorf("the bucket: %w", err)
	}
	for name := range strings.SplitSeq(a.prefix, "/") {
		if a.prefix != "" && store.CheckName(name) != nil || len(a.prefix) > 512 {
			return a, fmt.Errorf("the prefix is up to 512 bytes of names between slashes: %w", store.ErrName)
		}
	}
	query, err := url.ParseQuery(u.RawQuery)
	for name, values := range query {
		if name != "endpoint" && name != "region" || len(values) != 1 {
			err = errors.ErrUnsupported
		}
	}
	if err != nil {
		return a, errors.New("its options are endpoint and region, once each")
	}
	a.region = query.Get("region")
	if query.Has("region") && store.CheckName(a.region) != nil {
		return a, fmt.Errorf("the region: %w", store.ErrName)
	}
	if query.Has("endpoint") {
		e, err := url.Parse(query.Get("endpoint"))
		if err != nil || e.Scheme != "http" && e.Scheme != "https" || e.Hostname() == "" || e.User != nil ||
			strings.Trim(e.Path, "/")+e.RawQuery+e.Fragment != "" {
			return a, errors.New("the endpoint is https://HOST[:PORT] or http://HOST[:PORT]")
		}
		if strings.HasSuffix("."+strings.TrimSuffix(strings.ToLower(e.Hostname()), "."), ".googleapis.com") {
			return a, errGoogle
		}
		a.host, a.secure, a.region = e.Host, e.Scheme == "https", cmp.Or(a.region, "us-east-1")
	}
	return a, nil
}

// bucket keeps objects in an S3 store.
type bucket struct {
	address
	client    minio.Core
	transport *http.Transport
}

func openBucket(c *Config) (*bucket, error) {
	a, err := parseAddress(c.Location)
	if err != nil {
		return nil, err
	}
	if (c.AccessKey == "") != (c.SecretKey == "") || c.AccessKey == "" && c.SessionToken != "" {
		return nil, errors.New("give both an access key and a secret key, or neither")
	}
	b := &bucket{address: a, transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment, DisableCompression: true, MaxResponseHeaderBytes: 64 << 10,
		MaxIdleConnsPerHost: parallel, IdleConnTimeout: c.Timeout / 2,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: c.Timeout}).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return watchedConn{conn, c.Timeout}, nil
		},
	}}
	b.client.Client, err = minio.New(a.host, &minio.Options{
		Creds:  credentialsOf(c),
		Secure: a.secure, Region: a.region, Transport: boundedReplies{b.transport}, MaxRetries: 4,
	})
	return b, err
}

// watchedConn fails once nothing has moved, either way, for the timeout.
type watchedConn struct {
	net.Conn
	timeout time.Duration
}

func (c watchedConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.timeout)) // if closed, the read says so
	return c.Conn.Read(p)
}

func (c watchedConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.timeout)) // if closed, the write says so
	return c.Conn.Write(p)
}

// boundedReplies cuts short the bodies that the client reads whole: all but an object's.
type boundedReplies struct{ http.RoundTripper }

func (t boundedReplies) RoundTrip(r *http.Request) (*http.Response, error) {
	reply, err := t.RoundTripper.RoundTrip(r)
	if err == nil && (r.Method != http.MethodGet || r.URL.RawQuery != "" || reply.StatusCode != http.StatusOK && reply.StatusCode != http.StatusPartialContent) {
		reply.Body = http.MaxBytesReader(nil, reply.Body, maxRecord)
	}
	return reply, err
}

// explain keeps the store's own words short and printable.
func explain(ctx context.Context, err error) error {
	reply := minio.ToErrorResponse(err)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case reply.Code == minio.NoSuchKey:
		return errAbsent
	case reply.StatusCode == http.StatusPreconditionFailed:
		return errPresent
	case reply.StatusCode != 0:
		return fmt.Errorf("S3 answered %d %s", reply.StatusCode, protocol.Printable(fmt.Sprintf("%.64s: %.300s", reply.Code, reply.Message)))
	}
	return err
}

func (b *bucket) get(ctx context.Context, key string, offset int64) (io.ReadCloser, error) {
	var options minio.GetObjectOptions
	if offset > 0 {
		_ = options.SetRange(offset, 0) // which means to the end
	}
	r, _, _, err := b.client.GetObject(ctx, b.bucket, path.Join(b.prefix, key), options)
	return r, explain(ctx, err)
}

func (b *bucket) has(ctx context.Context, key string) (bool, error) {
	_, err := b.client.StatObject(ctx, b.bucket, path.Join(b.prefix, key), minio.StatObjectOptions{})
	if err = explain(ctx, err); errors.Is(err, errAbsent) {
		return false, nil
	}
	return err == nil, err
}

func (b *bucket) put(ctx context.Context, key string, data *io.SectionReader, ifAbsent bool) (err error) {
	// The store checks the digest, so damage on the way is refused while the original exists.
	options := minio.PutObjectOptions{SendContentMd5: true, DisableContentSha256: true}
	if ifAbsent {
		options.SetMatchETagExcept("*")
	}
	// Amazon answers 409 to a conditional put that overlaps another, and wants it sent again.
	for range maxTries {
		_, err = b.client.Client.PutObject(ctx, b.bucket, path.Join(b.prefix, key), io.NewSectionReader(data, 0, data.Size()), data.Size(), options)
		if minio.ToErrorResponse(err).StatusCode != http.StatusConflict {
			break
		}
	}
	return explain(ctx, err)
}

func (b *bucket) remove(ctx context.Context, key string) error {
	if err := explain(ctx, b.client.RemoveObject(ctx, b.bucket, path.Join(b.prefix, key), minio.RemoveObjectOptions{})); !errors.Is(err, errAbsent) {
		return err
	}
	return nil
}

func (b *bucket) list(ctx context.Context, folder string, visit func(string, time.Time) error) error {
	// Pages can be empty, so the count of objects does not bound their number.
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	prefix := path.Join(b.prefix, folder) + "/"
	for object := range b.client.ListObjectsIter(ctx, b.bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		if object.Err != nil {
			return explain(ctx, object.Err)
		}
		if err := visit(strings.TrimPrefix(object.Key, prefix), object.LastModified); err != nil {
			return err
		}
	}
	return context.Cause(ctx) // the client ends a listing silently when ctx ends
}

func (b *bucket) close() { b.transport.CloseIdleConnections() }

func (*bucket) prepare() error { return nil }
