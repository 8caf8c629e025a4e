package trust

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"slices"
)

const (
	beginBlock = "-----BEGIN "
	// label starts the line that p11-kit puts above the CA, after an empty one. Here it also
	// marks a newline that was added to a bundle that ended without one.
	label = "\n# Bulkhead"
)

func holdsCertificates(bundle []byte) bool { return bytes.Contains(bundle, []byte("CERTIFICATE-----")) }

// findIn returns where the first PEM block of the certificate starts and ends in a bundle.
func (c *certificate) findIn(bundle []byte) (start, end int, found bool) {
	// This much fits the first line of any block, and reaches into the serial number.
	opening := base64.StdEncoding.AppendEncode(nil, c.der[:min(len(c.der), 45)/3*3])
	for from := 0; ; {
		i := bytes.Index(bundle[from:], opening)
		if i < 0 {
			return 0, 0, false
		}
		start = bytes.LastIndex(bundle[from:from+i], []byte(beginBlock))
		if start >= 0 {
			start += from
			// In a TRUSTED CERTIFICATE, its purposes follow the certificate.
			if block, rest := pem.Decode(bundle[start:]); block != nil && bytes.HasPrefix(block.Bytes, c.der) {
				return start, len(bundle) - len(rest), true
			}
		}
		from += i + len(opening)
	}
}

// addToBundle may write to the spare capacity of bundle.
func (c *certificate) addToBundle(bundle []byte) []byte {
	if _, _, found := c.findIn(bundle); found {
		return bundle
	}
	if len(bundle) > 0 && !bytes.HasSuffix(bundle, []byte("\n")) {
		bundle = append(bundle, label+"\n"...)
	}
	return append(bundle, c.pem...)
}

// removeFromBundle returns nil if the bundle held nothing else.
func (c *certificate) removeFromBundle(bundle []byte) []byte {
	for {
		start, end, found := c.findIn(bundle)
		if !found {
			return bundle
		}
		before, after := bundle[:start], bundle[end:]
		lastLine := max(0, bytes.LastIndexByte(bytes.TrimSuffix(before, []byte("\n")), '\n'))
		switch {
		case bytes.HasPrefix(before[lastLine:], []byte(label)):
			before = before[:lastLine]
		case lastLine == 0 && bytes.HasPrefix(before, []byte(label[1:])):
			before, after = nil, bytes.TrimPrefix(after, []byte("\n"))
		}
		var between []byte
		if len(before) > 0 && len(after) > 0 && !bytes.HasSuffix(before, []byte("\n")) {
			between = []byte("\n")
		}
		bundle = slices.Concat(before, between, after)
		if len(bundle) == 0 {
			return nil
		}
	}
}

// removeFromSignatureLists edits the file that p11-kit makes for UEFI firmware, which has an
// EFI_SIGNATURE_LIST for each certificate.
func (c *certificate) removeFromSignatureLists(lists []byte) []byte {
	const header, sizeAt = 44, 16
	start := bytes.Index(lists, c.der) - header
	size := header + len(c.der)
	if start < 0 || int(binary.LittleEndian.Uint32(lists[start+sizeAt:])) != size {
		return lists
	}
	return slices.Concat(lists[:start], lists[start+size:])
}

// removeFrom takes the certificate out of a store of any format.
func (c *certificate) removeFrom(store []byte) ([]byte, error) {
	switch {
	case !bytes.Contains(store, c.der):
		return c.removeFromBundle(store), nil
	case isKeyStore(store):
		return c.removeFromKeyStore(store)
	}
	return c.removeFromSignatureLists(store), nil
}
