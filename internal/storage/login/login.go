// Package login finds a registry's credentials, as Docker does.
package login

import (
	"context"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Credentials are for one registry. The zero value is anonymous.
type Credentials struct{ Username, Password, Auth, IdentityToken, RegistryToken string }

// Find reads the caller's Docker config, and runs any credential helper that it names.
// repository is HOST/PATH.
func Find(ctx context.Context, repository string) (Credentials, error) {
	host, path, _ := strings.Cut(repository, "/")
	registry, err := name.NewRegistry(host)
	if err != nil || len(repository) > 1024 || strings.ContainsFunc(repository, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return Credentials{}, fmt.Errorf("%w: %.100q", api.ErrImageName, repository)
	}
	found, err := authn.Resolve(ctx, authn.DefaultKeychain, registry.Repo(path))
	var config *authn.AuthConfig
	if err == nil {
		config, err = authn.Authorization(ctx, found)
	}
	if err != nil {
		return Credentials{}, fmt.Errorf("read Docker's credential config: %w", err)
	}
	return Credentials(*config), nil
}

// Authenticator returns them in the form that a transport takes.
func (c Credentials) Authenticator() authn.Authenticator {
	if c == (Credentials{}) {
		return authn.Anonymous
	}
	return authn.FromConfig(authn.AuthConfig(c))
}
