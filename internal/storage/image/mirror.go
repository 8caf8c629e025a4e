package image

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/bulkhead-vm/bulkhead/api"
)

const maxMirrors = 64

// endpoint is an image at a registry or at a mirror of one.
type endpoint struct {
	Host, Repository string
	// Identifier is a tag or a digest.
	Identifier string
	// PlainHTTP may be tried after HTTPS. It is only ever set for loopback.
	PlainHTTP bool
}

func (r reference) endpoint() endpoint {
	return endpoint{Host: r.host, Repository: r.repository, Identifier: r.identifier(), PlainHTTP: isLoopback(r.host)}
}

// Registries is what a store knows of registries. The zero value has no mirrors.
type Registries struct {
	mirrors []mirror
	log     *slog.Logger
	packed  packedLayers
}

type mirror struct {
	of, host string
	// prefix goes before each repository. It is empty, or ends in a slash.
	prefix    string
	plainHTTP bool
}

// SetMirrors takes entries of the form [HOST=]URL. Call it before the first pull. log hears of
// each mirror that a pull gives up on.
func (r *Registries) SetMirrors(entries []string, log *slog.Logger) error {
	if len(entries) > maxMirrors {
		return fmt.Errorf("%w registry mirrors: there are %d, and the limit is %d", api.ErrInvalid, len(entries), maxMirrors)
	}
	r.log = log
	for i, entry := range entries {
		m, err := parseMirror(entry)
		if err != nil {
			// The entry is not quoted, since it may hold a password.
			return fmt.Errorf("%w registry mirror %d: %w; the form is [HOST=]https://MIRROR[/PREFIX]", api.ErrInvalid, i+1, err)
		}
		r.mirrors = append(r.mirrors, m)
	}
	return nil
}

func parseMirror(entry string) (mirror, error) {
	of, address, named := strings.Cut(entry, "=")
	if !named || strings.Contains(of, "://") && !strings.Contains(address, "://") {
		of, address = "default", entry
	}
	of, address = strings.ToLower(strings.TrimSpace(of)), strings.TrimSpace(address)
	if of == "default" {
		of = name.DefaultRegistry
	}
	// A name's own parser resolves the default registry's alias.
	probe, err := parseReference(of + "/a")
	if err != nil || !startsWithHost(of+"/") || strings.Contains(of, "/") {
		return mirror{}, errors.New("what comes before = is not a registry's host, as it starts an image's name")
	}

	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "https" && u.Scheme != "http" || !validHost(u.Host) || len(address) > maxReference:
		return mirror{}, errors.New("it is not an https URL")
	case u.User != nil:
		return mirror{}, fmt.Errorf("it has credentials, which belong in Docker's config (docker login %s)", u.Host)
	case u.RawQuery != "" || u.Fragment != "":
		return mirror{}, errors.New("it has a query or a fragment")
	case u.Scheme == "http" && !isLoopback(strings.ToLower(u.Host)):
		return mirror{}, errPlainHTTP
	}
	m := mirror{of: probe.host, host: strings.ToLower(u.Host), plainHTTP: u.Scheme == "http"}
	for i, part := range strings.FieldsFunc(u.Path, func(r rune) bool { return r == '/' }) {
		if i == 0 && part == "v2" { // the API's own, which other tools' settings spell out
			continue
		}
		if !validComponent(part) {
			return mirror{}, errors.New("its path is not the start of a repository's name")
		}
		m.prefix += part + "/"
	}
	return m, nil
}

// mirrorsOf returns where else to look for an image, in order.
func (r *Registries) mirrorsOf(ref reference) (found []endpoint) {
	for _, m := range r.mirrors {
		if strings.EqualFold(m.of, ref.host) {
			found = append(found, endpoint{Host: m.host, Repository: m.prefix + ref.repository, Identifier: ref.identifier(), PlainHTTP: m.plainHTTP})
		}
	}
	return found
}
