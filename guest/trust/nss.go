package trust

import (
	"bytes"
	"encoding/binary"
	"errors"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Chromium's headless shell reads no policies, only the NSS database in the user's home. That may
// be in use, and is sealed with the user's password. So the CA gets a database of its own, and
// each home's list of modules names that as a second, read-only one.
const (
	nssFolder   = ownFolder + "/nssdb"
	nssDatabase = nssFolder + "/cert9.db"
	nssModule   = "\nlibrary=libsoftokn3.so\nname=Bulkhead gateway\n" +
		"parameters=configdir='sql:" + nssFolder + "' tokenDescription='Bulkhead gateway' flags=readOnly,noKeyDB,noModDB\n\n"

	// Chromium uses the first folder if it exists. Since version 146 it otherwise uses the second.
	oldModules = "/.pki/nssdb/pkcs11.txt"
	newModules = "/.local/share/pki/nssdb/pkcs11.txt"

	maxHomes = 256
)

func (in *installation) addToNSS() error {
	failures := []error{in.put(nssDatabase, in.ca.nssDatabase(), 0o644)}
	for _, folder := range in.homes() {
		home, err := in.enter(folder)
		if err != nil {
			continue
		}
		failures = append(failures, unlessAbsent(addModule(home)))
		home.close()
		in.record.Homes = appendNew(in.record.Homes, folder)
	}
	return errors.Join(failures...)
}

func addModule(home root) error {
	modules := oldModules
	if !home.exists(path.Dir(oldModules)) && home.exists(path.Dir(newModules)) {
		modules = newModules
	}
	if home.exists(modules) {
		return home.edit(modules, func(old []byte) ([]byte, error) {
			if bytes.Contains(old, []byte(nssModule)) {
				return old, nil
			}
			// Only an empty line ends the entry before it.
			return slices.Concat(old, []byte("\n"+nssModule)), nil
		})
	}
	// New files would show in the status of a work tree.
	if home.exists("/.git") {
		return nil
	}
	if err := home.makeFolders(modules, 0o700); err != nil {
		return err
	}
	return home.put(modules, []byte("\n"+nssModule), 0o600)
}

func (in *installation) removeFromNSS() error {
	failures := []error{in.unlink(nssDatabase)}
	in.removeIfEmpty(nssFolder)
	folders := in.homes()
	for _, folder := range in.record.Homes {
		folders = appendNew(folders, folder)
	}
	for _, folder := range folders {
		home, err := in.enter(folder)
		if err != nil {
			continue
		}
		hadModules := home.exists(oldModules)
		failures = append(failures, removeModule(home, oldModules))
		failures = append(failures, removeModule(home, newModules))
		if hadModules && !slices.Contains(in.record.Homes, folder) {
			home.removeIfEmpty("/.pki/nssdb")
			home.removeIfEmpty("/.pki")
		}
		home.close()
	}
	return errors.Join(failures...)
}

func removeModule(home root, modules string) error {
	err := home.edit(modules, func(old []byte) ([]byte, error) {
		before, after, found := bytes.Cut(old, []byte(nssModule))
		if !found {
			return old, nil
		}
		if len(after) == 0 || len(bytes.TrimSpace(before)) == 0 {
			before = bytes.TrimSuffix(before, []byte("\n"))
		} else if !bytes.HasSuffix(before, []byte("\n\n")) {
			after = slices.Concat([]byte("\n"), after)
		}
		if len(before)+len(after) == 0 {
			return nil, nil
		}
		return slices.Concat(before, after), nil
	})
	if errors.Is(err, errNotRegular) {
		return nil
	}
	return unlessAbsent(err)
}

// homes lists root's, people's, and the folder that new ones are copied from. Some may not exist.
func (in *installation) homes() []string {
	homes := []string{"/root", "/etc/skel"}
	for _, e := range in.list("/home", isFolder) {
		homes = append(homes, "/home/"+e.name)
	}
	passwd, _ := in.read("/etc/passwd") // a root need have none
	for line := range strings.Lines(string(passwd)) {
		fields := strings.Split(line, ":")
		if len(fields) < 7 || !path.IsAbs(fields[5]) || len(homes) > maxHomes {
			continue
		}
		uid, err := strconv.ParseUint(fields[2], 10, 32)
		if err != nil || uid < 1000 {
			continue
		}
		home := path.Clean(fields[5])
		if info, err := in.lstat(home); err == nil && uint64(info.Uid) == uid {
			homes = appendNew(homes, home)
		}
	}
	return homes[:min(len(homes), maxHomes)]
}

// nssDatabase has the certificate, and an object that trusts it to vouch for servers. A column is
// a PKCS #11 attribute, named by its number in NSS's pkcs11t.h or pkcs11n.h.
func (c *certificate) nssDatabase() []byte {
	number := func(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }
	yes, no, name := []byte{1}, []byte{0}, []byte("Bulkhead gateway")
	const (
		classCertificate = 1
		classTrust       = 0xce534353
		trustedDelegator = 0xce534352
		mustVerify       = 0xce534353
	)
	columns := []struct {
		name               string
		certificate, trust any
	}{
		{"id", 1, 2},
		{"a0", number(classCertificate), number(classTrust)}, // CKA_CLASS
		{"a1", yes, yes},                             // CKA_TOKEN
		{"a2", no, no},                               // CKA_PRIVATE
		{"a3", name, name},                           // CKA_LABEL
		{"a11", c.der, nil},                          // CKA_VALUE
		{"a80", number(0), nil},                      // CKA_CERTIFICATE_TYPE, X.509
		{"a81", c.issuer.whole, c.issuer.whole},      // CKA_ISSUER
		{"a82", c.serial.whole, c.serial.whole},      // CKA_SERIAL_NUMBER
		{"a101", c.subject.whole, nil},               // CKA_SUBJECT
		{"a102", checksum(c.der), nil},               // CKA_ID
		{"a170", no, no},                             // CKA_MODIFIABLE
		{"ace534352", nil, nil},                      // CKA_NSS_EMAIL, which searches name
		{"ace536358", nil, number(trustedDelegator)}, // CKA_NSS_TRUST_SERVER_AUTH
		{"ace536359", nil, number(mustVerify)},       // CKA_NSS_TRUST_CLIENT_AUTH
		{"ace53635a", nil, number(mustVerify)},       // CKA_NSS_TRUST_CODE_SIGNING
		{"ace53635b", nil, number(mustVerify)},       // CKA_NSS_TRUST_EMAIL_PROTECTION
		{"ace536360", nil, no},                       // CKA_NSS_TRUST_STEP_UP_APPROVED
		{"ace5363b4", nil, checksum(c.der)},          // CKA_NSS_CERT_SHA1_HASH
	}
	var names []string
	rows := make([][]any, 2)
	for _, column := range columns {
		names = append(names, column.name)
		rows[0] = append(rows[0], column.certificate)
		rows[1] = append(rows[1], column.trust)
	}
	return sqliteFile("nssPublic", names, rows)
}
