package image

import (
	"fmt"
	"net/url"
	"strings"
)

const (
	// No registry can have this host, since RFC 2606 keeps .invalid out of the DNS.
	reservedHost   = "bulkhead.invalid"
	reservedReason = "names under " + reservedHost + " are Bulkhead's own"

	// InternalPrefix starts the names of the images that Bulkhead keeps for itself, such as
	// cached steps of builds. No user can name them.
	InternalPrefix = reservedHost + "/"

	// AllOwnedPrefix starts the stored name of every key's own image. The key's name follows.
	AllOwnedPrefix = InternalPrefix + ownedFolder
	ownedFolder    = "keys/"
	maxKeyName     = 64
)

// isReservedHost knows every spelling that would resolve alike.
func isReservedHost(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	return strings.EqualFold(strings.TrimRight(host, "."), reservedHost)
}

func reservedError(name string) error {
	return fmt.Errorf("%w %.200q: %s; use another", ErrName, name, reservedReason)
}

// SplitOwned takes apart what [OwnedName] returned. For any other name, key is empty.
func SplitOwned(stored string) (key, name string) {
	rest, owned := strings.CutPrefix(stored, AllOwnedPrefix)
	key, name, whole := strings.Cut(rest, "/")
	if !owned || !whole || len(key) > maxKeyName || !only(key, lowerAndDigits+"-") {
		return "", stored
	}
	return key, name
}

// parseOwned keeps the key's own name whole, with any host and port in it, so the result is
// not always in Docker's grammar. It never goes to a registry.
func parseOwned(key, name string) (reference, error) {
	if strings.HasPrefix(name, InternalPrefix) {
		return reference{}, reservedError(name)
	}
	r, err := parseReference(name)
	if err != nil {
		return reference{}, err
	}
	r.host, r.repository = reservedHost, ownedFolder+key+"/"+r.shortRepository()
	return r, nil
}

// OwnedName returns the name under which a key's own image is stored.
func OwnedName(key, name string) (string, error) {
	r, err := parseOwned(key, name)
	if err != nil {
		return "", err
	}
	return r.String(), nil
}

// OwnedPrefix starts the stored names of all of a key's own images.
func OwnedPrefix(key string) string { return AllOwnedPrefix + key + "/" }

// IsInternal reports whether a name is one that no user may see or give. Those of keys' own
// images are not, since the operator lists, runs and removes them.
func IsInternal(name string) bool {
	key, _ := SplitOwned(name)
	return key == "" && strings.HasPrefix(name, InternalPrefix)
}

// CheckVisible refuses an internal name. It is for a user's name of an image that exists.
func CheckVisible(name string) error {
	if IsInternal(name) {
		return reservedError(name)
	}
	return nil
}

// CheckOrdinary refuses internal names and the stored names of keys' images.
func CheckOrdinary(name string) error {
	if strings.HasPrefix(name, InternalPrefix) {
		return reservedError(name)
	}
	return nil
}

// NewName returns the normal form of a user's name for an image that is about to be made.
func NewName(name string) (string, error) {
	if err := CheckOrdinary(name); err != nil {
		return "", err
	}
	r, err := parseReference(name)
	if err != nil {
		return "", err
	}
	if r.digest != "" {
		return "", fmt.Errorf("%w %.200q: a digest follows from an image's content; give a tag", ErrName, name)
	}
	return r.String(), nil
}
