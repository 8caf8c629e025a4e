package trust

import (
	"bytes"
	"encoding/binary"
)

// The format of OpenJDK's sun.security.provider.JavaKeyStore.
const (
	jksMagic   = "\xfe\xed\xfe\xed\x00\x00\x00\x02" // with the version
	jksHeader  = len(jksMagic) + 4
	jksKey     = 1
	jksTrusted = 2
)

// jksDigest seals a store with the password that every JDK and distribution gives its own.
func jksDigest(body []byte) []byte {
	return checksum(utf16("changeit"), []byte("Mighty Aphrodite"), body)
}

func (c *certificate) jksEntry() []byte {
	out := binary.BigEndian.AppendUint32(nil, jksTrusted)
	out = binary.BigEndian.AppendUint16(out, uint16(len(alias)))
	out = append(out, alias...)
	out = binary.BigEndian.AppendUint64(out, 0) // when it was added
	out = append(out, "\x00\x05X.509"...)
	out = binary.BigEndian.AppendUint32(out, uint32(len(c.der)))
	return append(out, c.der...)
}

// editJKS drops the trusted entries of the certificate der, and appends the entry added, if any.
func editJKS(store, der, added []byte) ([]byte, error) {
	if len(store) < jksHeader+checksumSize {
		return nil, errKeyStore
	}
	body, digest := store[:len(store)-checksumSize], store[len(store)-checksumSize:]
	out := append(make([]byte, 0, len(store)+len(added)), body[:jksHeader]...)
	count := uint32(0)
	r := jksReader{rest: body[len(jksMagic):]}
	for range min(r.number(4), maxEntries) {
		from := r.rest
		if trusted := r.entry(); !bytes.Equal(trusted, der) {
			out = append(out, from[:len(from)-len(r.rest)]...)
			count++
		}
	}
	if r.failed || len(r.rest) > 0 {
		return nil, errKeyStore
	}
	if !bytes.Equal(digest, jksDigest(body)) {
		return nil, errPassword
	}
	if added != nil {
		out = append(out, added...)
		count++
	}
	binary.BigEndian.PutUint32(out[len(jksMagic):], count)
	return append(out, jksDigest(out)...), nil
}

type jksReader struct {
	rest   []byte
	failed bool
}

func (r *jksReader) take(n int) (taken []byte) {
	if r.failed || n > len(r.rest) {
		r.failed = true
		return nil
	}
	taken, r.rest = r.rest[:n], r.rest[n:]
	return taken
}

func (r *jksReader) number(size int) (n int) {
	for _, b := range r.take(size) {
		n = n<<8 | int(b)
	}
	return n
}

// counted takes bytes that follow their number, which has that size.
func (r *jksReader) counted(size int) []byte { return r.take(r.number(size)) }

func (r *jksReader) certificate() []byte {
	r.counted(2) // its type
	return r.counted(4)
}

// entry takes one entry, and returns its certificate if that is a trusted one.
func (r *jksReader) entry() []byte {
	kind := r.number(4)
	r.counted(2) // the alias
	r.take(8)    // the date
	switch kind {
	case jksTrusted:
		return r.certificate()
	case jksKey:
		r.counted(4)
		for chain := r.number(4); chain > 0 && !r.failed; chain-- {
			r.certificate()
		}
	default:
		r.failed = true
	}
	return nil
}
