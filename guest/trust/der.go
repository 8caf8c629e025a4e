package trust

import "math/bits"

// The tags of DER, from X.690. Package encoding/asn1 would bring math/big into the agent.
const (
	tagInteger         = 0x02
	tagOctets          = 0x04
	tagUTF8String      = 0x0c
	tagPrintableString = 0x13
	tagIA5String       = 0x16
	tagBMPString       = 0x1e
	tagSequence        = 0x30
	tagSet             = 0x31
	tagExplicit0       = 0xa0
)

// element is a value in DER. Its zero value stands for one that is missing or malformed, and has
// no children.
type element struct {
	tag         byte
	whole, body []byte
}

// cutElement returns the first element of data, and what follows it.
func cutElement(data []byte) (_ element, rest []byte) {
	if len(data) < 2 {
		return element{}, nil
	}
	start, length := 2, int(data[1])
	if length >= 0x80 {
		start += length - 0x80
		if start == 2 || start > 5 || start > len(data) {
			return element{}, nil
		}
		length = 0
		for _, b := range data[2:start] {
			length = length<<8 | int(b)
		}
	}
	end := start + length
	if end > len(data) {
		return element{}, nil
	}
	return element{data[0], data[:end], data[start:end]}, data[end:]
}

// children returns the elements inside e, or none unless it has that tag and all are sound.
func (e element) children(tag byte) (all []element) {
	if e.tag != tag {
		return nil
	}
	for rest := e.body; len(rest) > 0; {
		var child element
		child, rest = cutElement(rest)
		if child.tag == 0 || len(all) == maxEntries {
			return nil
		}
		all = append(all, child)
	}
	return all
}

// only returns the one element inside e.
func (e element) only(tag byte) element {
	if all := e.children(tag); len(all) == 1 {
		return all[0]
	}
	return element{}
}

func encode(tag byte, parts ...[]byte) []byte {
	length := 0
	for _, part := range parts {
		length += len(part)
	}
	out := append(make([]byte, 0, length+6), tag)
	if length < 0x80 {
		out = append(out, byte(length))
	} else {
		size := (bits.Len(uint(length)) + 7) / 8
		out = append(out, 0x80|byte(size))
		for i := size - 1; i >= 0; i-- {
			out = append(out, byte(length>>(8*i)))
		}
	}
	for _, part := range parts {
		out = append(out, part...)
	}
	return out
}
