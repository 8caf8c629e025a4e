package trust

import (
	"bytes"
	"errors"
)

const (
	// alias names the CA in a Java key store.
	alias = caName
	// maxEntries bounds the certificates of a store, which has about 150.
	maxEntries = 10_000
)

var (
	errKeyStore = errors.New("not a sound Java key store, in the format JKS or PKCS #12")
	errPassword = errors.New("the key store has a password of its own; import " + caFile + " with keytool")
)

func isKeyStore(store []byte) bool {
	return bytes.HasPrefix(store, []byte(jksMagic)) || len(parsePKCS12(store)) > 0
}

func (c *certificate) addToKeyStore(store []byte) ([]byte, error) {
	switch {
	case len(store) == 0 || bytes.Contains(store, c.der):
		return store, nil
	case bytes.HasPrefix(store, []byte(jksMagic)):
		return editJKS(store, c.der, c.jksEntry())
	}
	return editPKCS12(store, c.der, c.pkcs12Bag())
}

func (c *certificate) removeFromKeyStore(store []byte) ([]byte, error) {
	if bytes.HasPrefix(store, []byte(jksMagic)) {
		return editJKS(store, c.der, nil)
	}
	return editPKCS12(store, c.der, nil)
}

// utf16 encodes ASCII text as Java does.
func utf16(text string) (out []byte) {
	for i := range len(text) {
		out = append(out, 0, text[i])
	}
	return out
}
