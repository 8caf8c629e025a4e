package trust

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	debianAnchors = "/usr/local/share/ca-certificates"
	hashedFolder  = "/etc/ssl/certs"
	anchorName    = caName + ".crt"
)

// families lists where each kind of distribution takes local CAs from when it rebuilds its
// stores. The first also serves Alpine, and any root that is none of the others.
var families = []struct {
	anchors string
	ids     []string // as in os-release(5)
}{
	{debianAnchors, nil},
	{"/etc/pki/ca-trust/source/anchors", []string{"fedora", "rhel", "centos", "azurelinux", "mariner"}},
	{"/etc/ca-certificates/trust-source/anchors", []string{"arch"}},
	{"/etc/pki/trust/anchors", []string{"suse", "opensuse", "sles"}},
}

// systemBundles are often links to one another. A root that has none gets the first.
var systemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

var systemKeyStores = []string{"/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/var/lib/ca-certificates/java-cacerts"}

// rebuiltFolders hold all that the families' tools make from the anchors.
var rebuiltFolders = []string{"/etc/ssl", "/etc/pki", "/etc/ca-certificates", "/var/lib/ca-certificates"}

func (in *installation) addToSystem(publicRoots func() ([]byte, error)) error {
	var failures []error
	anchors := in.anchorFolders()
	for _, folder := range anchors {
		failures = append(failures, in.put(folder+"/"+anchorName, in.ca.pem, 0o644))
	}
	failures = append(failures, in.addToBundles(publicRoots))
	failures = append(failures, unlessAbsent(in.addHashedLink(anchors[0]+"/"+anchorName)))
	for _, store := range systemKeyStores {
		failures = append(failures, unlessAbsent(in.edit(store, in.ca.addToKeyStore)))
	}
	return errors.Join(failures...)
}

// anchorFolders has those that exist, and that of the root's own family. No other is made, since
// tools such as mkcert tell the family by these folders.
func (in *installation) anchorFolders() (folders []string) {
	ids := in.distribution()
	own := 0
	for i, family := range families {
		if slices.ContainsFunc(family.ids, func(id string) bool { return slices.Contains(ids, id) }) {
			own = i
		}
	}
	folders = []string{families[own].anchors}
	for _, family := range families {
		if in.exists(family.anchors) {
			folders = appendNew(folders, family.anchors)
		}
	}
	return folders
}

// distribution returns the IDs of the root's distribution, and of those that it is like.
func (in *installation) distribution() (ids []string) {
	text, err := in.read("/etc/os-release")
	if err != nil {
		text, _ = in.read("/usr/lib/os-release") // a root need have neither
	}
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, "="); key == "ID" || key == "ID_LIKE" {
			ids = append(ids, strings.Fields(strings.Trim(value, "\"' \r\n"))...)
		}
	}
	return ids
}

// addToBundles also makes protocol.TrustBundle. That is a link to the system's bundle, so that
// a CA which the user adds there counts for the programs that read the variables.
func (in *installation) addToBundles(publicRoots func() ([]byte, error)) error {
	var failures []error
	var live string
	var roots []byte
	var seen []string
	for _, name := range systemBundles {
		file := path.Clean(in.follow(name))
		if slices.Contains(seen, file) {
			continue
		}
		seen = append(seen, file)

		var amended []byte
		err := in.edit(name, func(old []byte) ([]byte, error) {
			if !holdsCertificates(old) {
				return old, nil
			}
			amended = in.ca.addToBundle(old)
			return amended, nil
		})
		failures = append(failures, unlessAbsent(err))
		switch {
		case amended == nil || live != "":
		case err == nil:
			live = name
		default:
			roots = slices.Clone(amended)
		}
	}
	if live == "" && roots == nil {
		public, err := publicRoots()
		failures = append(failures, err)
		roots = in.ca.addToBundle(slices.Clip(public))
		live, err = in.makeBundle(roots)
		failures = append(failures, err)
	}
	if live == "" {
		failures = append(failures, in.put(protocol.TrustBundle, roots, 0o644))
	} else {
		failures = append(failures, in.link(protocol.TrustBundle, strings.TrimPrefix(live, "/etc/")))
	}
	return errors.Join(failures...)
}

// makeBundle returns "" if something that cannot be replaced is in the way.
func (in *installation) makeBundle(roots []byte) (name string, err error) {
	name = systemBundles[0]
	before, err := in.read(name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return "", nil // addToBundles has met the same error
	}
	if err := in.replaceWhole(name, before, roots); err != nil {
		return "", err
	}
	return name, nil
}

// addHashedLink makes the two links that update-ca-certificates would.
func (in *installation) addHashedLink(anchor string) error {
	const name = caName + ".pem"
	if err := in.link(hashedFolder+"/"+name, anchor); err != nil {
		return err
	}
	hash := in.ca.subjectHash()
	for i := range 10 {
		hashed := fmt.Sprintf("%s/%s.%d", hashedFolder, hash, i)
		if _, err := in.lstat(hashed); absent(err) || in.target(hashed) == name {
			return in.link(hashed, name)
		}
	}
	return fmt.Errorf("%s has ten other certificates with the hash %s", hashedFolder, hash)
}

func (in *installation) removeFromSystem() error {
	failures := []error{in.unlink(protocol.TrustBundle)}
	for _, family := range families {
		failures = append(failures, in.unlink(family.anchors+"/"+anchorName))
	}
	var files, links []string
	for _, folder := range rebuiltFolders {
		in.gather(folder, 5, &files, &links)
	}
	// A bundle may be a link to anywhere.
	for _, name := range slices.Concat(systemBundles, systemKeyStores) {
		files = appendNew(files, in.follow(name))
	}
	gone := []string{anchorName}
	for _, file := range files {
		existed := in.exists(file)
		failures = append(failures, in.removeFromFile(file))
		if existed && !in.exists(file) {
			gone = append(gone, path.Base(file))
		}
	}
	failures = append(failures, in.removeLinksTo(gone, links))
	return errors.Join(failures...)
}

// removeFromFile passes over a file that Install could not have changed.
func (in *installation) removeFromFile(name string) error {
	err := in.edit(name, in.ca.removeFrom)
	if errors.Is(err, errNotRegular) || errors.Is(err, errTooLarge) {
		return nil
	}
	return unlessAbsent(err)
}

// gather lists the files and the symbolic links under a folder.
func (in *installation) gather(folder string, depth int, files, links *[]string) {
	if depth == 0 || len(*files)+len(*links) > maxEntries {
		return
	}
	for _, e := range in.list(folder, func(byte, []byte) bool { return true }) {
		switch name := folder + "/" + e.name; e.kind {
		case unix.DT_REG:
			*files = append(*files, name)
		case unix.DT_LNK:
			*links = append(*links, name)
		case unix.DT_DIR:
			in.gather(name, depth-1, files, links)
		}
	}
}

// removeLinksTo removes the links that led to files of those names, which are gone, and then the
// links to those links.
func (in *installation) removeLinksTo(gone, links []string) (failures error) {
	byTarget := map[string][]string{}
	for _, link := range links {
		target := path.Base(in.target(link))
		byTarget[target] = append(byTarget[target], link)
	}
	for i := 0; i < len(gone); i++ {
		for _, link := range byTarget[gone[i]] {
			if !in.exists(link) {
				failures = errors.Join(failures, in.unlink(link))
				gone = appendNew(gone, path.Base(link))
			}
		}
	}
	return failures
}
