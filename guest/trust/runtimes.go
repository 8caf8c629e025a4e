package trust

import (
	"bytes"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
)

// The stores that runtimes bring along: Python's package certifi, and Java's.
const (
	certifiFolder = "certifi"
	certifiFile   = "cacert.pem"
	javaFolder    = "security"
	javaFile      = "cacerts"
)

// foreignParts mark the paths of package caches and container engines, whose files are copied
// to other places and checked against their hashes.
var foreignParts = []string{
	"/pkgs/", "/nix/store/", "/containers/storage/", "/lib/docker/", "/share/docker/", "/containerd/", "/buildkit/",
}

// productParts mark where builds put a runtime that is to be shipped.
var productParts = []string{"/build/", "/target/", "/dist/"}

func containsAny(text string, parts []string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}

func isPackages(name string) bool { return name == "site-packages" || name == "dist-packages" }

// packagesOf returns the folder of Python packages that a folder named certifi is in, or "".
func packagesOf(certifi string) string {
	packages := strings.TrimSuffix(path.Dir(certifi), "/pip/_vendor")
	if !isPackages(path.Base(packages)) {
		return ""
	}
	return packages
}

// storeIn returns the path of the store that a folder would hold, judging by its path, or "".
func storeIn(folder string) string {
	switch name := path.Base(folder); {
	case name == javaFolder && path.Base(path.Dir(folder)) == "lib":
		return folder + "/" + javaFile
	case name == certifiFolder && packagesOf(folder) != "":
		return folder + "/" + certifiFile
	}
	return ""
}

// isInstalled reports whether a store is there to be used here. The others are part of the
// user's work or of a cache, and would carry the CA out of the sandbox.
func (r root) isInstalled(store string) bool {
	inAnotherRoot := containsAny(store[1:], []string{"/usr/lib/", "/usr/local/"})
	if inAnotherRoot || containsAny(store, foreignParts) {
		return false
	}
	if path.Base(store) == javaFile {
		return !containsAny(store, productParts) && !r.isTracked(store)
	}
	// The packages are in PREFIX/lib/pythonN/site-packages.
	prefix := path.Join(packagesOf(path.Dir(store)), "../../..")
	isEnvironment := path.Base(prefix) == ".local" || prefix == "/usr/local" ||
		slices.ContainsFunc([]string{"/bin", "/pyvenv.cfg", "/conda-meta"}, func(sign string) bool { return r.exists(prefix + sign) })
	return isEnvironment && !r.isTracked(store)
}

// isTracked reports whether the nearest Git work tree lists a file, or may be checking it out.
func (r root) isTracked(file string) bool {
	for top := path.Dir(file); top != "/"; top = path.Dir(top) {
		if !r.exists(top + "/.git") {
			continue
		}
		// In a linked work tree or a submodule, .git is a file that names the true folder.
		git := top + "/.git"
		if text, err := r.read(git); err == nil {
			git = strings.TrimSpace(strings.TrimPrefix(string(text), "gitdir:"))
			if !path.IsAbs(git) {
				git = top + "/" + git
			}
		}
		return r.exists(git+"/index.lock") || r.mentions(git+"/index", file[len(top)+1:]+"\x00")
	}
	return false
}

// mentions searches the first 64 MiB of a file.
func (r root) mentions(name, text string) bool {
	f, info, err := r.openRegular(name)
	if err != nil {
		return false
	}
	defer f.Close()
	const step = 32 << 10
	buffer := make([]byte, step+len(text))
	for at := int64(0); at < min(info.Size, 64<<20); at += step {
		n, err := f.ReadAt(buffer, at)
		if bytes.Contains(buffer[:n], []byte(text)) {
			return true
		}
		if err != nil && !errors.Is(err, io.EOF) {
			break
		}
	}
	return false
}

func (in *installation) addToRuntimes() (failures error) {
	for _, store := range in.knownStores() {
		failures = errors.Join(failures, unlessAbsent(in.addToRuntime(store)))
	}
	return failures
}

func (in *installation) addToRuntime(store string) error {
	if !in.isInstalled(store) {
		return nil
	}
	// A link leads to the system's store, or else to a cache.
	if end := path.Clean(in.follow(store)); end != store && !strings.HasPrefix(end, "/etc/") {
		return nil
	}
	err := in.edit(store, func(old []byte) ([]byte, error) {
		switch {
		case path.Base(store) == javaFile:
			return in.ca.addToKeyStore(old)
		case holdsCertificates(old):
			return in.ca.addToBundle(old), nil
		}
		return old, nil
	})
	if err == nil {
		in.record.addStore(store)
	}
	return err
}

// removeFromRuntimes also reaches the copies that have been made of runtimes.
func (in *installation) removeFromRuntimes() (failures error) {
	for _, store := range in.knownStores() {
		failures = errors.Join(failures, in.removeFromFile(store))
	}
	return failures
}

// knownStores has those of the record, and those that a search finds.
func (in *installation) knownStores() []string {
	stores := in.search(maxFolders)
	for _, store := range in.record.Stores {
		if path.IsAbs(store) && storeIn(path.Dir(store)) == store {
			stores = appendNew(stores, store)
		}
	}
	return stores
}
