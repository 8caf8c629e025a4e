package trust

import "bytes"

// Object identifiers in DER, from RFC 7292 and OpenJDK's sun.security.util.KnownOIDs.
const (
	oidData         = "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01"             // 1.2.840.113549.1.7.1
	oidCertBag      = "\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03"     // 1.2.840.113549.1.12.10.1.3
	oidX509         = "\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01"         // 1.2.840.113549.1.9.22.1
	oidFriendlyName = "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14"             // 1.2.840.113549.1.9.20
	oidTrustedUsage = "\x06\x0c\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01" // 2.16.840.1.113894.746875.1.1
	oidAnyUsage     = "\x06\x04\x55\x1d\x25\x00"                                 // 2.5.29.37.0
)

// parsePKCS12 returns a store's version, its content and any MAC, or nothing for another format.
func parsePKCS12(store []byte) []element {
	whole, rest := cutElement(store)
	parts := whole.children(tagSequence)
	if len(rest) > 0 || len(parts) < 2 || string(parts[0].whole) != "\x02\x01\x03" {
		return nil
	}
	return parts
}

// tagged encodes the pair of a type and a value that PKCS #12 is built of.
func tagged(oid string, value []byte, attributes ...byte) []byte {
	return encode(tagSequence, []byte(oid), encode(tagExplicit0, value), attributes)
}

func wrapData(items [][]byte) []byte {
	return tagged(oidData, encode(tagOctets, encode(tagSequence, items...)))
}

// unwrapData returns the items of a ContentInfo, or none if it is encrypted.
func unwrapData(info element) []element {
	pair := info.children(tagSequence)
	if len(pair) != 2 || string(pair[0].whole) != oidData {
		return nil
	}
	return pair[1].only(tagExplicit0).only(tagOctets).children(tagSequence)
}

func (c *certificate) pkcs12Bag() []byte {
	name := encode(tagSequence, []byte(oidFriendlyName), encode(tagSet, encode(tagBMPString, utf16(alias))))
	// Java trusts only the certificates that have this attribute.
	usage := encode(tagSequence, []byte(oidTrustedUsage), encode(tagSet, []byte(oidAnyUsage)))
	return tagged(oidCertBag, tagged(oidX509, encode(tagOctets, c.der)), encode(tagSet, usage, name)...)
}

// editPKCS12 drops the bags of the certificate der, and appends the bag added, if any. It takes
// only a store with no password, as JDKs have had since 18.
func editPKCS12(store, der, added []byte) ([]byte, error) {
	parts := parsePKCS12(store)
	if len(parts) > 2 {
		return nil, errPassword
	}
	if parts == nil || unwrapData(parts[1]) == nil {
		return nil, errKeyStore
	}
	var safes [][]byte
	for _, safe := range unwrapData(parts[1]) {
		bags := unwrapData(safe)
		var kept [][]byte
		for _, bag := range bags {
			if !bytes.Contains(bag.body, der) {
				kept = append(kept, bag.whole)
			}
		}
		switch {
		case len(kept) == len(bags):
			safes = append(safes, safe.whole)
		case len(kept) > 0:
			safes = append(safes, wrapData(kept))
		}
	}
	if added != nil {
		safes = append(safes, wrapData([][]byte{added}))
	}
	return encode(tagSequence, parts[0].whole, wrapData(safes)), nil
}
