package virtio

// Buffers is a byte sequence scattered over guest memory. Drivers may split a
// message anywhere, so devices take what they need from either end.
type Buffers [][]byte

// Len returns the number of bytes.
func (b Buffers) Len() int {
	n := 0
	for _, part := range b {
		n += len(part)
	}
	return n
}

// Take moves the first len(p) bytes into p, and reports whether there were that many.
func (b *Buffers) Take(p []byte) bool {
	for len(p) > 0 && len(*b) > 0 {
		n := copy(p, (*b)[0])
		p = p[n:]
		b.Skip(n)
	}
	return len(p) == 0
}

// Put overwrites the first len(p) bytes with p and drops them from b. It
// reports whether there was room.
func (b *Buffers) Put(p []byte) bool {
	for len(p) > 0 && len(*b) > 0 {
		n := copy((*b)[0], p)
		p = p[n:]
		b.Skip(n)
	}
	return len(p) == 0
}

// Skip drops the first n bytes, or all if there are fewer.
func (b *Buffers) Skip(n int) {
	for len(*b) > 0 {
		if first := (*b)[0]; n < len(first) {
			(*b)[0] = first[n:]
			return
		}
		n -= len((*b)[0])
		*b = (*b)[1:]
	}
}

// Truncate keeps at most the first n bytes.
func (b *Buffers) Truncate(n int) {
	for i, part := range *b {
		if n == 0 {
			*b = (*b)[:i]
			return
		}
		(*b)[i] = part[:min(n, len(part))]
		n -= len((*b)[i])
	}
}
