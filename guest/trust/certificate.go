package trust

import (
	"bytes"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
)

const maxCertificate = 8 << 10

// ErrCertificate means that the CA cannot be used, and that nothing was changed.
var ErrCertificate = errors.New("the CA must be one certificate of at most 8 KiB, as PEM")

type certificate struct {
	der, pem                []byte
	serial, issuer, subject element
}

func parseCertificate(text []byte) (*certificate, error) {
	block, rest := pem.Decode(text)
	if block == nil || block.Type != "CERTIFICATE" || len(block.Bytes) > maxCertificate || len(bytes.TrimSpace(rest)) > 0 {
		return nil, ErrCertificate
	}
	whole, rest := cutElement(block.Bytes)
	parts := whole.children(tagSequence)
	if len(parts) != 3 || len(rest) > 0 {
		return nil, ErrCertificate
	}
	// TBSCertificate, from RFC 5280. A CA's is version 3, which states its version.
	fields := parts[0].children(tagSequence)
	if len(fields) < 7 || fields[0].tag != tagExplicit0 || fields[1].tag != tagInteger {
		return nil, ErrCertificate
	}
	return &certificate{
		der: block.Bytes, pem: pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes}),
		serial: fields[1], issuer: fields[3], subject: fields[5],
	}, nil
}

// subjectHash is the name under which OpenSSL looks for the certificate in a folder. It hashes
// the subject's parts with their text as UTF-8, in lower case and with single spaces.
func (c *certificate) subjectHash() string {
	var canonical []byte
	for _, set := range c.subject.children(tagSequence) {
		var members [][]byte
		for _, member := range set.children(tagSet) {
			members = append(members, canonicalAttribute(member))
		}
		canonical = append(canonical, encode(tagSet, members...)...)
	}
	return fmt.Sprintf("%08x", binary.LittleEndian.Uint32(checksum(canonical)))
}

func canonicalAttribute(attribute element) []byte {
	pair := attribute.children(tagSequence)
	if len(pair) != 2 || pair[1].tag != tagUTF8String && pair[1].tag != tagPrintableString && pair[1].tag != tagIA5String {
		return attribute.whole
	}
	words := bytes.FieldsFunc(pair[1].body, func(r rune) bool { return r == ' ' || '\t' <= r && r <= '\r' })
	text := bytes.Join(words, []byte(" "))
	for i, b := range text {
		if 'A' <= b && b <= 'Z' {
			text[i] = b - 'A' + 'a'
		}
	}
	return encode(tagSequence, pair[0].whole, encode(tagUTF8String, text))
}
